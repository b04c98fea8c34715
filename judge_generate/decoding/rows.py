"""One sequence being decoded, and the record of its rounds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..acceptance.guards import RepeatWatch


class Round(NamedTuple):
    start: int  # the row's length before the round
    drafted: int
    accepted: int
    refused_risk: float


@dataclass(frozen=True)
class JudgeStats:
    """What happened in one call, summed over its `rows`.

    `accepted` counts the draft tokens in the output, the `judged` ones included.
    """

    rounds: int
    drafted: int
    accepted: int
    judged: int
    new_tokens: int
    judged_positions: tuple[int, ...]  # indices into the new tokens
    rows: tuple["JudgeStats", ...] = field(default=(), repr=False)

    @classmethod
    def total(cls, rows: Sequence["JudgeStats"]) -> "JudgeStats":
        counts = ("rounds", "drafted", "accepted", "judged", "new_tokens")
        sums = {name: sum(getattr(row, name) for row in rows) for name in counts}
        positions = sorted({position for row in rows for position in row.judged_positions})
        return cls(**sums, judged_positions=tuple(positions), rows=tuple(rows))

    @property
    def tokens_per_round(self) -> float:
        return self.new_tokens / self.rounds if self.rounds else 0.0


@dataclass(eq=False)
class Row:
    tokens: list[int]
    max_length: int
    threshold: float = 0.0
    cached: int = 0  # leading tokens that were put into the target's slot beforehand
    unknown: int = 0  # leading tokens that only that cache has seen; `tokens` has stand-ins for them
    prompt_length: int = field(init=False)
    slot: int = field(default=0, init=False)
    rounds: list[Round] = field(default_factory=list, init=False)
    judged: set[int] = field(default_factory=set, init=False)  # indices into `tokens`
    repeats: RepeatWatch = field(default_factory=RepeatWatch, init=False)
    finished: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = len(self.tokens)

    def cut(self, length: int) -> None:
        """Forget everything after the first `length` tokens."""
        del self.tokens[length:]
        self.rounds = [each for each in self.rounds if each.start < length]
        self.judged = {index for index in self.judged if index < length}
        self.repeats = RepeatWatch()

    @property
    def response(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def stats(self) -> JudgeStats:
        judged = tuple(index - self.prompt_length for index in sorted(self.judged))
        drafted = sum(each.drafted for each in self.rounds)
        accepted = sum(min(each.accepted, len(self.tokens) - each.start) for each in self.rounds)
        return JudgeStats(len(self.rounds), drafted, accepted, len(judged), len(self.response), judged)
