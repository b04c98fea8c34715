"""Runs a transformers model as it is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import compat
from ..compat import CausalLM
from .cache import SlotCache
from .masks import Parents, additive_mask, ancestry, chain_ancestry, layout
from .runner import Pass, Runner, send
from .support import ATTENTION_LAYERS, can_roll_back, cannot_roll_back, takes_ragged_rows, takes_trees


class TorchRunner(Runner):
    """It keeps the hidden states numbered in `taps`, side by side, for every cached token."""

    prefill_chunk = 2048

    def __init__(self, model: CausalLM, slots: int, taps: Sequence[int] = ()) -> None:
        if not can_roll_back(model):
            raise cannot_roll_back(model)
        super().__init__(model, slots)
        self.taps = list(taps)
        self.dtype = model.dtype
        self.layer_types = compat.layer_types(model)
        self.cache = SlotCache([kind in ATTENTION_LAYERS for kind in self.layer_types], slots)
        self.takes_ragged_rows = takes_ragged_rows(model)
        self.takes_trees = takes_trees(model)
        self.trims_logits = compat.accepts(model, "logits_to_keep")
        self.takes_positions = compat.accepts(model, "position_ids")
        self.sliding_windows = {
            kind: compat.text_config(model).sliding_window if kind == "sliding_attention" else None
            for kind in ATTENTION_LAYERS.intersection(self.layer_types)
        }

    def buffers(self) -> list[Tensor]:
        return [buffer for layer in (*self.cache.slot_layers.values(), self.cache.tapped) for buffer in layer.buffers]

    def load(self, slot: int, buffers: Sequence[Tensor]) -> None:
        self.cache.aim(slice(slot, slot + 1), 0)
        remaining = iter(buffers)
        for layer in self.cache.slot_layers.values():
            layer.store(next(remaining), next(remaining))
        if self.taps:
            self.cache.tapped.store(next(remaining))
        self.lengths[slot] = buffers[0].shape[2]

    @property
    def tapped(self) -> Tensor:
        """`[slots, capacity, taps * hidden]`"""
        return self.cache.tapped.buffers[0][:, 0]

    def _forward(
        self, tokens: Tensor, first_slot: int, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass:
        if parents is not None and not self.takes_trees:
            raise ValueError(f"{type(self.model).__name__} cannot read a token tree.")
        rows, width = tokens.shape
        slots = slice(first_slot, first_slot + rows)
        if self.takes_ragged_rows or self._is_rectangle(slots, counts, width):
            return self._pass(tokens, slots, counts, parents, keep, states)

        passes = [
            self._pass(tokens[row : row + 1, :count], slice(slot, slot + 1), [count], None, keep, states)
            for row, (slot, count) in enumerate(enumerate(counts, first_slot))
        ]

        def joined(parts: Sequence[Any]) -> Tensor:
            padded = (pad(part, (0, 0, 0, width - count)) for part, count in zip(parts, counts, strict=True))
            return torch.cat([part[:, -keep:] for part in padded])

        logits, hidden = zip(*passes, strict=True)
        return Pass(joined(logits), joined(hidden) if states else None)

    def _is_rectangle(self, slots: slice, counts: Sequence[int], width: int) -> bool:
        return len(set(self.lengths[slots])) == 1 and min(counts) == width

    def _pass(
        self, tokens: Tensor, slots: slice, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass:
        rows, width = tokens.shape
        lengths = self.lengths[slots]
        is_rectangle = parents is None and self._is_rectangle(slots, counts, width)
        if is_rectangle or not self.sliding_windows:
            columns = None if is_rectangle else torch.tensor(lengths)[:, None] + torch.arange(width)
            self.cache.aim(slots, max(lengths), columns)
            if not self.takes_positions:
                return self._call_model(tokens, keep, states)
            # Left to themselves, some models count from 0 in every pass.
            positions = torch.arange(lengths[0], lengths[0] + width, device=self.device)[None]
            return self._call_model(tokens, keep, states, position_ids=positions)
        sizes = send([lengths, counts], self.device)
        sees = chain_ancestry(rows, width, self.device) if parents is None else send(ancestry(parents), self.device)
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
        positions, distance = layout(cached, sees, len(node), columns)
        masks = {kind: additive_mask(distance, size, self.dtype) for kind, size in self.sliding_windows.items()}
        return self._call_model(
            tokens,
            keep,
            states,
            # Padding could otherwise run off the end of a learned position table.
            position_ids=positions.masked_fill(node >= counts[:, None], 0),
            attention_mask=dict.fromkeys(self.layer_types) | masks if len(masks) > 1 else next(iter(masks.values())),
        )

    def _call_model(self, tokens: Tensor, keep: int, states: bool, **inputs: Any) -> Pass:
        if self.trims_logits:
            inputs["logits_to_keep"] = keep
        inputs["output_hidden_states"] = [*self.taps, -1] if self.taps else states
        output = self.model(input_ids=tokens, cache=self.cache, use_cache=True, return_dict=True, **inputs)
        if self.taps:
            layers = [output.hidden_states[index].to(self.device) for index in self.taps]
            self.cache.tapped.store(torch.cat(layers, dim=-1)[:, None])
        # Some models take a cache and ignore it.
        if self.sliding_windows and not next(iter(self.cache.slot_layers.values())).is_initialized:
            raise cannot_roll_back(self.model)
        logits = output.logits[:, -keep:].to(self.device)
        return Pass(logits, output.hidden_states[-1][:, -keep:].to(self.device) if states else None)
