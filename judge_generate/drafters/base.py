"""What the loop asks of any source of draft tokens."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..acceptance.draft import Draft
from ..runtime.costs import PassCosts
from ..runtime.runner import Runner, shared_length
from ..runtime.torch_runner import TorchRunner
from .budget import Budget

MINED_WINDOW = 5
READ_AHEAD = 32


@dataclass
class Order:
    """Asks for tokens after each of `sequences`, whose slots are adjacent."""

    sequences: Sequence[list[int]]
    depths: Sequence[int]  # the length of each row's chain, or the most that its tree may have
    rooms: Sequence[int]  # the most that could be used
    first_slot: int = 0
    budgets: Sequence[Budget] = ()  # with these, the drafter's confidence shapes a tree
    logits: bool = False  # whether a rule may read them
    states: bool = False
    sampler: Callable[[Tensor], Tensor] | None = None  # turns logits into the probabilities that a chain is drawn from

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + len(self.sequences))


class Drafter(ABC):
    """Drafts for up to `slots` rows, and keeps what it has read of each from round to round."""

    taps: Sequence[int] = ()  # the target's hidden states that it reads, numbered as `output_hidden_states` has them
    max_depth = sys.maxsize
    window: int | None = None  # the one that it was told to keep to
    tree: Budget | None = None  # the shape that it was told to keep to
    language_model: Runner | None = None  # the causal LM that drafts, if one does
    goes_on_anywhere = False  # whether a chain's rest is the same when it is drafted anew from the middle

    def __init__(self, slots: int) -> None:
        self.starts = [0] * slots  # where each row's text begins for this drafter
        self.target: TorchRunner

    def attach(self, target: TorchRunner) -> None:
        """When `propose` is called, `target` holds each sequence but for its last token."""
        self.target = target

    @abstractmethod
    def propose(self, order: Order) -> Draft: ...

    @abstractmethod
    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        """About how long it takes to draft so many tokens deep, where the target's passes cost `verify`."""

    def prefers_trees(self, samples: bool) -> bool:
        return False

    def begin(self, slot: int, unknown: int, cached: int) -> None:
        """A caller's cache holds the row's first `cached` tokens, and only it has seen the first `unknown`."""
        self.starts[slot] = cached if self.taps else unknown
        self.truncate(slot, 0)

    def truncate(self, slot: int, length: int) -> None:  # noqa: B027
        """The row's tokens from `length` on have changed."""

    def settle(self, slot: int, tokens: list[int], start: int) -> None:
        """The round that began after `tokens[:start]` has ended."""
        self.truncate(slot, len(tokens))

    def swap(self, first: int, second: int) -> None:
        self.starts[first], self.starts[second] = self.starts[second], self.starts[first]

    def disagreements(self, slot: int, text: list[int], start: int) -> Iterator[tuple[int, int]]:
        """The position and the token of each mismatch from `start` on, had the target written `text`.

        Whatever `slot` holds must agree with `text`. A head's guess depends on how deep in its round it lies, so this
        replays the rounds.
        """
        while start < len(text):
            if self.taps and self.target.lengths[slot] < start - 1:
                self.target.hold(slot, text, min(start + READ_AHEAD, len(text) - 1))
            depth = [min(self.window or MINED_WINDOW, self.max_depth, len(text) - start)]
            draft = self.propose(Order([text[:start]], depth, depth, slot))
            guesses = draft.tokens[0, : draft.counts[0]].tolist()
            self.truncate(slot, start)
            right = shared_length(guesses, text[start : start + len(guesses)])
            if right < len(guesses):
                yield start + right, guesses[right]
            start += right + 1


class Wrapper(Drafter):
    """Takes some rounds from `inner`, which goes on following the rows."""

    def __init__(self, inner: Drafter) -> None:
        self.inner = inner
        self.starts, self.taps, self.max_depth, self.tree = inner.starts, inner.taps, inner.max_depth, inner.tree
        self.language_model = inner.language_model

    def attach(self, target: TorchRunner) -> None:
        super().attach(target)
        self.inner.attach(target)

    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        return self.inner.seconds(rows, steps, verify)

    def prefers_trees(self, samples: bool) -> bool:
        return self.inner.prefers_trees(samples)

    def truncate(self, slot: int, length: int) -> None:
        self.inner.truncate(slot, length)

    def settle(self, slot: int, tokens: list[int], start: int) -> None:
        self.inner.settle(slot, tokens, start)

    def swap(self, first: int, second: int) -> None:
        self.inner.swap(first, second)

    def disagreements(self, slot: int, text: list[int], start: int) -> Iterator[tuple[int, int]]:
        return self.inner.disagreements(slot, text, start)
