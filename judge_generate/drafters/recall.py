"""Drafts from other versions of a response. After a swapped token, a model mostly writes what it wrote before."""

from typing import NamedTuple

import numpy as np

from ..acceptance.draft import Draft
from ..runtime.costs import PassCosts
from .base import Drafter, Order, Wrapper
from .budget import Prices, best_window

MAX_COPIED = 15
# By the length of a match, how often a copied token was right on SmolLM2's maths. It decides only how many to draft.
ACCEPTANCE = {8: 0.9, 4: 0.8, 3: 0.7, 2: 0.55, 1: 0.45}


class Guess(NamedTuple):
    tokens: list[int]
    acceptance: float


class Phrasebook:
    """Of several texts with the same phrase, the one added last wins."""

    def __init__(self) -> None:
        self.places: dict[tuple[int, ...], tuple[list[int], int]] = {}

    def add(self, text: list[int], start: int = 0) -> None:
        """Make the tokens from `start` on available to copy."""
        text = list(text)
        # Backwards, so that within a text the nearest place wins.
        for index in reversed(range(start, len(text))):
            for size in ACCEPTANCE:
                if size <= index:
                    self.places[tuple(text[index - size : index])] = text, index

    def guess(self, tokens: list[int], count: int) -> Guess:
        for size, acceptance in ACCEPTANCE.items():
            if place := self.places.get(tuple(tokens[-size:])):
                text, index = place
                return Guess(text[index : index + count], acceptance)
        return Guess([], 0.0)


class Recalling(Wrapper):
    """Copies from each slot's phrasebook, if it has one. `inner` only follows the rows, for `disagreements`."""

    def __init__(self, inner: Drafter, verify: PassCosts) -> None:
        super().__init__(inner)
        self.prices = Prices(verify, lambda rows, steps: np.zeros(len(steps)))
        self.phrasebooks = [Phrasebook() for _ in self.starts]

    def begin(self, slot: int, unknown: int, cached: int) -> None:
        super().begin(slot, unknown, cached)
        self.phrasebooks[slot] = Phrasebook()

    def swap(self, first: int, second: int) -> None:
        super().swap(first, second)
        self.phrasebooks[first], self.phrasebooks[second] = self.phrasebooks[second], self.phrasebooks[first]

    def settle(self, slot: int, tokens: list[int], start: int) -> None:
        self.truncate(slot, start)

    def propose(self, order: Order) -> Draft:
        rows = zip(self.phrasebooks, order.sequences, order.rooms, strict=False)
        guesses = [phrasebook.guess(tokens, min(MAX_COPIED, room)) for phrasebook, tokens, room in rows]
        window, _ = best_window([each.acceptance for each in guesses], self.prices, MAX_COPIED)
        return Draft.of([each.tokens[:window] for each in guesses])
