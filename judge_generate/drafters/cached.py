"""Drafters that keep each row's text in a runner of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.runner import Pass, Runner
from ..runtime.torch_runner import TorchRunner
from .base import Order
from .stepping import SteppingDrafter

LONGEST_TAIL = 16


class CachedDrafter(SteppingDrafter):
    skipped = 0  # tokens at the start of a text that the runner does not read

    def __init__(self, runner: Runner, context: int) -> None:
        super().__init__(len(runner.lengths))
        self.runner = runner
        self.context = context
        self.reads_trees = runner.takes_trees

    def attach(self, target: TorchRunner) -> None:
        super().attach(target)
        self.runner.vocab_size = target.vocab_size

    def truncate(self, slot: int, length: int) -> None:
        self.runner.truncate(slot, max(0, length - self.starts[slot] - self.skipped))

    def settle(self, slot: int, tokens: list[int], start: int) -> None:
        if 0 < start - self.starts[slot] - self.skipped < self.context:
            super().settle(slot, tokens, start)
        else:
            self.truncate(slot, 0)

    def swap(self, first: int, second: int) -> None:
        super().swap(first, second)
        self.runner.swap(first, second)

    def _texts(self, order: Order) -> list[list[int]]:
        """Empty for a row that has outgrown the drafter's context. There the target goes on alone."""
        rows = zip(order.slots, order.sequences, strict=True)
        texts = (tokens[self.starts[slot] + self.skipped :] for slot, tokens in rows)
        return [text if len(text) < self.context else [] for text in texts]

    def _reach(self, order: Order) -> Sequence[int]:
        lengths = [len(text) for text in self._texts(order)]
        return [self.context - max(lengths) if length else 0 for length in lengths]

    def _read_tails(self, order: Order, states: bool = False) -> Pass:
        # A row without a text keeps its place in the batch.
        texts = [text or [0] for text in self._texts(order)]
        behind = [len(text) - self.runner.lengths[slot] for slot, text in zip(order.slots, texts, strict=True)]
        # Rereading a few tokens in some rows saves the others a pass of their own.
        longest = min(LONGEST_TAIL if self.reads_trees or len(texts) == 1 else 2, *map(len, texts))
        tail = max([1, *(each for each in behind if each <= longest)])
        self.runner.hold_all(texts, tail, order.first_slot)
        return self.runner.feed(torch.tensor([text[-tail:] for text in texts]), order.first_slot, keep=1, states=states)

    def _read_roots(self, order: Order) -> Tensor:
        return self._read_tails(order).logits
