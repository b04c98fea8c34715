"""The plug-in in vLLM's real runner, sampler and kernels. Without a GPU, Triton's interpreter runs those.

A tiny transformers pair stands in for the engine's models.
"""

import os
from dataclasses import fields
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tiny import DEVICE, VOCAB, greedy, judged, random_judge, random_prompt, tiny_model, uncached

from judge_generate import Guards
from judge_generate.feature_names import SIGNALS, TARGET_FEATURES

if not find_spec("vllm"):
    pytest.skip("vLLM is not installed", allow_module_level=True)
if DEVICE == "cpu":
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu"}
    import_module("vllm.v1.worker.cpu.shm")  # as its CPU worker does, for buffers that need no GPU

import vllm
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.input_batch import InputBatch, post_update
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.states import RequestState

from judge_generate.integrations.vllm import rounds
from judge_generate.integrations.vllm.sampler import attach_judge
from judge_generate.integrations.vllm.settings import OUR_WORKER, STOCK_WORKER, Settings

WINDOW, PLACES, LENGTH = 4, 64, 24


@pytest.fixture
def configure(pair, saved_pair, tmp_path):
    def configure(asked=None, speculative=None, features=TARGET_FEATURES, **arguments):
        random_judge(*pair, features).save_pretrained(tmp_path)
        speculative = {"method": "draft_model", "model": saved_pair[1], "num_speculative_tokens": WINDOW} | (
            speculative or {}
        )
        defaults = {
            "model": saved_pair[0],
            "max_model_len": 128,
            "worker_cls": STOCK_WORKER,
            "speculative_config": speculative,
            "additional_config": {"judge_generate": {"judge": str(tmp_path)} | (asked or {})},
        }
        return vllm.EngineArgs(**defaults | arguments).create_engine_config()

    return configure


class Engine:
    """Schedules nothing and caches nothing. All that follows the models' passes is vLLM's."""

    def __init__(self, config, model, draft):
        self.model, self.draft, device = model, draft, torch.device(DEVICE)
        runner = self.runner = object.__new__(GPUModelRunner)
        runner.vllm_config, runner.model, runner.device = config, model, device
        runner.batch_sharder = runner.masked_token_ids = None
        runner.req_states = RequestState(PLACES, 128, 1024, WINDOW, VOCAB, device)
        runner.model_state = SimpleNamespace(
            compute_sample_logits=lambda states: model.lm_head(states.cpu()).to(device)
        )
        runner.sampler = Sampler(config, PLACES, VOCAB, device, runner.req_states, num_speculative_tokens=WINDOW + 1)
        runner.rejection_sampler = rejection_sampler.RejectionSampler(runner.sampler, config.speculative_config, device)
        cache = DraftLogitsCache(PLACES, WINDOW, VOCAB, dtype=torch.float32, fill=0, device=device)
        keeps_logits = config.speculative_config.draft_sample_method == "probabilistic"
        runner.speculator = SimpleNamespace(draft_logits=cache if keeps_logits else None)
        attach_judge(runner, Settings.of(config))

    def generate(self, prompts, length=LENGTH, each=None):
        states, texts = self.runner.req_states, {}
        for number, prompt in enumerate(prompts):
            states.add_request(str(number), len(prompt), prompt, 0, length)
            place = states.req_id_to_index[str(number)]
            params = vllm.SamplingParams(**{"temperature": 0} | (each[number] if each else {}))
            self.runner.sampler.add_request(place, params)
            texts[place] = list(prompt)
        states.apply_staged_writes()
        self.runner.sampler.apply_staged_writes()
        rooms = dict.fromkeys(texts, 0)  # a prefill has no draft
        ends = {place: len(text) + length for place, text in texts.items()}
        while rooms:
            self.step({place: texts[place] for place in rooms}, rooms)
            rooms = {place: end - len(texts[place]) - 1 for place, end in ends.items() if len(texts[place]) < end}
        for number in range(len(prompts)):
            states.remove_request(str(number))
        return list(texts.values())

    @torch.no_grad()
    def step(self, texts, rooms):
        runner, history = self.runner, self.runner.req_states
        whole = [greedy(self.draft, text, len(text) + min(WINDOW, rooms[place])) for place, text in texts.items()]
        counts = [len(each) - len(text) + 1 for each, text in zip(whole, texts.values(), strict=True)]
        for place, each, count in zip(texts, whole, counts, strict=True):
            if runner.speculator.draft_logits is not None:
                runner.speculator.draft_logits.values[place, : count - 1] = uncached(self.draft, each)[0][-count:-1]
        starts, offsets = [0, *accumulate(map(len, whole))], [0, *accumulate(counts)]
        values = {
            "idx_mapping": list(texts),
            "expanded_idx_mapping": np.repeat(list(texts), counts),
            "expanded_local_pos": [depth for count in counts for depth in range(count)],
            "input_ids": [token for each in whole for token in each],
            "positions": [position for each in whole for position in range(len(each))],
            "logits_indices": [
                i for end, count in zip(starts[1:], counts, strict=True) for i in range(end - count, end)
            ],
            "cu_num_logits": offsets,
            "seq_lens": list(map(len, whole)),
        }
        wide = ("positions", "logits_indices", "idx_mapping", "expanded_idx_mapping")
        given = {
            name: torch.tensor(value, dtype=torch.int64 if name in wide else torch.int32, device=DEVICE)
            for name, value in values.items()
        }
        given |= {
            "idx_mapping_np": np.array(list(texts)),
            "cu_num_logits_np": np.array(offsets),
            "num_reqs": len(texts),
        }
        given |= {"num_draft_tokens": offsets[-1] - len(texts), "seq_lens_cpu_upper_bound": given["seq_lens"].cpu()}
        batch = InputBatch(**dict.fromkeys(each.name for each in fields(InputBatch)) | given)
        states = torch.cat([uncached(self.model, each)[1] for each in whole]).to(DEVICE)
        output, kept, rejected = runner.sample(states, batch, None)
        counted = runner.sampler.penalties_state.output_bin_counts
        before = batch.idx_mapping, history.num_computed_tokens.gpu, history.last_sampled_tokens, counted
        post_update(
            *before, output.sampled_token_ids, kept, rejected, None, history.all_token_ids.gpu, history.total_len.gpu
        )
        for text, tokens, count in zip(texts.values(), output.sampled_token_ids.tolist(), kept.tolist(), strict=True):
            text += tokens[:count]


def in_our_loop(pair, prompt, judge, **arguments):
    """vLLM drafts only from the second new token."""
    arguments |= {"max_length": len(prompt) + LENGTH, "num_assistant_tokens": WINDOW}
    first = judged(*pair, prompt, judge, **arguments | {"max_length": len(prompt) + 1}).sequences[0].tolist()
    return judged(*pair, first, judge, **arguments)


@pytest.mark.parametrize(
    ("asked", "features"),
    [
        ({}, TARGET_FEATURES),
        ({"threshold": 0}, TARGET_FEATURES),
        ({}, ("target_state", *SIGNALS)),
        ({"threshold": 1, "guards": {"max_judged_tokens": 3}}, TARGET_FEATURES),
        ({"threshold": 1, "guards": {"min_probability": 0.1, "strict_tokens": [5, 6, 7, 8, 9]}}, TARGET_FEATURES),
    ],
)
def test_it_decides_as_our_loop_does(pair, configure, asked, features, monkeypatch):
    # So that both vLLM and we split the batch.
    monkeypatch.setattr(rejection_sampler, "MAX_CHUNK_BYTES", 4 * VOCAB * 16)
    monkeypatch.setattr(rounds, "SCORES_AT_ONCE", VOCAB * 10)
    config = configure(asked, {"draft_sample_method": "probabilistic"} if "kl" in features else {}, features)
    settings, engine = Settings.of(config), Engine(config, *pair)
    kept = 0
    for prompts in ([random_prompt(seed) for seed in range(5)], [random_prompt(7)]):  # the second reuses a place
        expected = [in_our_loop(pair, each, settings.judge, judge_guards=settings.guards) for each in prompts]
        assert engine.generate(prompts) == [each.sequences[0].tolist() for each in expected]
        kept += sum(each.judge_stats.judged for each in expected)
    assert engine.runner.rejection_sampler.rounds.totals["judged"] == kept
    assert bool(kept) == bool(settings.judge.threshold)


def test_each_request_has_its_own_penalties_and_stop_tokens(pair, configure):
    config, prompt = configure({"threshold": 1}), random_prompt(5)
    judge = Settings.of(config).judge
    stops = list(range(2, 20))
    expected = [
        in_our_loop(pair, prompt, judge, **arguments).sequences[0].tolist()
        for arguments in ({}, {"repetition_penalty": 3.0}, {"judge_guards": Guards(strict_tokens=stops)})
    ]
    assert len(set(map(tuple, expected))) == 3
    each = [{}, {"repetition_penalty": 3.0}, {"stop_token_ids": stops}]
    assert Engine(config, *pair).generate([prompt] * 3, each=each) == expected


def test_a_response_that_loops_is_left_lossless(pair, configure):
    prompt = random_prompt(5)
    [guarded], [free] = (
        Engine(configure({"threshold": 1, "guards": {"repeat_length": length}}), *pair).generate([prompt], 60)
        for length in (1, None)
    )
    response = guarded[len(prompt) :]
    looped = len(prompt) + next(i for i, token in enumerate(response, 1) if response[:i].count(token) == 3)
    assert guarded == greedy(pair[0], guarded[: looped + WINDOW], len(guarded)) != free


def test_sampling_is_lossless_at_threshold_0_and_a_judge_keeps_nothing_that_top_k_cuts(pair, configure, monkeypatch):
    # Only vLLM's CPU build has that operator.
    monkeypatch.setattr(topk_topp_sampler, "apply_top_k_top_p_cpu", topk_topp_sampler.apply_top_k_top_p_pytorch)
    prompt = random_prompt(5)

    def sample(threshold, requests):
        each = [{"temperature": 0.8, "top_k": 3, "seed": seed} for seed in range(requests)]
        engine = Engine(configure({"threshold": threshold}), *pair)
        texts = engine.generate([prompt] * requests, 6, each)
        assert bool(engine.runner.rejection_sampler.rounds.totals["judged"]) == bool(threshold)
        tops = [uncached(pair[0], text)[0][len(prompt) - 1 : -1].topk(3) for text in texts]
        found = torch.cat(
            [top.indices == torch.tensor(text[len(prompt) :])[:, None] for top, text in zip(tops, texts, strict=True)]
        )
        assert found.any(-1).all()
        return found.sum(0), torch.cat([top.values.double() for top in tops])

    sample(1, 16)
    counts, logits = sample(0, PLACES)
    right, too_cold = (chisquare(counts, (logits / each).softmax(-1).sum(0)).pvalue for each in (0.8, 0.4))
    assert right > 0.01 > too_cold


def test_it_is_inert_unless_asked_for(configure, monkeypatch):
    assert configure().parallel_config.worker_cls == OUR_WORKER
    assert vllm.utils.import_utils.resolve_obj_by_qualname(OUR_WORKER).judge_stats
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    assert configure(additional_config={}).parallel_config.worker_cls == STOCK_WORKER
    with pytest.raises(ValueError, match=r"this is 0\.99"):
        configure()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"speculative_config": None}, "needs a draft"),
        ({"asked": {"treshold": 0.1}}, "no keys but"),
        ({"asked": {"threshold": 2}}, "is a probability"),
        ({"asked": {"guards": {"cap": 1}}}, "arguments of `Guards`"),
        ({"features": ["target_state", "kl"]}, "probabilistic"),
        ({"features": ["draft_state"]}, "target-only"),
        ({"speculative": {"rejection_sample_method": "block"}}, "rejection_sample_method"),
        ({"worker_cls": "another.Worker"}, "another.Worker"),
        ({"hf_overrides": {"num_hidden_layers": 3}}, "was made for the target"),
    ],
)
def test_what_cannot_be_honoured_is_refused(configure, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        configure(**arguments)


def test_a_target_with_other_weights_is_refused(pair, configure):
    other = tiny_model(seed=3)
    for name, weight in other.named_parameters():
        weight.data += 0.1 * ("norm" in name)
    with pytest.raises(ValueError, match="other weights"):
        Engine(configure(), other, pair[1])
    Engine(configure({"allow_finetune": True}), other, pair[1])
