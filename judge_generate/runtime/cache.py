"""Key-value caches that write into preallocated buffers, so that neither a step nor a rollback copies the past."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DummyLayer, DynamicLayer

HEADROOM = 128


def with_room(buffer: Tensor, length: int) -> Tensor:
    """`buffer` if it holds `length` positions, else a roomier copy. Growth is geometric, so copies stay rare."""
    held = buffer.shape[-2]
    if length <= held:
        return buffer
    # Zeros, because attention reads masked positions too, and a stray NaN would survive the mask.
    grown = buffer.new_zeros(*buffer.shape[:-2], length + max(HEADROOM, length // 4), buffer.shape[-1])
    grown[..., :held, :] = buffer
    return grown


class PreallocatedLayer(DynamicLayer):
    """A `DynamicLayer` for plain `generate`, whose keys and values are views of roomier buffers."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: dict[str, Tensor] = {}

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys = self._append("keys", key_states)
        self.values = self._append("values", value_states)
        return self.keys, self.values

    def _append(self, name: str, new: Tensor) -> Tensor:
        past = getattr(self, name)
        if past.numel() == 0:
            past = new[..., :0, :]
        buffer = self._buffers.get(name)
        # Beam search and row selection replace the view by a tensor of their own.
        if buffer is None or buffer.data_ptr() != past.data_ptr() or len(buffer) != len(past):
            buffer = past
        start, end = past.shape[-2], past.shape[-2] + new.shape[-2]
        buffer = self._buffers[name] = with_room(buffer, end)
        buffer[..., start:end, :] = new
        return buffer[..., :end, :]


@dataclass
class WritePlan:
    """Where the coming forward pass writes. All layers of a `SlotCache` share one."""

    slots: slice
    longest: int = 0
    columns: Tensor | None = None  # [rows, width], for rows that differ in length


class SlotLayer(CacheLayerMixin):
    is_sliding = False  # a sliding window is left to the mask, so that any position can be rolled back to

    def __init__(self, plan: WritePlan, slots: int) -> None:
        super().__init__()
        self.plan = plan
        self.slots = slots
        self.buffers: list[Tensor] = []

    def lazy_initialization(self, *tensors: Tensor) -> None:
        self.buffers = [new.new_zeros(self.slots, new.shape[1], 0, new.shape[3]) for new in tensors]
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.store(key_states, value_states)
        return keys, values

    def store(self, *tensors: Tensor) -> list[Tensor]:
        """Each is `[rows, heads, width, size]`."""
        if not self.is_initialized:
            self.lazy_initialization(*tensors)
        return [self._write(index, new) for index, new in enumerate(tensors)]

    def _write(self, index: int, new: Tensor) -> Tensor:
        plan = self.plan
        end = plan.longest + new.shape[2]
        if end > self.buffers[index].shape[2]:
            self.buffers[index] = with_room(self.buffers[index], end)
        buffer = self.buffers[index]
        if plan.columns is None:
            buffer[plan.slots, :, plan.longest : end] = new
        else:
            # On a CPU, `scatter_` would copy the whole of a 16-bit buffer.
            each_row = torch.arange(plan.slots.start, plan.slots.stop, device=new.device)[:, None]
            buffer[each_row, :, plan.columns.to(new.device)] = new.transpose(1, 2)
        return buffer[plan.slots, :, :end]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.plan.longest + query_length, 0

    def get_seq_length(self) -> int:
        return self.plan.longest

    def get_max_length(self) -> int:
        return -1


class SlotCache(Cache):
    """One slot for each row, filled from column 0. Its owner keeps the lengths, and rolls back by lowering one."""

    def __init__(self, has_attention: Sequence[bool], slots: int) -> None:
        self.plan = WritePlan(slice(0, slots))
        self.slot_layers = {index: SlotLayer(self.plan, slots) for index, has in enumerate(has_attention) if has}
        self.tapped = SlotLayer(self.plan, slots)  # hidden states that a drafter reads, rolled back with the rest
        super().__init__(layers=[self.slot_layers.get(index, DummyLayer()) for index in range(len(has_attention))])

    def aim(self, slots: slice, longest: int, columns: Tensor | None = None) -> None:
        """Make the next pass attend to `longest` cached columns, and write after them or else at `columns`."""
        self.plan.slots, self.plan.longest, self.plan.columns = slots, longest, columns
