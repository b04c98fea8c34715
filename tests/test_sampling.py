from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from tiny import DEVICE, perturbed, tiny_model
from transformers import LogitsProcessor

from judge_generate import Drafting, Exact, Margin, Rule, Tree

PROMPT, SAMPLES, LENGTH, VOCAB = [2, 3, 1], 1500, 3, 5


class Unknown(LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores + torch.nn.functional.one_hot(input_ids[:, -1], VOCAB)


SETTINGS = {
    "temperature": dict(temperature=1.5),
    "top_k": dict(top_k=3),
    "top_p and min_p": dict(temperature=2.0, top_p=0.9, min_p=0.2),
    "penalty": dict(repetition_penalty=1.5),
    "lockstep": dict(logits_processor=[Unknown()]),
}


@pytest.fixture(scope="module")
def far_pair():
    model = tiny_model(vocab_size=VOCAB, initializer_range=0.15)
    return model.to(DEVICE), perturbed(model, noise=0.1)


def sample(pair, judge, rows, seed=0, **settings):
    torch.manual_seed(seed)
    call = dict(max_new_tokens=LENGTH, num_assistant_tokens=2, return_dict_in_generate=True) | settings
    ids = torch.tensor([PROMPT], device=DEVICE)
    return pair[0].generate(
        ids, assistant_model=pair[1], judge=judge, do_sample=True, num_return_sequences=rows, **call
    )


def exact_distribution(model, settings):
    """Every response's probability, from the scores of plain `generate`."""
    found = {(): 1.0}
    for _ in range(LENGTH):
        ids = torch.tensor([PROMPT + list(prefix) for prefix in found], device=DEVICE)
        call = dict(do_sample=True, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
        probs = model.generate(ids, **call, **settings).scores[0].double().softmax(-1).tolist()
        found = {
            (*prefix, token): mass * p
            for (prefix, mass), row in zip(found.items(), probs, strict=True)
            for token, p in enumerate(row)
            if p
        }
    return found


def p_value(output, distribution):
    counts = Counter(map(tuple, output.sequences[:, len(PROMPT) :].tolist()))
    assert counts.keys() <= distribution.keys()
    cells = {}  # the test needs five expected in a cell, so the rare responses share one
    for response, p in distribution.items():
        cell = cells.setdefault(response if p * SAMPLES >= 5 else None, [0, 0.0])
        cell[0] += counts[response]
        cell[1] += p * SAMPLES
    return chisquare(*zip(*cells.values(), strict=True)).pvalue


@pytest.mark.parametrize("name", SETTINGS)
def test_lossless_samples_have_the_targets_distribution(far_pair, name):
    output = sample(far_pair, Exact(), SAMPLES, **SETTINGS[name])
    assert 0.1 < output.judge_stats.accepted / output.judge_stats.drafted < 0.9
    assert p_value(output, exact_distribution(far_pair[0], SETTINGS[name])) > 0.001


@pytest.mark.parametrize(
    "options", [dict(tree=Tree(4, 2, 2)), dict(prompt_lookup_num_tokens=2, max_matching_ngram_size=1)]
)
def test_trees_and_copied_tokens_keep_the_targets_distribution(far_pair, options):
    window = {"num_assistant_tokens": None if "tree" in options else 1}
    output = sample((far_pair[0], Drafting(far_pair[1], **options)), Exact(), SAMPLES, **window)
    assert output.judge_stats.accepted > SAMPLES / 3
    assert p_value(output, exact_distribution(far_pair[0], {})) > 0.001


def test_that_test_notices_a_lossy_rule(far_pair):
    assert p_value(sample(far_pair, Margin(1), SAMPLES), exact_distribution(far_pair[0], {})) < 1e-6


def test_a_seed_repeats(far_pair):
    first, again, other = (sample(far_pair, Margin(1), 2, seed, max_new_tokens=12).sequences for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_the_judge_is_asked_only_after_rejection_sampling_says_no(far_pair):
    asked = []

    class KeepAll(Rule):
        threshold = 1.0

        def risk(self, mismatches):
            asked.extend((mismatches.target_log_prob.exp() - mismatches.draft_confidence).tolist())
            return torch.zeros(len(mismatches.tokens))

    stats = sample(far_pair, KeepAll(), 100, top_k=0).judge_stats
    assert len(asked) == stats.judged > 0
    assert max(asked) < 0  # only a token that the draft overrates can be rejected
    assert stats.judged < stats.accepted == stats.drafted


def test_a_draft_that_overflows_costs_only_speed(far_pair):
    broken = perturbed(far_pair[1])
    broken.lm_head.weight.data[1] = torch.nan
    assert p_value(sample((far_pair[0], broken), Exact(), SAMPLES), exact_distribution(far_pair[0], {})) > 0.001
