import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import judge_decoding
from tiny import ARCHITECTURES, EOS, greedy, judged, random_judge, random_prompt, tiny_model, tiny_pair, tiny_tokenizer
from transformers import DynamicCache, GenerationConfig, GenerationMixin, MinLengthLogitsProcessor, StoppingCriteria
from transformers.generation.candidate_generator import CandidateGenerator

import judge_generate
from judge_generate import Exact, JudgeCandidateGenerator, optimize

PROMPT = random_prompt(4)


@pytest.mark.parametrize("optimized", [False, True], ids=["stock", "optimized"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_lossless_equals_plain_generate(architecture, optimized):
    model, draft = tiny_pair(architecture)
    if optimized:
        model, draft = optimize(model.half().float()), optimize(draft, role="draft")
    expected = greedy(model, PROMPT, 45)
    for arguments in (dict(judge=Exact()), dict(judge=random_judge(model, draft), judge_threshold=0)):
        output = judged(model, draft, PROMPT, max_length=45, **arguments)
        assert output.sequences[0].tolist() == expected
        assert 0 < output.judge_stats.accepted < output.judge_stats.drafted
        assert output.judge_stats.judged == 0


@given(st.integers(0, 999), st.integers(1, 24), st.integers(1, 8), st.sampled_from([0.2, 0.5, 1]), st.booleans())
def test_judged_decoding_equals_its_slow_restatement(pair, seed, length, window, threshold, with_eos):
    judge = random_judge(*pair, threshold=threshold, strict_tokens=[5, 9, 30])
    prompt, eos = random_prompt(seed), EOS if with_eos else None
    output = judged(*pair, prompt, judge, max_new_tokens=length, num_assistant_tokens=window, eos_token_id=eos)
    stats = output.judge_stats
    found = output.sequences[0].tolist(), stats.judged_positions, stats.rounds, stats.drafted, stats.accepted
    assert found == judge_decoding(*pair, judge, prompt, length, window, eos)
    assert stats.judged == len(stats.judged_positions)
    assert stats.tokens_per_round == (len(found[0]) - len(prompt)) / stats.rounds


def test_a_judge_changes_the_text_and_saves_rounds(pair, tmp_path):
    random_judge(*pair, threshold=1).save_pretrained(tmp_path)
    lossless, loose = (judged(*pair, PROMPT, judge, max_new_tokens=36) for judge in (Exact(), str(tmp_path)))
    assert loose.judge_stats.rounds == 6 < lossless.judge_stats.rounds
    assert loose.judge_stats.judged > 0
    assert not torch.equal(loose.sequences, lossless.sequences)


def test_every_way_to_stop_works_at_every_place_in_a_window(pair):
    model, _ = pair
    full = greedy(model, PROMPT, len(PROMPT) + 14)

    class StopAt(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return torch.tensor([input_ids.shape[1] == end])

    for end in range(len(PROMPT) + 1, len(full)):
        for arguments in (dict(eos_token_id=[full[end - 1], EOS]), dict(stopping_criteria=[StopAt()])):
            expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=14, **arguments)
            assert torch.equal(
                judged(model, model, PROMPT, Exact(), max_new_tokens=14, **arguments).sequences, expected
            )
    assert judged(*pair, PROMPT, Exact(), max_new_tokens=14, max_time=0.0).judge_stats.new_tokens == 1


def test_a_streamer_sees_the_prompt_then_each_token_then_the_end(pair):
    seen = []

    class Streamer:
        def put(self, value):
            seen.append(value.tolist())

        def end(self):
            seen.append("end")

    output = judged(*pair, PROMPT, random_judge(*pair), max_new_tokens=20, streamer=Streamer())
    assert seen == [[PROMPT], *([token] for token in output.sequences[0, len(PROMPT) :].tolist()), "end"]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_plain_generate_goes_on_from_the_returned_cache(architecture):
    model, draft = tiny_pair(architecture)
    output = judged(model, draft, PROMPT, Exact(), max_length=18)
    assert output.cache.get_seq_length() == 17
    assert model.generate(output.sequences, cache=output.cache, max_length=30)[0].tolist() == greedy(model, PROMPT, 30)


def test_each_model_reads_the_prompt_once_and_then_only_windows():
    model, draft = tiny_pair()
    widths = {model: [], draft: []}
    for each in widths:
        each.register_forward_pre_hook(lambda m, _, kw: widths[m].append(kw["input_ids"].shape[1]), with_kwargs=True)
    stats = judged(model, draft, random_prompt(0, 30), Exact(), max_new_tokens=30, num_assistant_tokens=3).judge_stats
    assert sum(widths[model]) == 29 + stats.rounds + stats.drafted
    assert len(widths[model]) == 1 + stats.rounds
    assert widths[draft][0] == 29 and max(widths[draft][1:]) == 2


def test_the_window_shrinks_for_a_draft_that_never_agrees(pair):
    stats = judged(pair[0], tiny_model(seed=7), PROMPT, Exact(), max_new_tokens=60).judge_stats
    assert stats.drafted < 2.5 * stats.rounds


def test_decoding_reaches_the_end_of_the_context_and_outlives_a_shorter_draft():
    model = tiny_model("gpt2")
    for draft in (model, tiny_model("gpt2", n_positions=20)):
        assert judged(model, draft, PROMPT, Exact(), max_length=64).sequences[0].tolist() == greedy(model, PROMPT, 64)


def test_two_threads_share_the_models(pair):
    judge, prompts = random_judge(*pair), [random_prompt(seed) for seed in range(4)]

    def decode(prompt):
        return judged(*pair, prompt, judge, max_new_tokens=20).sequences.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(decode, prompts)) == [decode(prompt) for prompt in prompts]


REFUSED = {
    "do_sample": True,
    "num_beams": 2,
    "repetition_penalty": 1.2,
    "min_new_tokens": 3,
    "output_scores": True,
    "output_hidden_states": True,
    "use_cache": False,
    "cache_implementation": "paged",
    "prompt_lookup_num_tokens": 3,
    "prefill_chunk_size": 2,
    "assistant_confidence_threshold": 0.2,
    "cache": DynamicCache(),
    "past_key_values": DynamicCache(),
    "position_ids": torch.arange(len(PROMPT))[None],
    "attention_mask": torch.tensor([[0] + [1] * (len(PROMPT) - 1)]),
    "logits_processor": [MinLengthLogitsProcessor(3, EOS)],
    "assistant_tokenizer": tiny_tokenizer(),
    "stop_strings": ["3"],
    "custom_generate": print,
    "num_assistant_tokens": 0,
    "judge_threshold": float("nan"),
    "misspelt": 1,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(pair, name):
    with pytest.raises(ValueError, match=name.replace("past_key_values", "cache|past_key_values")):
        judged(*pair, PROMPT, random_judge(*pair), max_new_tokens=4, **{name: REFUSED[name]})


def test_other_refusals_name_their_cause(pair):
    model, draft = pair
    call = dict(inputs=torch.tensor([PROMPT]), assistant_model=draft, judge=Exact(), max_new_tokens=4)
    for change, cause in [
        (dict(inputs=torch.tensor([PROMPT, PROMPT])), "batch of one"),
        (dict(assistant_model=None), "assistant_model"),
        (dict(assistant_model=tiny_model(vocab_size=50)), "vocabulary of 50"),
        (dict(assistant_model=tiny_model("mamba", hidden_size=8, num_hidden_layers=1)), "MambaForCausalLM"),
        (dict(assistant_model=tiny_model("openai-gpt", n_embd=8, n_layer=1, n_head=1)), "OpenAIGPT"),
        (dict(judge=True), "must be a Judge"),
        (dict(judge_threshold=0.5), "no meaning for Exact"),
        (dict(judge=None, judge_threshold=0.5), "needs a `judge`"),
        (dict(generation_config=GenerationConfig(do_sample=True)), "do_sample=True`, from the generation config"),
        (dict(forced_eos_token_id=0), "ForcedEOS"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.generate(**call | change)
    rescaled = tiny_model(
        max_position_embeddings=8, rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)
    )
    with pytest.raises(ValueError, match="past 8 tokens"):
        rescaled.generate(**call)


def test_the_keyword_is_inert_idempotent_and_undoable(pair):
    model, draft = pair
    ids, hooked = torch.tensor([PROMPT]), GenerationMixin.generate
    judge_generate.install()
    assert GenerationMixin.generate is hooked
    with_hook = [
        model.generate(ids, max_new_tokens=8, **extra) for extra in ({}, dict(judge=None, assistant_model=draft))
    ]
    with_hook.append(model.generate(ids, GenerationConfig(max_new_tokens=8), assistant_model=draft, judge=Exact()))
    judge_generate.uninstall()
    try:
        stock = model.generate(ids, max_new_tokens=8)
        with pytest.raises(ValueError, match="not used by the model"):
            model.generate(ids, max_new_tokens=8, judge=Exact())
        function = judge_generate.generate(model, ids, assistant_model=draft, judge=Exact(), max_new_tokens=8)
    finally:
        judge_generate.install()
    assert all(torch.equal(output, stock) for output in [*with_hook, function])


def test_get_candidates_drafts_greedily_after_any_prefix(pair):
    generator = JudgeCandidateGenerator(pair[1], num_assistant_tokens=4)
    assert isinstance(generator, CandidateGenerator)
    for prefix in (PROMPT, [*PROMPT, 3, 4], PROMPT[:2], random_prompt(8)):
        candidates, logits = generator.get_candidates(torch.tensor([prefix]))
        assert candidates[0].tolist() == greedy(pair[1], prefix, len(prefix) + 4)
        assert torch.equal(logits.argmax(-1), candidates[:, -4:])


def test_decoding_imports_no_training_code():
    # transformers may import scikit-learn itself, so the training libraries are made unavailable instead.
    code = "import sys; sys.modules.update(sklearn=None, datasets=None); import judge_generate as j; j.AutoJudgeTrainer"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs datasets. Install judge_generate with its `train` extra" in result.stderr
