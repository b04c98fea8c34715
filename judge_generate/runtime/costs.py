"""What a model's pass costs on this machine, by the number of tokens in it."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from .. import compat
from . import machine
from .runner import Runner

logger = logging.getLogger(__name__)

WIDEST = 128
DEAREST = 2.5  # times a pass of one token. Past that, cost grows in a line.
FINEST_STEP = 1.12  # where one width costs more than another by this factor, the one between them is timed too


@dataclass(frozen=True)
class PassCosts:
    tokens: tuple[int, ...]
    seconds: tuple[float, ...]

    def __call__(self, tokens: int | np.ndarray) -> np.ndarray:
        widest = self.tokens[-1]
        slope = (self.seconds[-1] - np.interp(widest / 2, self.tokens, self.seconds)) / (widest / 2)
        return np.interp(tokens, self.tokens, self.seconds) + slope * np.maximum(0, np.subtract(tokens, widest))


# Typical shapes, for models too small to time.
ON_A_CPU = PassCosts((1, 6, 12), (1.0, 1.45, 2.5))
ON_A_GPU = PassCosts((1, 128, 256), (1.0, 1.2, 2.0))


def pass_costs(runner: Runner, spare: Callable[[], Runner]) -> PassCosts | None:
    """None for a tiny model. `spare` makes a runner like this one, with a slot to time it on."""
    if runner.weights < machine.MIN_WEIGHTS:
        return None
    model = runner.model
    places = Counter((str(weight.device), str(weight.dtype), type(weight).__name__) for weight in model.parameters())
    kernels = Counter((type(module).__name__, getattr(module, "kernel_name", "")) for module in model.modules())
    gpus = [torch.cuda.get_device_name(runner.device)] if runner.device.type == "cuda" else []
    conditions = runner.name, runner.weights, places, kernels, gpus, getattr(model, "hf_device_map", None)
    return PassCosts(*map(tuple, machine.measured_once(conditions, lambda: _measure(spare()))))


def _measure(runner: Runner) -> tuple[list[int], list[float]]:
    def seconds(width: int) -> float:
        # Unlike tokens, so that a mixture of experts reads as many as it would for a text.
        tokens = torch.linspace(0, runner.vocab_size - 1, width).long()[None]

        def one_pass() -> None:
            runner.feed(tokens).logits[0, 0, 0].item()  # reading it waits for the device
            runner.truncate(0, 0)

        # A CUDA graph is first replayed in the third pass.
        return machine.fastest_of(one_pass, at_least=3 if runner.device.type == "cuda" else 2)

    logger.info("Timing %s on this machine. This happens once.", runner.model.name_or_path or "the model")
    found, limit = {1: seconds(1)}, min(WIDEST, compat.context_length(runner.model))
    while (widest := max(found)) * 2 <= limit and found[widest] < DEAREST * found[1]:
        found[widest * 2] = seconds(widest * 2)
    # Kernels work in blocks, so a few widths are bargains.
    while steep := [
        (a, b) for a, b in pairwise(sorted(found)) if a + 1 < b <= 16 and found[b] > FINEST_STEP * found[a]
    ]:
        found |= {(a + b) // 2: seconds((a + b) // 2) for a, b in steep}
    widths = sorted(found)
    # No pass is truly dearer than a wider one.
    return widths, np.minimum.accumulate([found[each] for each in reversed(widths)])[::-1].tolist()
