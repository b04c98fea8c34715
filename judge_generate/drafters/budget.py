"""How much drafting a round is worth."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..runtime.costs import PassCosts
from .saplings import Sapling

MAX_WINDOW = 63
MAX_TREE = 1024
STEPS_AHEAD = np.array([0, 1, 2, 4, 8])


class Prices(NamedTuple):
    """In seconds."""

    verify: PassCosts
    draft: Callable[[int, np.ndarray], np.ndarray]  # by rows and steps


class Outlook(NamedTuple):
    """What a row's last rounds say of its drafter."""

    acceptance: float
    caution: float = 1.0  # see `Sapling`


def expected_tokens(rates: Sequence[float], longest: int) -> np.ndarray:
    """From one round of rows with these acceptance rates, for each window from 0."""
    return np.power.outer(rates, np.arange(longest + 1)).sum(0).cumsum()


def best_window(rates: Sequence[float], prices: Prices, longest: int = MAX_WINDOW) -> tuple[int, float]:
    """The chain, possibly empty, with the most tokens a second, and that pace. Rows share it: padding costs as much."""
    rows, windows = len(rates), np.arange(min(longest, MAX_WINDOW) + 1)
    seconds = prices.verify(rows * (windows + 1)) + prices.draft(rows, windows)
    paces = expected_tokens(rates, len(windows) - 1) / seconds
    return int(paces.argmax()), float(paces.max())


class Budget(ABC):
    """Shapes the trees of some rows, whose saplings it is given together."""

    branches: int  # the most children of a node, and the most nodes that are read at one depth

    @abstractmethod
    def plant(self, depths: Sequence[int]) -> list[Sapling]:
        """For its rows, which are the first of `depths`."""

    @abstractmethod
    def prune(self, saplings: Sequence[Sapling]) -> None:
        """Set each one's `size`, and leave it only the `tips` that are worth reading."""


@dataclass(frozen=True)
class Tree(Budget):
    """A tree of a fixed size for each row: the `size` likeliest tokens, at most `depth` deep.

    At each depth, the `branches` likeliest tokens are each given that many children.
    """

    size: int = 60
    depth: int = 6
    branches: int = 10

    def __post_init__(self) -> None:
        for name, most in (("size", MAX_TREE), ("depth", MAX_WINDOW), ("branches", MAX_WINDOW)):
            if type(value := getattr(self, name)) is not int or not 1 <= value <= most:
                raise ValueError(f"A tree's `{name}` must be an integer from 1 to {most}, got {value!r}.")

    def plant(self, depths: Sequence[int]) -> list[Sapling]:
        return [Sapling(min(each, self.depth)) for each in depths]

    def prune(self, saplings: Sequence[Sapling]) -> None:
        for sapling in saplings:
            sapling.size = self.size
            # No child is likelier than its parent.
            sapling.tips = [tip for tip in sapling.tips if tip in sapling.nodes[: self.size - 1]]


@dataclass
class WhatPays(Budget):
    """Goes on drafting, and verifies, whatever promises more tokens than its time would yield at `pace`."""

    outlooks: Sequence[Outlook]
    prices: Prices
    pace: float
    branches: int

    def __post_init__(self) -> None:
        rows = len(self.outlooks)
        self.verifying = self.pace * self.prices.verify(rows * np.arange(2, MAX_WINDOW + 2))
        self.drafting = self.pace * (self.prices.draft(rows, STEPS_AHEAD + 1) - self.prices.draft(rows, np.ones(1)))

    def plant(self, depths: Sequence[int]) -> list[Sapling]:
        return [Sapling(depth, each.caution) for each, depth in zip(self.outlooks, depths, strict=False)]

    def prune(self, saplings: Sequence[Sapling]) -> None:
        chances = np.stack([self._chances(*each) for each in zip(saplings, self.outlooks, strict=True)])
        surplus = chances.sum(0).cumsum(-1) - self.verifying - self.drafting[:, None]
        ahead, last = np.unravel_index(surplus.argmax(), surplus.shape)
        for sapling, outlook, its_chances in zip(saplings, self.outlooks, chances, strict=True):
            # Never none, or a drafter that underrates itself would have no way to show it.
            sapling.size = 1 + int(surplus[0].argmax())
            least = its_chances[ahead, last] if ahead else np.inf
            sapling.tips = [tip for tip in sapling.tips if tip.chance * outlook.acceptance >= least * (1 - 1e-9)]

    @staticmethod
    def _chances(sapling: Sapling, outlook: Outlook) -> np.ndarray:
        """For each of `STEPS_AHEAD`, the best chances that there would be by then, falling."""
        steps = np.arange(1, STEPS_AHEAD[-1] + 1)
        later = np.multiply.outer([tip.chance for tip in sapling.tips], outlook.acceptance**steps)
        reached = steps <= np.minimum(STEPS_AHEAD, sapling.levels_left)[:, None, None]
        now = np.zeros((len(STEPS_AHEAD), MAX_WINDOW))
        now[:, : len(sapling.nodes)] = [node.chance for node in sapling.nodes[:MAX_WINDOW]]
        together = np.concatenate([now, (later * reached).reshape(len(now), -1)], axis=1)
        return -np.sort(-together)[:, :MAX_WINDOW]
