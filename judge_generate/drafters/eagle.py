"""Drafts with an EAGLE head. Its cache has an entry for every token but the first, made with the state before it."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from ..acceptance.draft import Draft
from ..runtime.costs import PassCosts
from ..runtime.masks import Parents
from ..runtime.runner import Pass, send
from ..runtime.support import count_weights
from ..runtime.torch_runner import TorchRunner
from .base import Order
from .cached import CachedDrafter
from .heads import Borrowed, seconds_for_weights

if TYPE_CHECKING:
    from .eagle_head import EagleHead


class EagleRunner(TorchRunner):
    """It takes each token's state from the target, unless `guessed` has the head's own for the coming pass."""

    def __init__(self, head: "EagleHead", slots: int) -> None:
        super().__init__(head.network, slots)
        self.head = head
        self.guessed: Tensor | None = None
        self.own_vocab_size = cast(int, head.vocab_size)

    def attach(self, target: TorchRunner, starts: list[int]) -> None:
        self.target, self.starts = target, starts
        self.embed = self.head.embed_tokens or Borrowed(target.model.get_input_embeddings(), target)
        self.score = self.head.lm_head or Borrowed(target.model.get_output_embeddings(), target)

    def copy(self, source: int, destination: int, length: int) -> None:
        """Rows that differ in their first token look alike here, but their states differ."""

    def _forward(
        self, tokens: Tensor, first_slot: int, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass:
        if self.guessed is None:
            tapped, slots = self.target.tapped, range(first_slot, first_slot + len(tokens))
            begins = [[self.starts[slot] + self.lengths[slot]] for slot in slots]
            columns = (torch.tensor(begins) + torch.arange(tokens.shape[1])).clamp(max=tapped.shape[1] - 1)
            index = send(slots, tapped.device)[:, None], send(columns, tapped.device)
            self.guessed = self.head.from_target(tapped[index])
        try:
            return super()._forward(tokens, first_slot, counts, parents, keep, states)
        finally:
            self.guessed = None

    def _call_model(self, tokens: Tensor, keep: int, states: bool, **inputs: Any) -> Pass:
        hidden, normed = self.head(self.embed(tokens), self.guessed, cache=self.cache, use_cache=True, **inputs)
        logits = self.score(normed[:, -keep:])
        if (offsets := self.head.d2t) is not None:
            # Minus infinity for the other tokens would make every KL divergence infinite.
            whole = logits.amin(-1, keepdim=True).repeat(1, 1, self.own_vocab_size)
            logits = whole.index_copy_(-1, torch.arange(len(offsets), device=offsets.device) + offsets, logits)
        return Pass(logits, hidden[:, -keep:])


class EagleDrafter(CachedDrafter):
    skipped = 1
    runner: EagleRunner

    def __init__(self, head: "EagleHead", taps: Sequence[int], slots: int) -> None:
        super().__init__(EagleRunner(head, slots), sys.maxsize)
        self.taps = taps
        self.states: Tensor  # of the nodes read in this round

    def attach(self, target: TorchRunner) -> None:
        super().attach(target)
        self.runner.attach(target, self.starts)

    def propose(self, order: Order) -> Draft:
        draft = super().propose(order)
        for slot, tokens in zip(order.slots, order.sequences, strict=True):
            self.truncate(slot, len(tokens))  # the target's states will take the place of the guessed ones
        return draft

    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        return steps * seconds_for_weights(self._weights, self.target, rows, verify)

    @cached_property
    def _weights(self) -> int:
        head = self.runner.head
        return count_weights(head.network) + count_weights(head.lm_head or self.target.model.get_output_embeddings())

    def _read_roots(self, order: Order) -> Tensor:
        logits, states = self._read_tails(order)
        self.states = cast(Tensor, states)
        return logits

    def _read(self, order: Order, tokens: Tensor, parents: Parents | None) -> Pass:
        if parents is None:
            self.runner.guessed = self.states[:, -1:]
        else:
            places = send([tree[-tokens.shape[1] :] for tree in parents], self.states.device)
            self.runner.guessed = self.states.take_along_dim(places[..., None], dim=1)
        step = self.runner.feed(tokens, order.first_slot, parents=parents)
        self.states = torch.cat([self.states, cast(Tensor, step.states)], dim=1)
        return step
