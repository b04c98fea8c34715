"""The rules that need no training, and the guards."""

import pytest
import torch
from test_processors import KEEP_ALL
from tiny import VOCAB, judged, perturbed, random_prompt, tiny_model, tiny_tokenizer, uncached
from torch.distributions import Categorical, kl_divergence

from judge_generate import Divergence, Exact, Guards, Margin, RelaxedAcceptance, Rule, TopK

PROMPT = random_prompt(4)
EVERYTHING = KEEP_ALL["judge"]
# Scores take the loop's token-by-token path.
BOTH_PATHS = pytest.mark.parametrize("path", [{}, dict(output_scores=True)], ids=["at once", "token by token"])


class Even(Rule):
    threshold = 1

    def risk(self, mismatches):
        return mismatches.tokens % 2


RULES = {
    TopK(3): lambda p, q, token: token in p.probs.topk(3).indices,
    Margin(0.7): lambda p, q, token: p.logits.max() - p.logits[token] < 0.7,
    Divergence(0.3): lambda p, q, token: kl_divergence(p, q) < 0.3,
    RelaxedAcceptance(0.05, k=2): lambda p, q, token: any(
        each == token and top >= p.probs.max() - 0.05 for top, each in zip(*p.probs.topk(2), strict=True)
    ),
    Even(): lambda p, q, token: token % 2 == 0,
}


@pytest.fixture(scope="module")
def far_pair(pair):
    return pair[0], perturbed(pair[0], noise=0.04)


def mismatches(pair, tokens):
    """For each place that a window of 4 drafts, where the two models differ: what each chose, and its distribution."""
    target, draft = (uncached(model, tokens)[0][len(PROMPT) - 1 : -1] for model in pair)
    depth = 0
    for index, token in enumerate(tokens[len(PROMPT) : -1]):
        wanted, guess = target[index].argmax().item(), draft[index].argmax().item()
        if depth < 4 and wanted != guess:
            yield index, wanted, guess, Categorical(logits=target[index]), Categorical(logits=draft[index])
        depth = depth + 1 if depth < 4 and token == guess else 0


def check_kept(pair, judge, keeps, **arguments):
    output = judged(*pair, PROMPT, judge, max_new_tokens=60, num_assistant_tokens=4, **arguments)
    decisions = {index: bool(keeps(*rest)) for index, *rest in mismatches(pair, output.sequences[0].tolist())}
    assert output.judge_stats.judged_positions == tuple(index for index, kept in decisions.items() if kept)
    assert set(decisions.values()) == {True, False}


@BOTH_PATHS
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_rule_keeps_what_its_definition_says(far_pair, rule, path):
    guards = KEEP_ALL["judge_guards"]
    check_kept(far_pair, rule, lambda _, guess, p, q: RULES[rule](p, q, guess), judge_guards=guards, **path)


def test_bounds_that_keep_nothing(far_pair):
    expected = judged(*far_pair, PROMPT, Exact(), max_new_tokens=20).sequences
    for rule, extra in [(TopK(1), {}), (Margin(0), {}), (Divergence(0), {}), (Margin(3), dict(judge_threshold=0))]:
        assert torch.equal(judged(*far_pair, PROMPT, rule, max_new_tokens=20, **extra).sequences, expected)


def test_bad_rules_and_guards_are_refused(far_pair):
    for make in (TopK, Margin, Divergence):
        with pytest.raises(TypeError):
            make()
        for bound in (-1, float("nan"), "2", True):
            with pytest.raises(ValueError, match="must be"):
                make(bound)
    for name, value in dict(min_probability=1, repeat_length=0, max_judged_tokens=-1, strict_tokens=["<x>"]).items():
        with pytest.raises(ValueError, match=name):
            Guards(**{name: value})
    for members, cause in [({}, "Mine.threshold"), (dict(threshold=1), "one number for each")]:
        rule = type("Mine", (Rule,), members | dict(risk=lambda self, mismatches: mismatches.margin < 1))()
        with pytest.raises(ValueError, match=cause):
            judged(*far_pair, PROMPT, rule, max_new_tokens=20)


@BOTH_PATHS
def test_an_unlikely_token_is_never_kept(pair, path):
    sure = tiny_model()
    sure.lm_head.weight.data *= 3
    check_kept((sure, tiny_model(seed=7)), EVERYTHING, lambda _, guess, p, q: p.probs[guess] > 1e-4, **path)


@pytest.mark.parametrize("source", ["argument", "saved tokenizer", "guards", "generation config"])
def test_control_tokens_are_strict_on_either_side(far_pair, source, tmp_path):
    model, strict = tiny_model(), list(range(2, VOCAB, 4))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([str(token) for token in strict])  # not special, like Qwen's <tool_call>
    arguments = {}
    if source == "argument":
        arguments["tokenizer"] = tokenizer
    elif source == "saved tokenizer":
        tokenizer.save_pretrained(tmp_path)
        model.name_or_path = str(tmp_path)
    elif source == "guards":
        arguments["judge_guards"] = Guards(strict_tokens=strict)
    else:
        model.generation_config.eos_token_id, arguments["eos_token_id"] = strict, None
    check_kept((model, far_pair[1]), EVERYTHING, lambda *tokens: not set(tokens[:2]) & set(strict), **arguments)


@BOTH_PATHS
@pytest.mark.parametrize("cap", [0, 1, 3])
def test_the_cap_on_judged_tokens_holds_inside_a_window(pair, cap, path):
    call = dict(max_new_tokens=20, num_assistant_tokens=8, judge_guards=Guards(0, max_judged_tokens=cap))
    stats = judged(pair[0], tiny_model(seed=7), PROMPT, EVERYTHING, **call, **path).judge_stats
    assert stats.judged_positions == tuple(range(cap))


@BOTH_PATHS
def test_a_response_that_loops_goes_back_to_lossless(pair, path):
    stuck = tiny_model()
    stuck.lm_head.register_forward_hook(lambda module, inputs, logits: logits + 99 * (torch.arange(VOCAB) == 7))
    call = dict(max_new_tokens=60, num_assistant_tokens=19, **path)
    unguarded = judged(pair[0], stuck, PROMPT, **KEEP_ALL, **call)
    assert unguarded.judge_stats.judged > 50
    output = judged(pair[0], stuck, PROMPT, EVERYTHING, judge_guards=Guards(min_probability=0), **call)
    assert max(output.judge_stats.judged_positions) < 19
    first_round = output.sequences[:, : len(PROMPT) + 20]
    assert torch.equal(output.sequences, pair[0].generate(first_round, max_new_tokens=40))
