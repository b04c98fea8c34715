"""One sequence being decoded, and the record of its rounds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Round(NamedTuple):
    start: int  # the row's length before the round
    drafted: int
    accepted: int
    judged: tuple[int, ...]  # indices into the row's tokens
    refused_risk: float


@dataclass(frozen=True)
class JudgeStats:
    """What happened in one call. `accepted` counts the draft tokens in the output, the `judged` ones included."""

    rounds: int
    drafted: int
    accepted: int
    judged: int
    new_tokens: int
    judged_positions: tuple[int, ...]  # indices into the new tokens

    @property
    def tokens_per_round(self) -> float:
        return self.new_tokens / self.rounds if self.rounds else 0.0


@dataclass(eq=False)
class Row:
    tokens: list[int]
    max_length: int
    threshold: float = 0.0
    # Called after each new token, with whether it was judged. True ends the row.
    on_token: Callable[[list[int], bool], bool] | None = None
    prompt_length: int = field(init=False)
    rounds: list[Round] = field(default_factory=list, init=False)
    finished: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = len(self.tokens)

    @property
    def response(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def stats(self) -> JudgeStats:
        rounds = self.rounds
        judged = tuple(index - self.prompt_length for each in rounds for index in each.judged)
        drafted, accepted = sum(each.drafted for each in rounds), sum(each.accepted for each in rounds)
        return JudgeStats(len(rounds), drafted, accepted, len(judged), len(self.response), judged)
