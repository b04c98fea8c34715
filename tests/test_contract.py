"""Lossless decoding against plain `generate`, for each argument and each architecture."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import ARCHITECTURES, DEVICE, character_tokenizer, left_padded, random_judge, random_prompt, tiny_pair
from transformers import MaxLengthCriteria, StoppingCriteria, WatermarkingConfig

from judge_generate import Exact, optimize

PROMPTS = [random_prompt(seed) for seed in (8, 0, 4)]
ENDS = dict(eos_token_id=[5, 9, 17, 30], pad_token_id=0)


@cache
def pair_of(architecture="llama", optimized=False):
    model, draft = (each.to(DEVICE) for each in tiny_pair(architecture))
    return (optimize(model.half().float()), optimize(draft, role="draft")) if optimized else (model, draft)


def both(pair, prompts, window=4, lossless=None, **arguments):
    """Plain `generate`'s output and ours, whose sequences must be equal."""
    model, draft = pair
    arguments = left_padded(prompts, DEVICE) | dict(max_new_tokens=18, return_dict_in_generate=True) | arguments
    expected = model.generate(**copy.deepcopy(arguments))
    lossless = lossless or dict(judge=Exact())
    output = model.generate(**arguments, assistant_model=draft, num_assistant_tokens=window, **lossless)
    assert output.sequences.tolist() == expected.sequences.tolist()
    return expected, output


class StopRows(StoppingCriteria):
    """Stops row `i` at the `ends[i]`th call."""

    def __init__(self, *ends):
        self.ends, self.calls = ends, 0

    def __call__(self, input_ids, scores, **kwargs):
        self.calls += 1
        return torch.tensor([self.calls == end for end in self.ends[: len(input_ids)]], device=input_ids.device)


CASES = {
    "nothing": {},
    "eos list": ENDS,
    "one new token": dict(max_new_tokens=1),
    "max_length": dict(max_new_tokens=None, max_length=20),
    "length criterion": dict(stopping_criteria=[MaxLengthCriteria(14)]),
    "min_new_tokens": ENDS | dict(min_new_tokens=9),
    "max_time": dict(max_time=0.0),
    "rows stopped and padded": dict(eos_token_id=47, stopping_criteria=[StopRows(3, 11, 7)]),
    "rows stopped with no eos": dict(stopping_criteria=[StopRows(3, 11, 7)]),
    "repetition_penalty": dict(repetition_penalty=1.4, sequence_bias={(0,): 3.0}),
    "no_repeat_ngram_size": dict(no_repeat_ngram_size=1),
    "encoder penalties": dict(encoder_repetition_penalty=1.5, encoder_no_repeat_ngram_size=2),
    "bad words": dict(bad_words_ids=[[token] for token in range(2, 20)]),
    "suppressed": dict(suppress_tokens=list(range(20)), begin_suppress_tokens=list(range(20, 40))),
    "forced eos": dict(forced_eos_token_id=3),
    "length decay": ENDS | dict(exponential_decay_length_penalty=(2, 1.5), renormalize_logits=True),
    "allowed tokens": dict(prefix_allowed_tokens_fn=lambda row, ids: list(range(row + len(ids) % 2, 48, 3))),
    "guidance": dict(guidance_scale=1.5),
    "watermark": dict(watermarking_config=WatermarkingConfig()),
    "prefill_chunk_size": dict(prefill_chunk_size=2),
    "static cache": ENDS | dict(cache_implementation="static", disable_compile=True),
    "sampling one candidate": dict(do_sample=True, top_k=1, num_return_sequences=2),
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_each_argument_keeps_its_meaning(case, rows):
    both(pair_of(), PROMPTS[:rows], **copy.deepcopy(CASES[case]))


@pytest.mark.parametrize("optimized", [False, True], ids=["stock", "optimized"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture(architecture, optimized):
    pair = pair_of(architecture, optimized)
    idle_judge = dict(judge=random_judge(*pair), judge_threshold=0)
    stats = both(pair, PROMPTS[:1], None, idle_judge, max_new_tokens=30)[1].judge_stats
    assert 0 < stats.accepted < stats.drafted and stats.judged == 0
    both(pair, PROMPTS, repetition_penalty=1.2, prefill_chunk_size=3, **ENDS)
    both(pair, PROMPTS)


@given(st.lists(st.integers(0, 99), min_size=1, max_size=4), st.integers(1, 7), st.integers(1, 20), st.booleans())
def test_any_batch_window_and_length(seeds, window, length, share_a_prefix):
    prompts = [random_prompt(0, 12) * share_a_prefix + random_prompt(seed) for seed in seeds]
    both(pair_of("gemma3_text"), prompts, window, max_new_tokens=length, **ENDS)


@pytest.mark.parametrize("end", range(1, 8))
def test_every_way_to_stop_works_at_every_place_in_a_window(end):
    model = pair_of()[0]
    pair, prompts = (model, model), PROMPTS[:1]
    text, tokenizer = both(pair, prompts, max_new_tokens=end)[0].sequences[0].tolist(), character_tokenizer()
    last = text[-1]
    for arguments in (
        dict(eos_token_id=[last, 1]),
        dict(stopping_criteria=[StopRows(end)]),
        dict(stop_strings=[tokenizer.decode(text[-2:])], tokenizer=tokenizer),
    ):
        stats = both(pair, prompts, **arguments)[1].judge_stats
        assert stats.new_tokens <= end
        assert stats.accepted == stats.new_tokens - stats.new_tokens // 5
    assert both(pair, prompts, eos_token_id=last, min_new_tokens=end)[1].judge_stats.new_tokens > end


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_scores_logits_and_hidden_states(architecture, rows):
    wanted = dict(output_scores=True, output_logits=True, output_hidden_states=True, repetition_penalty=1.3)
    expected, output = both(pair_of(architecture), PROMPTS[:rows], **wanted, **ENDS)
    lengths = torch.tensor([row.new_tokens for row in output.judge_stats.rows], device=DEVICE)
    for name in ("scores", "logits"):
        for step, (ours, theirs) in enumerate(zip(output[name], expected[name], strict=True)):
            torch.testing.assert_close(ours, theirs * (step < lengths)[:, None], atol=1e-3, rtol=0)
    torch.testing.assert_close(output.hidden_states, expected.hidden_states, atol=1e-3, rtol=1e-4)


class Recorder(StoppingCriteria):
    """A streamer and a stopping criterion."""

    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")

    def __call__(self, input_ids, scores, **kwargs):
        self.seen.append((input_ids.tolist(), len(scores or ())))
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_streamers_and_criteria_see_what_they_would_in_plain_generate(rows, scores):
    model, draft = pair_of()
    seen = []
    for extra in ({}, dict(assistant_model=draft, judge=Exact())):
        streamer, criterion = Recorder(), Recorder()
        watchers = dict(streamer=streamer, stopping_criteria=[criterion], output_scores=scores)
        inputs = left_padded(PROMPTS[:rows], DEVICE)
        model.generate(**inputs, max_new_tokens=18, return_dict_in_generate=True, **watchers, **ENDS, **extra)
        seen.append((streamer.seen, criterion.seen))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("arguments", [{}, dict(repetition_penalty=1.2), dict(stopping_criteria=[Recorder()])])
def test_rows_keep_their_own_pace_and_finished_rows_cost_nothing(arguments):
    model, draft = pair = [each.to(DEVICE) for each in tiny_pair()]
    arguments = arguments | dict(eos_token_id=list(range(2, 48, 5)), pad_token_id=0)
    alone = [both(pair, [prompt], **arguments)[1].judge_stats.rounds for prompt in PROMPTS]
    shapes = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape[:2]))
    call = left_padded(PROMPTS, DEVICE) | arguments | dict(max_new_tokens=18, return_dict_in_generate=True)
    stats = model.generate(**call, assistant_model=draft, judge=Exact(), num_assistant_tokens=4).judge_stats
    assert [row.rounds for row in stats.rows] == alone and len(set(alone)) > 1
    assert [rows for rows, _ in shapes[-max(alone) :]] == [sum(i < n for n in alone) for i in range(max(alone))]
    assert {width for _, width in shapes[: -max(alone)]} == {1}  # the prefill kept one column of logits


def test_the_prefill_is_chunked_and_a_repeated_prompt_is_read_once():
    model, draft = tiny_pair()
    widths = []
    model.register_forward_pre_hook(lambda _, __, kw: widths.append(kw["input_ids"].shape), with_kwargs=True)
    call = dict(do_sample=True, num_return_sequences=3, max_new_tokens=1, prefill_chunk_size=8)
    model.generate(torch.tensor([random_prompt(0, 21)]), assistant_model=draft, judge=Exact(), **call)
    assert widths == [(1, 8), (1, 8), (1, 4), (3, 1)]
