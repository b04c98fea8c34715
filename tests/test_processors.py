"""Processors that keep a state, and tokens that they forbid."""

import re

import pytest
import torch
from test_contract import ENDS, PROMPTS
from tiny import VOCAB, character_tokenizer, left_padded
from transformers import LogitsProcessor

from judge_generate import Exact, Guards, Margin

KEEP_ALL = dict(judge=Margin(float("inf")), judge_guards=Guards(min_probability=0, repeat_length=None))


class Counting(LogitsProcessor):
    """Forbids, in place, a third of the tokens; which third depends on the row and on the number of calls."""

    def __init__(self, forbidden=-torch.inf):
        self.seen, self.forbidden = [], forbidden

    def __call__(self, input_ids, scores):
        for row in range(len(scores)):
            scores[row, (row + len(self.seen)) % 3 :: 3] = self.forbidden
        self.seen.append(input_ids.tolist())
        return scores


@pytest.mark.parametrize("rows", [1, 3])
def test_a_stateful_processor_gets_the_calls_of_plain_generate(pair, rows):
    seen = []
    for extra in ({}, dict(assistant_model=pair[1], judge=Exact(), num_assistant_tokens=4)):
        processor = Counting()
        call = dict(logits_processor=[processor], repetition_penalty=1.2, max_new_tokens=16, **ENDS, **extra)
        seen.append((pair[0].generate(**left_padded(PROMPTS[:rows]), **call).tolist(), processor.seen))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("forbidden", [-torch.inf, -1e9])
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_forbidden_token_is_never_kept(pair, do_sample, forbidden):
    torch.manual_seed(0)
    processor = Counting(forbidden)
    call = dict(logits_processor=[processor], do_sample=do_sample, max_new_tokens=30, return_dict_in_generate=True)
    output = pair[0].generate(**left_padded(PROMPTS), assistant_model=pair[1], **KEEP_ALL, **call)
    assert output.judge_stats.judged > 0
    assert processor.seen == [output.sequences[:, : 9 + step].tolist() for step in range(30)]
    for row, tokens in enumerate(output.sequences[:, 9:].tolist()):
        assert all((token - row - step) % 3 for step, token in enumerate(tokens))


def test_a_token_outside_top_k_is_never_kept(pair):
    torch.manual_seed(0)
    call = dict(do_sample=True, top_k=2, max_new_tokens=30, return_dict_in_generate=True, output_scores=True)
    output = pair[0].generate(**left_padded(PROMPTS), assistant_model=pair[1], **KEEP_ALL, **call)
    assert output.judge_stats.judged > 0
    assert pair[0].compute_transition_scores(output.sequences, output.scores).isfinite().all()


@pytest.mark.parametrize("rows", [1, 3])
def test_a_real_grammar(pair, rows):
    llguidance, from_hf = pytest.importorskip("llguidance"), pytest.importorskip("llguidance.hf")
    tokenizer = character_tokenizer()
    pattern = r"[a-z]{5,9}-[a-z0-9]{6,12}"

    class Grammar(LogitsProcessor):
        def __init__(self):
            grammar = llguidance.LLMatcher.grammar_from_regex(pattern)
            self.matchers = [llguidance.LLMatcher(from_hf.from_tokenizer(tokenizer), grammar) for _ in range(rows)]
            self.started = False

        def __call__(self, input_ids, scores):
            for matcher, token, row in zip(self.matchers, input_ids[:, -1].tolist(), scores, strict=True):
                if self.started and token > 1:
                    assert matcher.consume_token(token)
                row[torch.tensor(list(matcher.compute_logit_bias()[:VOCAB])) == 0] = -torch.inf
            self.started = True
            return scores

    def texts(**extra):
        call = dict(logits_processor=[Grammar()], max_new_tokens=30, eos_token_id=1, pad_token_id=0)
        sequences = pair[0].generate(**left_padded(PROMPTS[:rows]), **call, **extra)
        return tokenizer.batch_decode(sequences[:, 9:], skip_special_tokens=True)

    plain, lossy = texts(), texts(assistant_model=pair[1], **KEEP_ALL)
    assert texts(assistant_model=pair[1], judge=Exact()) == plain != lossy
    assert all(re.fullmatch(pattern, text) for text in lossy)
