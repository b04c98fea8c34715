"""Predicts in a minute or two what a pair of models can gain, and what mining would cost."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from tqdm.auto import tqdm

from .. import compat
from ..compat import CausalLM
from ..decoding.loop import Decoder, Job
from ..decoding.rows import Row
from ..drafters.drafting import Drafting
from ..tables import markdown_table, with_interval
from .costs import Costs, count_rounds
from .intervals import bootstrap
from .speed import time_request

WORTH_IT = 1.1
SHARE_KEPT = 4  # a judge that keeps one mismatch in so many
PLAIN_STEPS = 12
MINED_PROMPTS, SUFFIX_LENGTH = 100, 20


@dataclass
class Forecast:
    """Gains are over plain `generate`, for one request at a time, prefill included. Times are in seconds."""

    prompts: int
    tokens: int
    agreement: float
    plain_step: float
    costs: Costs
    lossless_interval: tuple[float, float]
    best_window: int
    best_lossless: float
    modest_judge: float
    ceiling: float
    mining: dict[str, float]

    @property
    def verdict(self) -> str:
        if self.ceiling < WORTH_IT:
            return "Not worth it: even a judge that kept everything would gain under 10%. Try a smaller draft."
        if self.ceiling < WORTH_IT * self.best_lossless:
            return "A judge is not worth it: none could add 10% to lossless speculation, which is `judge=Exact()`."
        if self.modest_judge < WORTH_IT:
            return "Not worth it, unless a judge can safely keep most mismatches. Try a faster or closer draft."
        start = "Lossless speculation, `judge=Exact()`, is " + ("" if self.best_lossless >= WORTH_IT else "not ")
        if self.modest_judge < WORTH_IT * self.best_lossless:
            return (
                f"{start}worth it. A judge adds 10% only if it can safely keep well over a quarter of the mismatches."
            )
        return f"{start}worth it. A judge is worth training, and only `calibrate` can say what it costs in quality."

    def __str__(self) -> str:
        def over_lossless(gain: float) -> list[str]:
            return [f"{gain:.2f}x", f"{gain / self.best_lossless:.2f}x"]

        lossless = with_interval(self.best_lossless, self.lossless_interval, "{:.2f}x".format)
        gains = [
            [f"Lossless, window {self.best_window} (the best)", lossless, ""],
            ["A judge that keeps a quarter of the mismatches", *over_lossless(self.modest_judge)],
            ["The ceiling: a judge that keeps them all", *over_lossless(self.ceiling)],
        ]
        rounds = ", ".join(f"{window}: {1000 * seconds:.0f}" for window, seconds in self.costs.rounds.items())
        mining = " and ".join(f"{_duration(seconds)} with {method}" for method, seconds in self.mining.items())
        return "\n\n".join(
            [
                f"The draft agrees with {self.agreement:.1%} of {self.tokens} tokens, in {self.prompts} responses.\n"
                f"A plain step takes {1000 * self.plain_step:.0f} ms. A round takes, in ms by window, {rounds}.",
                markdown_table(["Predicted", "Over plain (95%)", "Over best lossless"], gains),
                f"Mining {MINED_PROMPTS} such prompts would take roughly {mining}.",
                self.verdict,
            ]
        )


def forecast(
    model: CausalLM, assistant_model: CausalLM, prompts: Sequence[list[int]], max_new_tokens: int, quiet: bool = False
) -> Forecast:
    """Replays the target's responses to `prompts` against measured step times."""
    start = time.perf_counter()
    rows = _respond(model, assistant_model, prompts, max_new_tokens, quiet)
    batched = time.perf_counter() - start
    lengths = [len(row.response) for row in rows]
    misses = [sorted(index - row.prompt_length for index in row.rulings) for row in rows]

    typical = sorted(prompts, key=len)[len(prompts) // 2]
    costs = Costs.measure(model, Drafting(assistant_model), typical)
    plain_prefill, plain_step = _time_plain(model, typical, min(PLAIN_STEPS, max_new_tokens))
    sizes = np.array([len(prompt) / len(typical) for prompt in prompts])
    plain = plain_prefill * sizes + plain_step * np.array(lengths)

    def seconds(window: int, rejected: Callable[[list[int]], Collection[int]] = set) -> np.ndarray:
        rounds = [count_rounds(n, rejected(each), window) for n, each in zip(lengths, misses, strict=True)]
        return costs.prefill * sizes + costs.rounds[window] * np.array(rounds)

    def best(rejected: Callable[[list[int]], Collection[int]]) -> tuple[float, int]:
        return max((float(plain.sum() / seconds(each, rejected).sum()), each) for each in costs.rounds if each)

    best_lossless, best_window = best(set)
    lossless = seconds(best_window)
    labels, tokens = sum(map(len, misses)), sum(lengths)
    continued = sum(length - position for length, each in zip(lengths, misses, strict=True) for position in each)
    # SelfJudge reads each response again with a suffix for each label. AutoJudge finishes it for each.
    reading = plain_prefill / len(typical)
    work = {"SelfJudge": (tokens + SUFFIX_LENGTH * labels) * reading, "AutoJudge": continued * batched / tokens}
    return Forecast(
        prompts=len(prompts),
        tokens=tokens,
        agreement=1 - labels / tokens,
        plain_step=plain_step,
        costs=costs,
        lossless_interval=bootstrap(lambda draw: plain[draw].sum() / lossless[draw].sum(), len(prompts)),
        best_window=best_window,
        best_lossless=best_lossless,
        modest_judge=best(lambda each: set(each) - set(each[SHARE_KEPT // 2 :: SHARE_KEPT]))[0],
        ceiling=best(lambda each: ())[0],
        mining={method: (batched + extra) * MINED_PROMPTS / len(prompts) for method, extra in work.items()},
    )


def _respond(
    model: CausalLM, assistant_model: CausalLM, prompts: Sequence[list[int]], max_new_tokens: int, quiet: bool
) -> list[Row]:
    def job() -> Job:
        yield
        bar.update()

    drafter = Drafting(assistant_model).drafter(model, min(len(prompts), 8))
    # With a window as long as the response, the draft guesses at every position.
    stop_tokens = compat.stop_token_ids(model.generation_config)
    decoder = Decoder(model, drafter, stop_tokens, window=max_new_tokens, as_if_alone=True)
    rows = [Row(prompt, len(prompt) + max_new_tokens) for prompt in prompts]
    with tqdm(desc="Measuring agreement", total=len(rows), unit="prompt", disable=quiet) as bar:
        decoder.run((row, job()) for row in rows)
    return rows


def _time_plain(model: CausalLM, prompt: list[int], steps: int) -> tuple[float, float]:
    """The prefill, and a step."""

    class Clock(list[float]):
        def put(self, tokens: object) -> None:
            self.append(time.perf_counter())

        def end(self) -> None: ...

    clocks = [Clock(), Clock()]
    for clock in clocks:
        time_request(model, prompt, max_new_tokens=max(2, steps), min_new_tokens=max(2, steps), streamer=clock)
    step = median(np.concatenate([np.diff(clock[1:]) for clock in clocks]))
    return max(0.0, min(clock[1] - clock[0] for clock in clocks) - step), float(step)


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(1, round(seconds / 60))} min"
