"""Timings of this machine, each taken once and then kept on disk.

They decide which kernels run, which tokens a judge sees and which random numbers are drawn. Taking them anew in each
run would make the text differ from run to run.
"""

import hashlib
import os
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path

from ..storage import read_json, write_json

MIN_WEIGHTS = 5_000_000  # a smaller model's passes are all overhead and noise
REPEATS, ENOUGH_SECONDS = 4, 0.5

_known: dict[str, Any] = {}
_measuring = threading.Lock()


def measured_once(conditions: object, measure: Callable[[], Any]) -> Any:
    """What `measure` gave, as JSON holds it, when this machine first met these `conditions`."""
    cpu = platform.machine(), torch.backends.cpu.get_cpu_capability(), os.cpu_count(), torch.get_num_threads()
    key = hashlib.sha256(repr([cpu, torch.__version__, conditions]).encode()).hexdigest()[:32]

    def known() -> Any:
        if key not in _known:
            _known[key] = measure()
        return _known[key]

    with _measuring:
        if key not in _known:
            with suppress(OSError):  # a cache may be read-only
                path = cached_assets_path("judge_generate", "timings") / f"{key}.json"
                with FileLock(path.with_suffix(".lock")):
                    if not path.exists():
                        write_json(path, known())
                    _known[key] = read_json(path)
        return known()


def fastest_of(work: Callable[[], object], at_least: int = 2) -> float:
    """In seconds. Noise only ever adds time."""
    times: list[float] = []
    while len(times) < at_least or (len(times) < REPEATS and sum(times) < ENOUGH_SECONDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
