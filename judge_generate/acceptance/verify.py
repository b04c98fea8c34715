"""Chooses what survives of each row's draft, given the target's pass over it. A chain is the simplest tree."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..features import Mismatches
from ..runtime.masks import Parents, chain
from ..runtime.runner import Pass
from .rules import Rule


@dataclass
class Draft:
    """A tree of tokens for each row. Node 0 is the row's last token, so drafted token `i` is node `i + 1`."""

    tokens: Tensor  # [rows, drafted]
    counts: list[int]  # real tokens in each row; padding follows them
    logits: Tensor | None = None  # [rows, drafted, vocabulary]: what each token was chosen from
    states: Tensor | None = None  # [rows, drafted, hidden]: the draft's state after reading each token
    parents: Parents | None = None  # None for chains


@dataclass
class Verdict:
    path: list[int]  # the surviving nodes, from the root
    tokens: list[int]  # their tokens without the root's, then the target's own next token
    judged: list[bool]  # for each of those, whether only the rule kept it
    refused_risk: float  # the lowest risk that the threshold turned away; infinite when there was none


def verify(
    draft: Draft, target: Pass, rule: Rule | None, thresholds: Sequence[float], stop_tokens: Collection[int]
) -> list[Verdict]:
    """Keep each row's longest surviving path; of equally long ones, that with the fewest judged tokens."""
    choices = target.logits.argmax(-1)
    # One transfer from the device. Column 0 stands in for the root, so that tokens are indexed by node.
    chosen, tokens = torch.stack([choices, torch.cat([choices[:, :1], draft.tokens.to(choices)], dim=1)]).tolist()
    parents = draft.parents or [chain(choices.shape[1])] * len(chosen)

    risks: list[dict[int, float]] = [{} for _ in chosen]
    if rule is not None:
        strict = {*stop_tokens, *rule.strict_tokens}
        places = [
            (row, node, parent)
            for row, count in enumerate(draft.counts)
            for node, parent in enumerate(parents[row][1 : count + 1], 1)
            if tokens[row][node] != chosen[row][parent] and strict.isdisjoint((tokens[row][node], chosen[row][parent]))
        ]
        if places:
            for (row, node, _), risk in zip(places, rule.risk(_gather(draft, target, places)).tolist(), strict=True):
                risks[row][node] = risk if math.isfinite(risk) else math.inf
    return [
        _best_path(tokens[row], chosen[row], parents[row][: count + 1], risks[row], thresholds[row])
        for row, count in enumerate(draft.counts)
    ]


def _gather(draft: Draft, target: Pass, places: list[tuple[int, int, int]]) -> Mismatches:
    if draft.logits is None:
        raise ValueError("A judge needs a drafter that gives logits.")
    device = target.logits.device
    rows, nodes, parents = torch.tensor(places, device=device).T
    drafted = rows.to(draft.tokens.device), (nodes - 1).to(draft.tokens.device)
    return Mismatches(
        tokens=draft.tokens[drafted].to(device),
        target_logits=target.logits[rows, parents],
        draft_logits=draft.logits[drafted].to(device),
        target_state=None if target.states is None else target.states[rows, nodes],
        draft_state=None if draft.states is None else draft.states[drafted].to(device),
    )


def _best_path(
    tokens: list[int], chosen: list[int], parents: Sequence[int], risks: dict[int, float], threshold: float
) -> Verdict:
    paths = {0: [0]}
    refused_risk = math.inf
    for node, parent in enumerate(parents):
        if parent in paths:
            risk = risks.get(node, math.inf)
            if tokens[node] == chosen[parent] or risk < threshold:
                paths[node] = [*paths[parent], node]
            else:
                refused_risk = min(refused_risk, risk)
    path = max(paths.values(), key=lambda path: (len(path), -sum(node in risks for node in path)))
    kept = path[1:]
    return Verdict(
        path,
        [*(tokens[node] for node in kept), chosen[path[-1]]],
        [*(node in risks for node in kept), False],
        refused_risk,
    )
