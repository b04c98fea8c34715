"""A runner is a model together with the cached tokens of some rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from .. import compat
from ..compat import CausalLM
from .cache import SlotCache
from .masks import Parents, additive_mask, ancestry, chain, layout

MASKABLE_LAYERS = {"full_attention", "sliding_attention"}
ROLLBACK_LAYERS = MASKABLE_LAYERS | {"chunked_attention"}


class Pass(NamedTuple):
    logits: Tensor  # [rows, width, vocabulary]
    states: Tensor | None  # [rows, width, hidden]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def can_roll_back(model: CausalLM) -> bool:
    return (
        not model.config.is_encoder_decoder
        and compat.keeps_only_keys_and_values(model)
        and set(compat.layer_types(model)) <= ROLLBACK_LAYERS
    )


def _cannot_roll_back(model: CausalLM) -> ValueError:
    return ValueError(
        f"{type(model).__name__} is not supported with `judge=` yet: rejected tokens can only be removed from a "
        "decoder-only model whose state is a plain key-value cache. Use `generate` without `judge=`."
    )


def can_batch(model: CausalLM) -> bool:
    """Whether one pass can hold rows of different lengths, or a tree."""
    return compat.accepts_custom_masks(model) and set(compat.layer_types(model)) <= MASKABLE_LAYERS


class Runner(ABC):
    """Slot `i` holds the first `lengths[i]` tokens of a row. Passes run over adjacent slots."""

    prefill_chunk: int

    def __init__(self, slots: int, device: torch.device) -> None:
        self.lengths = [0] * slots
        self.device = device

    @abstractmethod
    def buffers(self) -> list[Tensor]:
        """Every key and value buffer, each `[slots, heads, capacity, size]`."""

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
        """
        rows, width = tokens.shape
        counts = counts or [width] * rows
        result = self._forward(tokens.to(self.device), first_slot, counts, parents, keep or width, states)
        for slot, count in enumerate(counts, first_slot):
            self.lengths[slot] += count
        return result

    def hold(self, slot: int, tokens: list[int], length: int) -> None:
        """Roll back or read ahead until `slot` holds `tokens[:length]`. What it keeps must agree with `tokens`."""
        self.truncate(slot, length)
        for start in range(self.lengths[slot], length, self.prefill_chunk):
            self.feed(torch.tensor([tokens[start : min(start + self.prefill_chunk, length)]]), slot, keep=1)

    def truncate(self, slot: int, length: int) -> None:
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
        if source != destination:
            for buffer in self.buffers():
                buffer[destination, :, :length] = buffer[source, :, :length]


class TorchRunner(Runner):
    """Runs the transformers model as it is."""

    prefill_chunk = 2048

    def __init__(self, model: CausalLM, slots: int) -> None:
        if not can_roll_back(model):
            raise _cannot_roll_back(model)
        # An offloaded model has no device of its own. accelerate moves its inputs.
        super().__init__(slots, torch.device("cpu") if model.device.type == "meta" else model.device)
        self.model = model
        self.dtype = model.dtype
        layer_types = compat.layer_types(model)
        self.cache = SlotCache(len(layer_types), slots)
        self.can_batch = can_batch(model)
        self.trims_logits = compat.accepts_logits_to_keep(model)
        self.sliding_windows = {
            kind: compat.text_config(model).sliding_window if kind == "sliding_attention" else None
            for kind in layer_types
        }

    def buffers(self) -> list[Tensor]:
        return [buffer for layer in self.cache.slot_layers for buffer in layer.buffers]

    def export_cache(self, slot: int, length: int) -> DynamicCache:
        """A copy of what a slot last held, as the cache that plain `generate` would have left."""
        cache = DynamicCache(config=self.model.config)
        for index, layer in enumerate(self.cache.slot_layers):
            if layer.buffers:
                keys, values = (buffer[slot : slot + 1, :, :length] for buffer in layer.buffers)
                cache.update(keys, values, index)
        return cache

    def _forward(
        self, tokens: Tensor, first_slot: int, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass:
        rows, width = tokens.shape
        slots = slice(first_slot, first_slot + rows)
        lengths = self.lengths[slots]
        if parents is None and len(set(lengths)) == 1 and min(counts) == width:
            self.cache.aim(slots, lengths[0])
            return self._call_model(tokens, keep, states)
        if not self.can_batch:
            raise ValueError(
                f"{type(self.model).__name__} cannot take token trees or rows of different lengths in one pass. Use "
                'one row, or load it with attn_implementation="sdpa".'
            )
        sizes = torch.tensor([lengths, counts], device=self.device)
        sees = ancestry(parents or [chain(width)] * rows).to(self.device)
        return self._masked_pass(tokens, sizes, sees, slots, max(lengths) + width, keep, states)

    def _masked_pass(
        self, tokens: Tensor, sizes: Tensor, sees: Tensor, slots: slice, columns: int, keep: int, states: bool
    ) -> Pass:
        """A pass over `columns` cache columns, in which tensors alone say where each token goes.

        `sizes` holds each row's cached length, and under it the row's count of real tokens.
        """
        cached, counts = sizes
        node = torch.arange(tokens.shape[1], device=self.device)
        self.cache.aim(slots, columns - len(node), cached[:, None] + node)
        positions, distance = layout(cached, sees, columns)
        masks = {kind: additive_mask(distance, size, self.dtype) for kind, size in self.sliding_windows.items()}
        return self._call_model(
            tokens,
            keep,
            states,
            # Padding could otherwise run off the end of a learned position table.
            position_ids=positions.masked_fill(node >= counts[:, None], 0),
            attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
        )

    def _call_model(self, tokens: Tensor, keep: int, states: bool, **inputs: Any) -> Pass:
        if self.trims_logits:
            inputs["logits_to_keep"] = keep
        output = self.model(
            input_ids=tokens, cache=self.cache, use_cache=True, output_hidden_states=states, return_dict=True, **inputs
        )
        if not self.cache.slot_layers[0].is_initialized:  # some models take a cache and ignore it
            raise _cannot_roll_back(self.model)
        logits = output.logits[:, -keep:].to(self.device)
        return Pass(logits, output.hidden_states[-1][:, -keep:].to(self.device) if states else None)
