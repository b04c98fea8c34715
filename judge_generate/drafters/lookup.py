"""Drafts by copying what followed the same tokens in earlier texts."""

from typing import NamedTuple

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
