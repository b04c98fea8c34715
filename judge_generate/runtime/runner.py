"""A runner is a model together with the cached tokens of some rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..compat import CausalLM
from .masks import Parents
from .support import count_weights, is_compute_bound


class Pass(NamedTuple):
    logits: Tensor  # [rows, width, vocabulary]
    states: Tensor | None  # [rows, width, hidden]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def send(values: Any, device: torch.device) -> Tensor:
    """As a tensor on `device`, without waiting for the work that is queued there."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def fit_vocabulary(logits: Tensor, size: int) -> Tensor:
    """Models with one tokenizer may pad their vocabularies to different sizes."""
    if (lacking := size - logits.shape[-1]) <= 0:
        return logits[..., :size]
    # Minus infinity would make every KL divergence infinite.
    return torch.cat([logits, logits.amin(-1, keepdim=True).expand(*logits.shape[:-1], lacking)], dim=-1)


class Runner(ABC):
    """Slot `i` holds the first `lengths[i]` tokens of a row. Passes run over adjacent slots."""

    prefill_chunk: int
    takes_trees = False  # then prompts of different lengths can share a pass too

    def __init__(self, model: CausalLM, slots: int) -> None:
        self.model = model
        self.name = type(self).__name__  # runners of one name cost the same
        self.lengths = [0] * slots
        self.first_prefill: Callable[[Runner, int, list[int]], None] | None = None  # may know a quicker way
        # An offloaded model has no device of its own. accelerate moves its inputs.
        self.device = torch.device("cpu") if model.device.type == "meta" else model.device
        self.is_compute_bound = is_compute_bound(model)
        self.worth_a_pass = 8 if self.is_compute_bound else 256  # tokens that cost about what starting a pass does
        # A draft takes and scores its target's tokens, whose vocabulary may be padded to another size.
        self.vocab_size = self.own_vocab_size = compat.text_config(model).vocab_size

    @cached_property
    def weights(self) -> int:
        return count_weights(self.model)

    @abstractmethod
    def buffers(self) -> list[Tensor]:
        """Every key and value buffer, each `[slots, heads, capacity, size]`."""

    @abstractmethod
    def load(self, slot: int, buffers: Sequence[Tensor]) -> None:
        """Make `slot` hold what was copied from one slot of `buffers()`."""

    @abstractmethod
    def _forward(
        self, tokens: Tensor, first_slot: int, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass: ...

    @torch.no_grad()
    def feed(
        self,
        tokens: Tensor,
        first_slot: int = 0,
        *,
        counts: Sequence[int] | None = None,
        parents: Parents | None = None,
        keep: int | None = None,
        states: bool = False,
    ) -> Pass:
        """Append `tokens`, `[rows, width]`, and return the outputs at the last `keep` columns (default: all).

        Row `i` has `counts[i]` real tokens and then padding. With `parents`, the tokens form trees, not chains.
        A tree may have more nodes than `width`. Those come first, and were the last to be fed.
        """
        rows, width = tokens.shape
        counts = counts or [width] * rows
        if self.vocab_size > self.own_vocab_size:
            tokens = tokens.clamp(max=self.own_vocab_size - 1)
        logits, hidden = self._forward(send(tokens, self.device), first_slot, counts, parents, keep or width, states)
        for slot, count in enumerate(counts, first_slot):
            self.lengths[slot] += count
        return Pass(fit_vocabulary(logits, self.vocab_size), hidden)

    def hold(self, slot: int, tokens: list[int], length: int) -> None:
        """Roll back or read ahead until `slot` holds `tokens[:length]`. What it keeps must agree with `tokens`."""
        self.truncate(slot, length)
        if self.first_prefill and length and not self.lengths[slot]:
            prefill, self.first_prefill = self.first_prefill, None
            prefill(self, slot, tokens[:length])
        for start in range(self.lengths[slot], length, self.prefill_chunk):
            self.feed(torch.tensor([tokens[start : min(start + self.prefill_chunk, length)]]), slot, keep=1)

    def hold_all(self, sequences: Sequence[list[int]], unread: int, first_slot: int = 0) -> None:
        """Make each slot hold its sequence but for the last `unread` tokens."""
        texts = dict(enumerate(sequences, first_slot))
        wanted = {slot: len(tokens) - unread for slot, tokens in texts.items()}
        for slot, tokens in texts.items():
            self.truncate(slot, wanted[slot])
            if slot > first_slot and not self.lengths[slot]:
                # A new row starts from what it shares with the one before, such as a system prompt.
                shared = min(shared_length(texts[slot - 1], tokens), wanted[slot - 1], wanted[slot])
                if shared - self.lengths[slot - 1] >= self.worth_a_pass:
                    self.hold(slot - 1, tokens, shared)
                self.copy(slot - 1, slot, shared)

        gaps = {slot: wanted[slot] - self.lengths[slot] for slot in texts}
        widest_shared_pass = min(self.worth_a_pass, self.prefill_chunk) if self.takes_trees else 0
        short = [slot for slot, gap in gaps.items() if 0 < gap <= widest_shared_pass]
        if len(short) > 1:
            span = range(short[0], short[-1] + 1)
            width = max(gaps[slot] for slot in short)
            chunks = [texts[slot][self.lengths[slot] : wanted[slot]][:width] for slot in span]
            padded = torch.tensor([chunk + [0] * (width - len(chunk)) for chunk in chunks])
            self.feed(padded, span[0], counts=[len(chunk) for chunk in chunks], keep=1)
        for slot, tokens in texts.items():
            self.hold(slot, tokens, wanted[slot])

    def truncate(self, slot: int, length: int) -> None:
        """Afterwards the slot holds at most `length` tokens."""
        self.lengths[slot] = min(self.lengths[slot], length)

    def keep_path(self, slot: int, root: int, path: list[int]) -> None:
        """Of the tree fed at column `root`, keep only the nodes on `path`. A chain needs no copy."""
        if path != list(range(len(path))):
            columns = [root + node for node in path]
            for buffer in self.buffers():
                buffer[slot, :, root : root + len(path)] = buffer[slot, :, columns]
        self.truncate(slot, root + len(path))

    def copy(self, source: int, destination: int, length: int) -> None:
        """Make `destination` hold what `source` has of its first `length` tokens."""
        length = self.lengths[destination] = min(length, self.lengths[source])
        for buffer in self.buffers():
            buffer[destination, :, :length] = buffer[source, :, :length]

    def swap(self, first: int, second: int) -> None:
        lengths = self.lengths
        lengths[first], lengths[second] = lengths[second], lengths[first]
        for buffer in self.buffers():
            used = buffer[:, :, : max(lengths[first], lengths[second])]
            used[first], used[second] = used[second].clone(), used[first].clone()
