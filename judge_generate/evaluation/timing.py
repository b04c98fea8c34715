"""Times settings side by side through `generate`, one request at a time."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ..compat import CausalLM
from ..drafters.drafting import Drafting
from ..mining.run_folder import progress_bar
from ..storage import read_versioned, write_versioned
from .speed import Timing, gain, time_in_turns, tokens_per_second

logger = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "judge_generate timings", 1


@dataclass
class Timer:
    model: CausalLM
    drafting: Drafting
    tokenizer: Any
    max_new_tokens: int
    window: int | None

    @property
    def machine(self) -> str:
        devices = sorted({weight.device for weight in self.model.parameters()}, key=str)
        cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
        names = [torch.cuda.get_device_name(each) if each.type == "cuda" else each.type for each in devices]
        hardware = " + ".join(cpu if name == "cpu" else name for name in names)
        return f"{hardware}; torch {torch.__version__}, transformers {transformers.__version__}"

    def speculating(self, judge: Any, threshold: float | None = None, window: int | None = None) -> dict[str, Any]:
        """Arguments of `generate`."""
        shared = {"assistant_model": self.drafting, "tokenizer": self.tokenizer}
        return {**shared, "judge": judge, "judge_threshold": threshold, "num_assistant_tokens": window or self.window}

    def time(
        self, prompts: Sequence[list[int]], settings: dict[str, dict[str, Any]], log: "TimingLog", disable_tqdm: bool
    ) -> dict[str, list[Timing]]:
        if done := len(log.requests):
            logger.info("Taking %d prompts' timings from %s. Delete it to time them again.", done, log.path)
        with progress_bar("Timing", len(prompts), done, disable_tqdm or done == len(prompts)) as bar:
            for found in time_in_turns(self.model, prompts[done:], settings, self.max_new_tokens):
                log.add(found)
                bar.update()
        return {name: [Timing(*each[name]) for each in log.requests] for name in settings}


class TimingLog:
    """Lets a run go on after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = read_versioned(path, FORMAT, FORMAT_VERSION) if path.exists() else {}
        self.best_window: int | None = stored.get("best_window")
        self.requests: list[dict[str, Any]] = stored.get("requests", [])

    def add(self, timings: dict[str, Timing]) -> None:
        self.requests.append(timings)
        write_versioned(self.path, FORMAT, FORMAT_VERSION, {"best_window": self.best_window, "requests": self.requests})


def speed_figures(timings: list[Timing], baselines: dict[str, list[Timing]]) -> dict[str, Any]:
    return {
        "tokens_per_second": tokens_per_second(timings),
        "seconds_per_request": sum(each.seconds for each in timings) / len(timings),
        "tokens_per_request": sum(each.tokens for each in timings) / len(timings),
        "same_text_as_plain": sum(a.digest == b.digest for a, b in zip(timings, baselines["plain"], strict=True)),
        **{f"over_{name}": gain(timings, baseline) for name, baseline in baselines.items()},
    }
