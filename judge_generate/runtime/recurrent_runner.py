"""Runs models with convolutional or recurrent layers, whose state has no column to drop for a rejected token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from .. import compat
from ..compat import CausalLM
from .cache import SlotLayer
from .masks import Parents
from .runner import Pass
from .support import RECURRENT_LAYERS, cannot_roll_back
from .torch_runner import TorchRunner

Snapshot = dict[int, compat.LayerState]  # by layer
RECENT_SNAPSHOTS = 2  # a draft reads its last two tokens again when another row of the batch needs to


class HybridLayer(LinearAttentionAndFullAttentionLayer):
    """A stock recurrent state beside our keys and values."""

    def __init__(self, attention: SlotLayer, **settings: Any) -> None:
        super().__init__(**settings)
        self.attention = attention

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.attention.update(key_states, value_states)

    def get_seq_length(self) -> int:
        return self.attention.get_seq_length()


class RecurrentRunner(TorchRunner):
    """Keeps snapshots of each row's state, by length. A rollback goes to the nearest, and `hold` reads on from it."""

    def __init__(self, model: CausalLM, slots: int, taps: Sequence[int] = ()) -> None:
        super().__init__(model, slots, taps)
        settings = compat.layer_settings(model)
        self.recurrent_layers = {i: settings[i] for i, kind in enumerate(self.layer_types) if kind in RECURRENT_LAYERS}
        self.snapshots: list[dict[int, Snapshot]] = [{} for _ in range(slots)]

    def truncate(self, slot: int, length: int) -> None:
        held = sorted(each for each in self.snapshots[slot] if each <= length)
        # The first may come from a caller's cache, whose tokens could not be read again.
        self.snapshots[slot] = {each: self.snapshots[slot][each] for each in held[:1] + held[-RECENT_SNAPSHOTS:]}
        self.lengths[slot] = max(held, default=0)

    def copy(self, source: int, destination: int, length: int) -> None:
        super().copy(source, destination, length)
        self.snapshots[destination] = self.snapshots[source]
        self.truncate(destination, length)

    def swap(self, first: int, second: int) -> None:
        super().swap(first, second)
        self.snapshots[first], self.snapshots[second] = self.snapshots[second], self.snapshots[first]

    def batched_state(self, layer: int, slots: Sequence[int]) -> compat.LayerState:
        """The slots' states as one batch. A row that has read nothing has zeros."""
        states = [self.snapshots[slot][self.lengths[slot]][layer] if self.lengths[slot] else {} for slot in slots]
        return {
            name: torch.stack([state[name] if state else torch.zeros_like(like) for state in states])
            for name, like in max(states, key=len).items()
        }

    def _pass(
        self, tokens: Tensor, slots: slice, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass:
        width = tokens.shape[1]
        rows = range(slots.start, slots.stop)
        recorded = min(width, max(keep, RECENT_SNAPSHOTS))
        for index, settings in self.recurrent_layers.items():
            attention = self.cache.slot_layers.get(index)
            layer = LinearAttentionLayer(**settings) if attention is None else HybridLayer(attention, **settings)
            compat.write_state(layer, self.batched_state(index, rows), max(self.lengths[slots]))
            layer.activate_past_recording(recurrent_states_to_keep=recorded)
            self.cache.layers[index] = layer

        result = super()._pass(tokens, slots, counts, parents, keep, states)

        for read in range(width - recorded, width + 1):
            batch = {i: compat.read_state(self.cache.layers[i], width - read) for i in self.recurrent_layers}
            if not all(batch.values()):  # the model keeps its state elsewhere, or no history of it
                raise cannot_roll_back(self.model)
            for row, slot in enumerate(rows):
                if 0 < read <= counts[row]:
                    self.snapshots[slot][self.lengths[slot] + read] = row_of(batch, row)
        return result


def row_of(batch: Snapshot, row: int) -> Snapshot:
    return {layer: {name: tensor[row] for name, tensor in state.items()} for layer, state in batch.items()}
