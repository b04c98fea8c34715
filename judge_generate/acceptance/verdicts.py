"""What verification decides for one row, once the models' choices and the risks are known."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Allowance(NamedTuple):
    threshold: float
    tokens: float  # how many the rule may keep in this round
    rule: int = 0  # which of the verifier's rules decides
    stop_tokens: Collection[int] = ()  # this row's own, besides the verifier's


class Ruling(NamedTuple):
    """A mismatch that was kept, or that ended its round."""

    draft_token: int
    target_token: int
    risks: Sequence[float] = ()  # by each rule, if they were asked

    def risk(self, rule: int) -> float:
        """Infinite where a guard objects."""
        return self.risks[rule] if self.risks else math.inf


@dataclass
class Verdict:
    path: list[int] = field(default_factory=lambda: [0])  # the surviving nodes, from the root
    tokens: list[int] = field(default_factory=list)  # theirs without the root's, then the target's own next token
    judged: list[bool] = field(default_factory=list)  # for each of those, whether only the rule kept it
    rulings: dict[int, Ruling] = field(default_factory=dict)  # by index into `tokens`
    asked: list[Ruling] = field(default_factory=list)  # every ruling that mattered, on the path or off it


def best_path(
    tokens: list[int], chosen: list[int], parents: Sequence[int], asked: dict[int, Ruling], allowance: Allowance
) -> Verdict:
    def judged_on(path: list[int]) -> int:
        return sum(node in asked for node in path)

    paths = {0: [0]}
    mattered = []
    refused: dict[int, Ruling] = {}  # by parent, of its first such child
    for node, parent in enumerate(parents):
        if parent in paths:
            ruling = asked.get(node) if judged_on(paths[parent]) < allowance.tokens else None
            mattered += [ruling] if ruling else []
            if tokens[node] == chosen[parent] or (ruling and ruling.risk(allowance.rule) < allowance.threshold):
                paths[node] = [*paths[parent], node]
            else:
                refused.setdefault(parent, ruling or Ruling(tokens[node], chosen[parent]))
    path = max(paths.values(), key=lambda path: (len(path), -judged_on(path)))
    kept = path[1:]
    rulings = enumerate([*map(asked.get, kept), refused.get(path[-1])])
    return Verdict(
        path,
        [*(tokens[node] for node in kept), chosen[path[-1]]],
        [*(node in asked for node in kept), False],
        {index: ruling for index, ruling in rulings if ruling},
        mattered,
    )
