"""What a round costs on this machine, and how many rounds a response takes."""

import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import cycle, pairwise
from statistics import median

from .. import compat
from ..compat import CausalLM
from ..decoding.loop import Decoder
from ..decoding.rows import Row
from ..drafters.budget import expected_tokens
from ..drafters.drafting import Drafting

WINDOWS = (*range(6), 7, 11, 15)
LONG_WINDOWS = (31, 63)  # these can pay only where a pass waits for the weights
ROUNDS_EACH = 4  # the first may have to compile


@dataclass
class Costs:
    """In seconds, for one request."""

    prefill: float  # by both models, of the prompt that was measured
    rounds: dict[int, float]  # by window

    @classmethod
    def measure(cls, model: CausalLM, drafting: Drafting, prompt: list[int]) -> "Costs":
        """Times the loop itself, with the windows taking turns so that a change of load hits them alike."""

        def next_round() -> None:
            times.append(time.perf_counter())
            decoder.planner.window = next(turns)
            row.finished |= len(times) > 2 * len(windows) + 1

        decoder = Decoder(model, drafting.drafter(model, 1), (), on_tokens=next_round)
        limit = min(compat.context_length(each.model) for each in decoder.runners)
        offered = WINDOWS if decoder.target.is_compute_bound else WINDOWS + LONG_WINDOWS
        windows = [each for each in offered if each <= decoder.drafter.max_depth]
        prompt, turns = prompt[: max(2, limit - 2 * max(windows))], cycle(windows)
        times: list[float] = []
        first: list[float] = []
        later: dict[int, list[float]] = defaultdict(list)
        while min(len(later[each]) for each in windows) < ROUNDS_EACH and len(first) < ROUNDS_EACH * len(windows):
            row, decoder.planner.window = Row(prompt, limit), 1
            times[:] = [time.perf_counter()]
            decoder.decode([row])
            first.append(times[1] - times[0])
            for each, (start, end) in zip(row.rounds[1:], pairwise(times[1:]), strict=True):
                later[each.drafted].append(end - start)
        rounds = {window: median(later[window]) for window in windows if later[window]}
        return cls(max(0.0, min(first) - rounds[1]), rounds)

    def best_window(self, acceptance: float) -> int:
        def pace(window: int) -> float:
            return expected_tokens([acceptance], window)[-1] / self.rounds[window]

        return max(filter(None, self.rounds), key=pace)


def count_rounds(length: int, rejected: Collection[int], window: int) -> int:
    """Of a response in which the draft's tokens at the positions `rejected` do not stay."""
    rounds = start = 0
    while start < length:
        start += 1 + next((depth for depth in range(window) if start + depth in rejected), window)
        rounds += 1
    return rounds
