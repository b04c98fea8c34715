"""The part of the vLLM plug-in that needs no vLLM."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch
from tiny import greedy, judged, random_judge, random_prompt, uncached

from judge_generate import Guards
from judge_generate.acceptance.judged import JudgeRule
from judge_generate.feature_names import TARGET_FEATURES
from judge_generate.integrations.vllm.rounds import Rounds, Step


def test_a_flat_batch_of_ragged_drafts_gets_the_first_rounds_of_generate(pair):
    (model, draft), judge = pair, random_judge(*pair, TARGET_FEATURES, 0.9)
    prompts, windows = [random_prompt(seed) for seed in range(12)], [1 + seed % 5 for seed in range(12)]
    lengths = SimpleNamespace(np=np.array([len(each) for each in prompts]))
    rounds = Rounds(JudgeRule(judge), Guards(), SimpleNamespace(prompt_len=lengths, prefill_len=lengths))
    parts, expected = [], []
    for request, (prompt, window) in enumerate(zip(prompts, windows, strict=True)):
        rounds.begin(request, ())
        text = greedy(draft, prompt, len(prompt) + window)
        columns = torch.tensor(text), torch.arange(len(text)), *uncached(model, text)
        parts.append([each[len(prompt) - 1 :] for each in columns])
        stats = judged(model, draft, prompt, judge, num_assistant_tokens=window, max_new_tokens=window + 1).judge_stats
        end = next(i for i, each in enumerate(stats.tokens, 1) if each.origin in ("corrected", "target"))
        expected.append(stats.tokens[:end])
    tokens, positions, logits, states = map(torch.cat, zip(*parts, strict=True))
    offsets = torch.tensor([0, *accumulate(each + 1 for each in windows)])
    kept = rounds.verify(
        Step(list(range(12)), offsets, tokens, positions, logits, logits, logits.argmax(-1), states, None)
    )
    assert kept == [[token.id for token in each] for each in expected]
    assert rounds.totals["judged"] == sum(token.origin == "judged" for each in expected for token in each) > 0
