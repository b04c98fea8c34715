"""What a model's pass costs on this machine, by the number of tokens in it.

It is measured once and then kept on disk. The costs decide which tokens a judge sees and which random numbers are
drawn, so timing each run anew would make the text differ from run to run.
"""

import hashlib
import logging
import os
import platform
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path

from .. import compat
from ..compat import CausalLM
from ..storage import read_json, write_json
from .runner import Runner

logger = logging.getLogger(__name__)

MIN_PARAMETERS = 5_000_000  # a smaller model's passes are all overhead and noise
WIDEST = 128
DEAREST = 2.5  # times a pass of one token. Past that, cost grows in a line.
FINEST_STEP = 0.1  # of a pass of one token. Where widths differ by more, the one between them is timed too.
REPEATS, ENOUGH_SECONDS = 4, 0.8  # for each width. A CUDA graph is first replayed in the third.

_known: dict[str, "PassCosts"] = {}
_measuring = threading.Lock()


@dataclass(frozen=True)
class PassCosts:
    tokens: tuple[int, ...]
    seconds: tuple[float, ...]

    def __call__(self, tokens: int | np.ndarray) -> np.ndarray:
        half = np.interp(self.tokens[-1] / 2, self.tokens, self.seconds)
        slope = (self.seconds[-1] - half) / (self.tokens[-1] / 2)
        return np.interp(tokens, self.tokens, self.seconds) + slope * np.maximum(
            0, np.subtract(tokens, self.tokens[-1])
        )


# Typical shapes, for models too small to time.
ON_A_CPU = PassCosts((1, 6, 12), (1.0, 1.45, 2.5))
ON_A_GPU = PassCosts((1, 128, 256), (1.0, 1.2, 2.0))


def pass_costs(runner: Runner, spare: Callable[[], Runner]) -> PassCosts | None:
    """None for a tiny model. `spare` makes a runner like this one, with a slot to time it on."""
    model = runner.model
    if runner.weights < MIN_PARAMETERS:
        return None
    key = hashlib.sha256(repr(_conditions(runner)).encode()).hexdigest()[:32]

    def measured() -> PassCosts:
        if key not in _known:
            logger.info("Timing %s on this machine. This happens once.", model.name_or_path or "the model")
            _known[key] = measure(spare())
        return _known[key]

    with _measuring:
        if key not in _known:
            with suppress(OSError):  # a cache may be read-only
                path = cached_assets_path("judge_generate", "costs") / f"{key}.json"
                with FileLock(path.with_suffix(".lock")):
                    if not path.exists():
                        write_json(path, [measured().tokens, measured().seconds])
                    _known[key] = PassCosts(*map(tuple, read_json(path)))
        return measured()


def measure(runner: Runner) -> PassCosts:
    def fastest(width: int) -> float:
        # Unlike tokens, so that a mixture of experts reads as many as it would for a text.
        tokens = torch.linspace(0, runner.vocab_size - 1, width).long()[None]
        times: list[float] = []
        while len(times) < REPEATS and (len(times) < 2 or runner.device.type == "cuda" or sum(times) < ENOUGH_SECONDS):
            start = time.perf_counter()
            runner.feed(tokens).logits[0, 0, 0].item()  # reading it waits for the device
            times.append(time.perf_counter() - start)
            runner.truncate(0, 0)
        return min(times)

    found = {1: fastest(1)}
    while (widest := max(found)) * 2 <= min(WIDEST, compat.context_length(runner.model)):
        if found[widest] > DEAREST * found[1]:
            break
        found[widest * 2] = fastest(widest * 2)
    # Kernels work in blocks, so a few widths are bargains.
    while gaps := [
        (a + b) // 2
        for a, b in pairwise(sorted(found))
        if b - a > 1 and a < 16 and found[b] - found[a] > FINEST_STEP * found[1]
    ]:
        found |= {width: fastest(width) for width in gaps}
    tokens = sorted(found)
    # Noise only ever adds time, and no pass is dearer than a wider one.
    seconds = np.minimum.accumulate([found[each] for each in reversed(tokens)])[::-1]
    return PassCosts(tuple(tokens), tuple(seconds.tolist()))


def _conditions(runner: Runner) -> list[object]:
    model: CausalLM = runner.model
    places = Counter((str(weight.device), str(weight.dtype), type(weight).__name__) for weight in model.parameters())
    gpu = torch.cuda.get_device_name(runner.device) if runner.device.type == "cuda" else None
    cpu = platform.machine(), torch.backends.cpu.get_cpu_capability(), os.cpu_count(), torch.get_num_threads()
    kernels = type(runner).__name__, Counter(type(module).__name__ for module in model.modules()), torch.__version__
    return [gpu, cpu, places, kernels, runner.weights, getattr(model, "hf_device_map", None)]
