"""Drafts by copying what followed the same tokens earlier in the text."""

from collections.abc import Sequence
from dataclasses import replace
from sys import maxsize

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import compat
from ..acceptance.draft import Draft
from ..runtime.costs import PassCosts
from ..runtime.masks import chain
from .base import Drafter, Order, Wrapper

MATCH_ALONE = 2  # transformers' default
MATCH_BESIDE_A_DRAFT = 4  # after a shorter one, a draft model is right more often than a copy


class LookupDrafter(Drafter):
    def __init__(self, slots: int, window: int, match: int) -> None:
        super().__init__(slots)
        self.window, self.match = window, match

    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        return np.zeros(len(steps))

    def propose(self, order: Order) -> Draft:
        rows = zip(order.slots, order.sequences, order.depths, strict=True)
        return Draft.of([_copy(torch.tensor(tokens[self.starts[slot] :]), self.match, n) for slot, tokens, n in rows])


class LookupFirst(Wrapper):
    """Copies up to `length` tokens where the last `match` have occurred before. The other rounds are `inner`'s."""

    def __init__(self, inner: Drafter, length: int, match: int) -> None:
        super().__init__(inner)
        self.length, self.match = length, match

    def propose(self, order: Order) -> Draft:
        copies = [self._copy(*each) for each in zip(order.slots, order.sequences, order.rooms, strict=True)]
        depths = [0 if copy else depth for copy, depth in zip(copies, order.depths, strict=True)]
        draft = self.inner.propose(replace(order, depths=depths))
        return _with_copies(draft, copies) if any(copies) else draft

    def _copy(self, slot: int, tokens: list[int], room: int) -> list[int]:
        text = torch.tensor(tokens[self.starts[slot] :])
        # transformers would go on to shorter matches.
        if len(text) <= self.match or not (text[:-1].unfold(0, self.match, 1) == text[-self.match :]).all(-1).any():
            return []
        return _copy(text, self.match, min(self.length, room))


def _copy(text: Tensor, match: int, length: int) -> list[int]:
    if not length:
        return []
    generator = compat.PromptLookupCandidateGenerator(None, length, match, max_length=maxsize)
    return generator.get_candidates(text[None])[0][0, len(text) :].tolist()  # type: ignore[arg-type]


def _with_copies(draft: Draft, copies: Sequence[list[int]]) -> Draft:
    """`draft` has no tokens in the rows that have a copy."""
    counts = [count + len(copy) for count, copy in zip(draft.counts, copies, strict=True)]
    width, drafted = max(counts), draft.tokens.shape[1]
    tokens = pad(draft.tokens, (0, width - drafted))
    for row, copy in enumerate(copies):
        tokens[row, : len(copy)] = tokens.new_tensor(copy)
    logits, states, probs = (
        None if each is None else pad(each, (0, 0, 0, width - drafted))
        for each in (draft.logits, draft.states, draft.probs)
    )
    # A row without drafted tokens is padded as a chain already.
    parents = draft.parents and [[*tree, *chain(width + 1)[drafted + 1 :]] for tree in draft.parents]
    copied = {row for row, copy in enumerate(copies) if copy}
    return Draft(tokens, counts, logits, states, probs, parents, draft.doubts, copied)
