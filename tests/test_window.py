"""How much the loop drafts, and the measured costs that it goes by."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from recording import KEEP_ALL, recorded
from tiny import greedy, judged, left_padded, perturbed, random_judge, random_prompt, tiny_model, tiny_pair

from judge_generate import Exact
from judge_generate.acceptance.judged import JudgeRule
from judge_generate.decoding import window
from judge_generate.decoding.loop import Decoder
from judge_generate.decoding.rows import Row
from judge_generate.drafters import model as model_drafter
from judge_generate.drafters.budget import Outlook, Prices, WhatPays
from judge_generate.runtime import costs, machine
from judge_generate.runtime.costs import ON_A_CPU, PassCosts
from judge_generate.runtime.torch_runner import TorchRunner

PROMPT = random_prompt(4)
OFFLOADED = PassCosts((1, 128), (1.0, 1.1))


def sizes(models, rows=1, verify=ON_A_CPU, step=0.06, **call):
    """Of each round's draft."""
    call = dict(judge=Exact(), max_new_tokens=120) | call
    with (
        patch.object(window, "ON_A_CPU", verify),
        patch.object(model_drafter, "TYPICAL_STEP", step),
        recorded() as rounds,
    ):
        models[0].generate(**left_padded([PROMPT] * rows), assistant_model=models[1], **call)
    return [max(draft.counts) for _, draft in rounds]


@pytest.mark.parametrize("samples", [False, True])
def test_the_window_follows_the_costs_and_the_acceptance(pair, samples):
    torch.manual_seed(0)
    assert set(sizes(pair, step=1.0, do_sample=samples, max_new_tokens=20)) == {0}
    assert set(sizes(pair, rows=16, do_sample=samples, max_new_tokens=20)) == {0}
    assert max(sizes(pair, verify=OFFLOADED, step=0.002, do_sample=samples, top_k=0, **KEEP_ALL)) > 32
    bad = sizes((pair[0], tiny_model(seed=9)), step=0.2, do_sample=samples, top_k=2)
    assert sum(bad) < len(bad) and any(bad[60:])  # it gives up, but tries again now and then


def test_a_draft_branches_where_wide_passes_are_cheap_and_stays_lossless():
    model = tiny_model()
    pair = model, perturbed(model, 0.04)
    with patch.object(window, "ON_A_CPU", OFFLOADED), recorded() as rounds:
        tree = judged(*pair, PROMPT, Exact(), max_length=60)
    chain = judged(*pair, PROMPT, Exact(), max_length=60, num_assistant_tokens=20)
    assert tree.sequences[0].tolist() == greedy(model, PROMPT, 60)
    assert any(draft.parents for _, draft in rounds) and tree.judge_stats.rounds < chain.judge_stats.rounds


def test_drafting_stops_when_the_draft_loses_confidence():
    def grown(probs):
        budget = WhatPays([Outlook(0.8)], Prices(ON_A_CPU, lambda rows, steps: 0.06 * steps), 2.0, 2)
        [sapling], steps = budget.plant([20]), 0
        while sapling.tips:
            sapling.sprout([[1, 2]], [probs[min(steps, len(probs) - 1)]], 1)
            budget.prune([sapling])
            steps += 1
        return steps, [node.token for node in sapling.chosen]

    assert grown([[1.0, 0.0]])[0] > 8
    assert grown([[1.0, 0.0], [0.2, 0.01]])[0] == 2
    assert grown([[0.5, 0.5], [0.2, 0.01]])[1][:2] == [1, 2]


@pytest.mark.parametrize("reads_trees", [True, False])
def test_in_a_tree_a_judge_reads_each_tokens_own_draft_state(reads_trees):
    model, draft = tiny_pair()
    judge = random_judge(model, draft, ["draft_state", "draft_confidence"])
    drafter = model_drafter.JudgeCandidateGenerator(draft, 3)
    drafter.reads_trees = reads_trees
    rows = [Row(random_prompt(seed), 40, judge.threshold) for seed in range(3)]
    with patch.object(window, "ON_A_CPU", OFFLOADED):
        Decoder(model, drafter, (), [JudgeRule(judge)]).decode(rows)
    asked = [(row, index, ruling) for row in rows for index, ruling in row.rulings.items() if ruling.risk(0) <= 1]
    for row, index, ruling in asked:
        output = draft(torch.tensor([[*row.tokens[:index], ruling.draft_token]]), output_hidden_states=True)
        features = torch.cat([output.hidden_states[-1][0, -1], output.logits[0, -2].softmax(-1).max()[None]])
        assert ruling.risk(0) == pytest.approx(judge(features).item(), abs=1e-3)
    assert len(asked) > 5


def test_asking_blindly_changes_nothing_and_reads_from_the_device_once_a_round(pair):
    def decode(asks_blindly):
        rows = [Row(random_prompt(seed), 30, 0.5) for seed in range(2)]
        drafter = model_drafter.JudgeCandidateGenerator(pair[1], 2)
        decoder = Decoder(pair[0], drafter, (), [JudgeRule(random_judge(*pair))], 4)
        decoder.verifier.asks_blindly = asks_blindly
        decoder.decode(rows)
        return [(row.tokens, row.judged) for row in rows], max(len(row.rounds) for row in rows)

    transfers = []
    with patch.object(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor) or tensor):
        found, rounds = decode(True)
    assert (found, rounds) == decode(False) and found[0][1]
    assert rounds - 1 <= len(transfers) <= rounds  # the last round may draft nothing


def test_costs_are_measured_once_and_find_a_kernels_bargains(tmp_path, monkeypatch):
    clock, model = SimpleNamespace(now=0.0), tiny_model()

    def tick(module, arguments):
        clock.now += 0.1 * -(-arguments[0].numel() // 6)  # blocks of six tokens

    model.get_input_embeddings().register_forward_pre_hook(tick)
    monkeypatch.setattr(machine, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(machine, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(machine, "cached_assets_path", lambda *names: tmp_path)

    def in_a_new_process():
        monkeypatch.setattr(machine, "_known", {})
        return costs.pass_costs(TorchRunner(model, 1), lambda: TorchRunner(model, 1))

    found, spent = in_a_new_process(), clock.now
    assert [found(each) for each in (1, 6, 7, 12, 13)] == pytest.approx([0.1, 0.1, 0.2, 0.2, 0.3])
    assert found(160) == pytest.approx(2.7, rel=0.3)
    assert in_a_new_process() == found and clock.now == spent
    model.double()
    assert in_a_new_process() and clock.now > spent
