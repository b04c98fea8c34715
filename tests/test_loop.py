"""The loop beneath `generate`: rows that take turns in slots, token trees and the window."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import judge_decoding
from tiny import EOS, greedy, random_judge, random_prompt, tiny_model, tiny_pair, uncached

from judge_generate import Guards, JudgeCandidateGenerator
from judge_generate.acceptance.draft import Draft
from judge_generate.acceptance.judged import JudgeRule
from judge_generate.acceptance.rules import Rule
from judge_generate.acceptance.verdicts import Allowance
from judge_generate.acceptance.verify import Verifier
from judge_generate.decoding.loop import Decoder
from judge_generate.decoding.rows import Row
from judge_generate.runtime.runner import Pass
from judge_generate.runtime.torch_runner import TorchRunner


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "bloom", "qwen3_5_text"])
def test_rows_in_a_batch_decode_as_they_would_alone(architecture):
    model, draft = tiny_pair(architecture)
    judge = random_judge(model, draft)
    prompts = [[7, 8, *random_prompt(seed)] for seed in range(4)] + [[3]]
    rows = [Row(prompt, len(prompt) + 9 + 2 * i, judge.threshold) for i, prompt in enumerate(prompts)]
    Decoder(model, JudgeCandidateGenerator(draft, slots=3), {EOS}, [JudgeRule(judge)], window=3).decode(rows)
    for prompt, row in zip(prompts, rows, strict=True):
        tokens, judged, rounds, *_ = judge_decoding(model, draft, judge, prompt, row.max_length - len(prompt), 3, EOS)
        assert (row.tokens, row.stats.judged_positions, row.stats.rounds) == (tokens, judged, rounds)


def test_padding_stays_inside_a_learned_position_table():
    model, draft = tiny_pair("gpt2")
    prompts = [random_prompt(0, 55), random_prompt(1, 30)]
    rows = [Row(prompt, 64) for prompt in prompts]
    Decoder(model, JudgeCandidateGenerator(draft, slots=2), ()).decode(rows)
    assert [row.tokens for row in rows] == [greedy(model, prompt, 64) for prompt in prompts]


trees = st.tuples(*(st.integers(0, node) for node in range(6))).map(lambda parents: [-1, *parents])


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
@given(st.lists(trees, min_size=2, max_size=2), st.integers(0, 6), st.integers(1, 7), st.integers(0, 99))
def test_each_node_of_a_tree_sees_its_own_path_and_the_cache_keeps_one(architecture, parents, leaf, split, seed):
    model = tiny_model(architecture)
    runner = TorchRunner(model, 2)
    prompts = [random_prompt(seed), random_prompt(seed + 4)]
    nodes = [random_prompt(seed + 1, 7), random_prompt(seed + 2, 7)]
    for slot, prompt in enumerate(prompts):
        runner.hold(slot, prompt, len(prompt))
    early = runner.feed(torch.tensor(nodes)[:, :split], parents=[each[:split] for each in parents]).logits
    late = [runner.feed(torch.tensor(nodes)[:, split:], parents=parents).logits] if split < 7 else []
    logits = torch.cat([early, *late], dim=1)

    def text(slot, node):
        return prompts[slot] + [nodes[slot][each] for each in path_to(node, parents[slot])]

    for slot, prompt in enumerate(prompts):
        expected = torch.stack([uncached(model, text(slot, node))[0][-1] for node in range(7)])
        torch.testing.assert_close(logits[slot], expected, atol=1e-4, rtol=0)
        runner.keep_path(slot, len(prompt), path_to(leaf, parents[slot]))
    expected = torch.stack([uncached(model, [*text(slot, leaf), 2])[0][-1] for slot in range(2)])
    torch.testing.assert_close(runner.feed(torch.tensor([[2], [2]])).logits[:, 0], expected, atol=1e-4, rtol=0)


class FixedRisk(Rule):
    def __init__(self, value):
        self.value = value

    def risk(self, mismatches):
        return torch.full(mismatches.tokens.shape, self.value)


def verdict(tokens, parents, target_choices, risk):
    logits = torch.nn.functional.one_hot(torch.tensor([target_choices]), 9).float()
    draft = Draft(torch.tensor([tokens]), [len(tokens)], logits[:, 1:], parents=[parents])
    return Verifier([FixedRisk(risk)], Guards(), ()).best_paths(draft, Pass(logits, None), [Allowance(0.5, 9)])[0]


def test_the_longest_path_wins_and_then_the_least_judged():
    assert verdict([4, 3], [-1, 0, 0], [3, 7, 8], risk=0.1).tokens == [3, 8]
    assert verdict([4, 6, 7], [-1, 0, 0, 2], [3, 8, 7, 5], risk=0.1).tokens == [4, 8]  # 6 is no first choice
    longer = verdict([4, 3, 7], [-1, 0, 0, 1], [3, 7, 8, 5], risk=0.1)
    assert (longer.tokens, longer.judged) == ([4, 7, 5], [True, False, False])


@pytest.mark.parametrize("risk", [0.5, float("nan"), float("-inf")])
def test_a_risk_at_the_threshold_or_not_finite_rejects(risk):
    assert verdict([4], [-1, 0], [3, 7], risk).tokens == [3]


def test_rounds_reuse_the_same_buffers(pair):
    addresses = set()

    def record():
        addresses.add(tuple(buffer.data_ptr() for runner in decoder.runners for buffer in runner.buffers()))

    decoder = Decoder(pair[0], JudgeCandidateGenerator(pair[1]), (), on_tokens=record)
    row = Row(random_prompt(3), 200)
    decoder.decode([row])
    assert len(addresses) in (2, 3)  # each model's grew once
    assert row.tokens == greedy(pair[0], random_prompt(3), 200)
