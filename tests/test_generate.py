from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import judge_decoding
from tiny import EOS, LLAMA_LIKE, greedy, judged, random_judge, random_prompt, tiny_model, tiny_pair
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.generation.candidate_generator import CandidateGenerator

import judge_generate
from judge_generate import Exact, Guards, JudgeCandidateGenerator

PROMPT = random_prompt(4)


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
    lossless, loose = (
        judged(*pair, PROMPT, judge, max_new_tokens=36, num_assistant_tokens=5, judge_guards=Guards(min_probability=0))
        for judge in (Exact(), str(tmp_path))
    )
    assert loose.judge_stats.rounds == 6 < lossless.judge_stats.rounds
    assert loose.judge_stats.judged > 0
    assert not torch.equal(loose.sequences, lossless.sequences)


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


def test_two_threads_share_the_models(pair):
    judge, prompts = random_judge(*pair), [random_prompt(seed) for seed in range(4)]

    def decode(prompt):
        return judged(*pair, prompt, judge, max_new_tokens=20).sequences.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(decode, prompts)) == [decode(prompt) for prompt in prompts]


REFUSED = {
    "num_beams": 2,
    "penalty_alpha": 0.5,
    "token_healing": True,
    "output_attentions": True,
    "use_cache": False,
    "cache_implementation": "paged",
    "assistant_ensemble_weight": 3,
    "prefill_chunk_size": 0,
    "assistant_confidence_threshold": 0.2,
    "cache": type("Evicting", (DynamicCache,), {})(),
    "position_ids": torch.arange(len(PROMPT))[None],
    "token_type_ids": torch.zeros(1, len(PROMPT), dtype=torch.long),
    "inputs_embeds": torch.zeros(1, len(PROMPT), 32),
    "attention_mask": torch.tensor([[1] * (len(PROMPT) - 1) + [0]]),
    "stop_strings": ["3"],
    "synced_gpus": True,
    "custom_generate": print,
    "num_assistant_tokens": 0,
    "judge_threshold": float("nan"),
    "judge_guards": 3,
    "misspelt": 1,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(pair, name):
    with pytest.raises(ValueError, match=name):
        judged(*pair, PROMPT, random_judge(*pair), max_new_tokens=4, **{name: REFUSED[name]})


def test_other_refusals_name_their_cause(pair):
    model, draft = pair
    call = dict(inputs=torch.tensor([PROMPT]), assistant_model=draft, judge=Exact(), max_new_tokens=4)
    for change, cause in [
        (dict(cache_implementation="quantized"), "cache_implementation"),
        (dict(assistant_model=None), "assistant_model"),
        (dict(assistant_model=tiny_model(vocab_size=900)), "vocabulary of 900"),
        (dict(assistant_model=tiny_model("mamba", hidden_size=8, num_hidden_layers=1)), "MambaForCausalLM"),
        (dict(assistant_model=tiny_model("openai-gpt", n_embd=8, n_layer=1, n_head=1)), "OpenAIGPT"),
        (
            dict(assistant_model=tiny_model("recurrent_gemma", **LLAMA_LIKE | dict(num_hidden_layers=3))),
            "RecurrentGemma",
        ),
        (dict(output_hidden_states=[1]), "output_hidden_states"),
        (dict(judge=True), "must be a Judge"),
        (dict(judge_threshold=0.5), "no meaning for Exact"),
        (dict(judge=None, judge_threshold=0.5), "needs a `judge`"),
        (dict(generation_config=GenerationConfig(num_beams=2)), "num_beams=2`, from the generation config"),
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
