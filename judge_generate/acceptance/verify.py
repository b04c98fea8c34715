"""Chooses what survives of each row's draft, given the target's pass over it. A chain is the simplest tree.

A rule is asked only about the drafter's first choices. Judges are trained and calibrated on those, and a tree's many
other guesses would each be one more chance to slip a harmful token through.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..feature_names import DRAFT_FEATURES
from ..features import Mismatches
from ..runtime.runner import Pass, send
from .draft import Draft
from .guards import Guards
from .lossless import sample_against_draft
from .rules import Rule
from .verdicts import Allowance, Ruling, Verdict, best_path


class Scores(NamedTuple):
    """Logits after the caller's processors, each `[rows, vocabulary]`."""

    unwarped: Tensor  # before temperature and truncation, which no judge has seen in training
    final: Tensor


class Drawn(NamedTuple):
    """The target's token after every node, from an engine that samples them all at once."""

    tokens: Tensor
    final: Tensor  # the logits that they were drawn from


class Place(NamedTuple):
    row: int
    node: int
    parent: int


class Verifier:
    """Every rule scores every mismatch, so that a comparison can tell where another would have decided otherwise.

    With `asks_blindly` they score every first choice, so that the host waits for the device only once.
    """

    def __init__(
        self, rules: Sequence[Rule], guards: Guards, stop_tokens: Collection[int], asks_blindly: bool = False
    ) -> None:
        self.rules = rules
        self.min_probability = guards.min_probability
        self.strict_tokens = {*stop_tokens, *guards.strict_tokens}
        self.strict_by_rule = [set(rule.strict_tokens) for rule in rules]
        self.asks_blindly = asks_blindly

    def best_paths(
        self, draft: Draft, target: Pass, allowances: Sequence[Allowance], drawn: Drawn | None = None
    ) -> list[Verdict]:
        """All nodes at once. Keeps each row's longest surviving path, and of equal ones the least judged.

        The target's own tokens are its likeliest, unless they were `drawn`.
        """
        choices = target.logits.argmax(-1) if drawn is None else drawn.tokens

        def risks_at(places: list[Place]) -> Tensor:
            if drawn is None:
                return self._risks(draft, target, places)
            rows, _, parents = send(places, choices.device).T
            return self._risks(draft, target, places, Scores(target.logits[rows, parents], drawn.final[rows, parents]))

        # Column 0 stands in for the root, so that tokens are indexed by node.
        ids = torch.stack([choices, torch.cat([choices[:, :1], send(draft.tokens, choices.device)], dim=1)])
        rows = range(len(choices))
        places = [
            Place(row, node, parent)
            for row in rows
            if allowances[row].tokens
            for parent, node in draft.first_choices(row).items()
        ]
        if self.asks_blindly and places:
            found = risks_at(places)
            both = torch.cat([ids.flatten(), found.flatten()]).cpu()  # float32 holds any token id
            ids, found = both[: ids.numel()].view_as(ids).long(), both[ids.numel() :].view_as(found)
        chosen, tokens = ids.tolist()
        asked = [
            Place(row, node, parent)
            for row, node, parent in places
            if self._may_judge(tokens[row][node], chosen[row][parent], allowances[row])
        ]
        rulings: list[dict[int, Ruling]] = [{} for _ in rows]
        if asked:
            scored, found = (places, found) if self.asks_blindly else (asked, risks_at(asked))
            risks = dict(zip(scored, found.tolist(), strict=True))
            for place in asked:
                row, node, parent = place
                rulings[row][node] = self._ruling(tokens[row][node], chosen[row][parent], risks[place])
        return [best_path(tokens[row], chosen[row], draft.tree(row), rulings[row], allowances[row]) for row in rows]

    def extend(
        self,
        verdicts: dict[int, Verdict],
        draft: Draft,
        target: Pass,
        allowances: Sequence[Allowance],
        scores: Scores,
        sample: bool,
    ) -> None:
        """Add one token to each verdict, which are keyed by row. The lossless token wins wherever it was drafted."""
        ends = {row: verdict.path[-1] for row, verdict in verdicts.items()}
        places = [Place(row, draft.first_choices(row).get(end, 0), end) for row, end in ends.items()]
        choices = _lossless_choices(draft, places, scores.final) if sample else scores.final.argmax(-1)
        ids = torch.cat([choices[:, None], send(draft.tokens[list(verdicts)], choices.device)], dim=1).tolist()
        kept_nodes, asked = [], []
        for index, ((row, first, end), tokens) in enumerate(zip(places, ids, strict=True)):
            children = (node for node, parent in enumerate(draft.tree(row)) if parent == end)
            kept_nodes.append(next((node for node in children if tokens[node] == tokens[0]), 0))
            has_allowance = allowances[row].tokens > sum(verdicts[row].judged)
            if not kept_nodes[-1] and has_allowance and self._may_judge(tokens[first], tokens[0], allowances[row]):
                asked.append(index)
        risks = {}
        if asked:
            those = Scores(scores.unwarped[asked], scores.final[asked])
            risks = dict(
                zip(asked, self._risks(draft, target, [places[i] for i in asked], those).tolist(), strict=True)
            )
        for index, ((row, first, _), tokens, node) in enumerate(zip(places, ids, kept_nodes, strict=True)):
            verdict, judged = verdicts[row], False
            if first and not node:
                ruling = self._ruling(tokens[first], tokens[0], risks.get(index, ()))
                verdict.rulings[len(verdict.tokens)] = ruling
                judged = ruling.risk(allowances[row].rule) < allowances[row].threshold
                node = first if judged else 0
            verdict.tokens.append(tokens[node])
            verdict.judged.append(judged)
            verdict.path += [node] if node else []

    def _may_judge(self, drafted: int, chosen: int, allowance: Allowance) -> bool:
        is_strict = (each in self.strict_tokens or each in allowance.stop_tokens for each in (drafted, chosen))
        return drafted != chosen and not any(is_strict)

    def _ruling(self, drafted: int, chosen: int, risks: Sequence[float]) -> Ruling:
        by_rule = zip(risks, self.strict_by_rule, strict=False)
        allowed = [math.inf if drafted in strict or chosen in strict else risk for risk, strict in by_rule]
        return Ruling(drafted, chosen, allowed)

    def _risks(self, draft: Draft, target: Pass, places: list[Place], scores: Scores | None = None) -> Tensor:
        """`[places, rules]`, infinite where a guard objects. `scores` take the place of the target's logits."""
        device = target.logits.device
        rows, nodes, parents = send(places, device).T
        drafted = send(rows, draft.tokens.device), send(nodes - 1, draft.tokens.device)
        mismatches = Mismatches(
            tokens=send(draft.tokens[drafted], device),
            target_logits=target.logits[rows, parents] if scores is None else scores.unwarped,
            draft_logits=None if draft.logits is None else draft.logits[drafted].to(device),
            target_state=None if target.states is None else target.states[rows, nodes],
            draft_state=None if draft.states is None else draft.states[drafted].to(device),
        )
        is_likely = mismatches.target_log_prob.exp() > self.min_probability
        if scores is not None:
            is_likely &= scores.final.softmax(-1).gather(-1, mismatches.tokens[:, None])[:, 0] > self.min_probability
        is_copied = send([each.row in draft.copied for each in places], device)

        def risks_by(rule: Rule) -> Tensor:
            if DRAFT_FEATURES.isdisjoint(rule.reads):
                return _checked_risks(rule, mismatches)
            if draft.logits is None:
                return torch.full(is_copied.shape, math.inf, device=device)
            return torch.where(is_copied, math.inf, _checked_risks(rule, mismatches))

        risks = torch.stack([risks_by(rule) for rule in self.rules], dim=1)
        return torch.where(is_likely[:, None] & risks.isfinite(), risks, math.inf)


def _checked_risks(rule: Rule, mismatches: Mismatches) -> Tensor:
    tokens = mismatches.tokens
    risks = torch.as_tensor(rule.risk(mismatches), device=tokens.device)
    if risks.shape != tokens.shape or risks.dtype == torch.bool:
        raise ValueError(
            f"{type(rule).__name__}.risk must return one number for each of {len(tokens)} mismatches, but gave "
            f"{risks.dtype} of shape {tuple(risks.shape)}."
        )
    return risks


def _lossless_choices(draft: Draft, places: list[Place], scores: Tensor) -> Tensor:
    """A sample of each row's `scores`. Tokens that were not sampled stay only if it happens to be one of them."""
    was_sampled = [bool(node) and row not in draft.copied for row, node, _ in places]
    if draft.probs is None or not any(was_sampled):
        return scores.softmax(-1).multinomial(1)[:, 0]
    drafted = [each.row for each in places], [each.node - 1 for each in places]
    draft_probs = draft.probs[drafted].to(scores.device) * send(was_sampled, scores.device)[:, None]
    return sample_against_draft(scores.softmax(-1), draft_probs, draft.tokens[drafted].to(scores.device))
