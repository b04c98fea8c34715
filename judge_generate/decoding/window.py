"""How much to draft in each round, from the measured cost of passes and from how the rows' drafts have fared."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..acceptance.draft import Draft
from ..drafters.base import Drafter
from ..drafters.budget import MAX_WINDOW, Budget, Outlook, Prices, WhatPays, best_window
from ..runtime.choose import exact_runner
from ..runtime.costs import ON_A_CPU, ON_A_GPU, pass_costs
from .rows import Row, Tally

REMEMBERED_ROUNDS = 32
PRIOR = Tally(start=0, tried=8, missed=2, doubt=2.0)
BRANCHES_ON_A_CPU, BRANCHES_ON_A_GPU = 4, 10


class Plan(NamedTuple):
    depths: list[int]
    budgets: Sequence[Budget] = ()


class Planner:
    """`window` fixes the length of a chain."""

    def __init__(self, drafter: Drafter, window: int | None, samples: bool) -> None:
        self.drafter = drafter
        self.window = drafter.window if window is None else window
        self.grows_trees = drafter.prefers_trees(samples)
        target = drafter.target
        self.branches = BRANCHES_ON_A_CPU if target.is_compute_bound else BRANCHES_ON_A_GPU
        if not target.takes_trees:
            self.branches = 1

    @cached_property
    def prices(self) -> Prices:
        target = self.drafter.target
        typical = ON_A_CPU if target.is_compute_bound else ON_A_GPU
        verify = pass_costs(target, lambda: exact_runner(target.model, 1)) or typical
        return Prices(verify, partial(self.drafter.seconds, verify=verify))

    @property
    def policy(self) -> str:
        """The same for planners that give a row the same rounds."""
        if self.window is not None or self.drafter.tree:
            return "fixed by the drafter"
        return repr((self.prices.verify, self.prices.draft(1, np.ones(1)).tolist(), self.grows_trees, self.branches))

    def plan(self, rows: Sequence[Row]) -> Plan:
        """For rows that share a pass."""

        def depths(most: int) -> list[int]:
            return [min(most, self.drafter.max_depth, row.room) for row in rows]

        if self.window is not None:
            return Plan(depths(self.window))
        if self.drafter.tree:
            return Plan(depths(MAX_WINDOW), [self.drafter.tree])
        outlooks = [outlook(row) for row in rows]
        window, pace = best_window([each.acceptance for each in outlooks], self.prices, self.drafter.max_depth)
        if not self.grows_trees:
            return Plan(depths(window))
        return Plan(depths(MAX_WINDOW if window else 0), [WhatPays(outlooks, self.prices, pace, self.branches)])

    def plan_each(self, rows: Sequence[Row]) -> Plan:
        """Gives each row the round that it would have alone."""
        if self.drafter.tree:
            return self.plan(rows)
        plans = [self.plan([row]) for row in rows]
        return Plan([each.depths[0] for each in plans], [budget for each in plans for budget in each.budgets])


def outlook(row: Row) -> Outlook:
    """Rounds without a draft age the record too, so a row that gave up drafting tries again."""
    _, tried, missed, doubt = map(sum, zip(PRIOR, *row.tallies[-REMEMBERED_ROUNDS:], strict=True))
    return Outlook(1 - missed / tried, missed / doubt)


def tally(draft: Draft, row: int, path: list[int], start: int) -> Tally:
    """How the first choices along `path` fared."""
    firsts = {} if row in draft.copied else draft.first_choices(row)
    tried = [node for node in path if node in firsts]
    missed = sum(firsts[node] not in path for node in tried)
    return Tally(start, len(tried), missed, sum(draft.doubts[row][node] for node in tried) if draft.doubts else 0.0)
