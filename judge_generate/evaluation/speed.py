"""Times requests as a user would see them, prefill included."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import compat
from ..acceptance.rules import Exact
from ..compat import CausalLM


class Timing(NamedTuple):
    tokens: int
    seconds: float
    rounds: int | None  # None outside our loop
    judged: int


def settings_to_compare(assistant_model: CausalLM, judge: Any) -> dict[str, dict[str, Any]]:
    """Arguments of `generate` that keep the gain from speculation apart from the judge's."""
    settings: dict[str, dict[str, Any]] = {
        "plain": {},
        "lossless": {"assistant_model": assistant_model, "judge": Exact()},
    }
    if judge is not None:
        settings["judged"] = {"assistant_model": assistant_model, "judge": judge}
    return settings


def time_request(model: CausalLM, *prompts: list[int], **arguments: Any) -> Timing:
    """One call on a batch of `prompts`. Unless `arguments` differ it is greedy, whatever the model's config says."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    arguments = {"do_sample": False, "repetition_penalty": 1.0, "return_dict_in_generate": True} | arguments
    start = time.perf_counter()
    output = model.generate(ids, attention_mask=mask, **arguments)
    responses = output.sequences[:, width:].tolist()  # reading them waits for the device
    seconds = time.perf_counter() - start
    ends = compat.stop_token_ids(model.generation_config)
    tokens = sum(next((i for i, token in enumerate(row, 1) if token in ends), len(row)) for row in responses)
    stats = output.get("judge_stats")
    return Timing(tokens, seconds, stats.rounds if stats else None, stats.judged if stats else 0)


def tokens_per_second(timings: Sequence[Timing]) -> float:
    return sum(each.tokens for each in timings) / sum(each.seconds for each in timings)


def speed_table(timings: dict[str, list[Timing]]) -> str:
    """A Markdown table, padded so that it reads well in a terminal too."""
    header = [
        "Setting".ljust(max(map(len, timings))),
        "Requests",
        "Tokens a second",
        "Seconds a request",
        "Tokens a request",
        "Tokens a round",
    ]
    rows = [header, ["-" * len(title) for title in header]]
    for name, runs in timings.items():
        tokens, rounds = sum(each.tokens for each in runs), sum(each.rounds or 0 for each in runs)
        seconds = sum(each.seconds for each in runs) / len(runs)
        figures = [f"{tokens_per_second(runs):.2f}", f"{seconds:.1f}", f"{tokens / len(runs):.0f}"]
        rows.append([name, str(len(runs)), *figures, f"{tokens / rounds:.2f}" if rounds else ""])
    return "\n".join(
        f"| {' | '.join(cell.ljust(len(title)) for cell, title in zip(row, header, strict=True))} |" for row in rows
    )
