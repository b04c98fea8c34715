"""Moves cached tokens between our slots, which hold no padding, and a transformers cache, which does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import compat
from .recurrent_runner import RecurrentRunner, row_of
from .torch_runner import TorchRunner


# A runner's buffers may outlive the call, and those made in inference mode could not be written outside it.
@torch.inference_mode(False)
@torch.no_grad()
def load_cache(runner: TorchRunner, cache: Any, mask: Tensor) -> None:
    """Put row `i` of `cache` into slot `i`. `mask`, `[rows, cached columns]`, is false on padding."""
    rows, columns = mask.shape
    runner.lengths[:rows] = mask.sum(-1).tolist()
    for index, layer in runner.cache.slot_layers.items():
        source = cache.layers[index]
        # A sliding layer holds only the last columns, and a static one has room after them.
        held = min(columns, source.keys.shape[2])
        for slot, real in enumerate(mask[:, columns - held :].to(source.keys.device)):
            keys, values = (each[slot : slot + 1, :, :held][:, :, real] for each in (source.keys, source.values))
            runner.cache.aim(slice(slot, slot + 1), runner.lengths[slot] - keys.shape[2])
            layer.update(keys, values)
    if isinstance(runner, RecurrentRunner):
        batch = {index: compat.read_state(cache.layers[index]) for index in runner.recurrent_layers}
        for slot in range(rows):
            runner.snapshots[slot] = {runner.lengths[slot]: row_of(batch, slot)}


def store_cache(runner: TorchRunner, slots: Sequence[int], cache: Any, mask: Tensor, start: int) -> int:
    """Append to `cache`, which has the first `start` of `mask`'s columns, as many more as all `slots` hold.

    Returns the number of columns that it then has.
    """
    lengths = mask.cumsum(-1)
    held = lengths.new_tensor([runner.lengths[slot] for slot in slots])[:, None]
    end = int((lengths <= held).all(0).sum())
    if isinstance(runner, RecurrentRunner):
        if not torch.equal(lengths[:, -1:], held):  # a state serves only the length that it was taken at
            return start
        for index in runner.recurrent_layers:
            compat.write_state(cache.layers[index], runner.batched_state(index, slots), end)
    positions = (lengths[:, start:end] - 1).clamp(min=0)
    for index, layer in runner.cache.slot_layers.items():
        if layer.buffers:
            rows, columns = (each.to(layer.buffers[0].device) for each in (torch.tensor(slots)[:, None], positions))
            keys, values = (buffer[rows, :, columns].transpose(1, 2) for buffer in layer.buffers)
            cache.update(keys, values, index)
    return end
