"""One sequence being decoded, and the record of its rounds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..acceptance.guards import Guards, RepeatWatch
from ..acceptance.verdicts import Allowance, Ruling
from .trace import Origin, Trace, TracedToken

COUNTS = ("rounds", "drafted", "accepted", "judged", "new_tokens")


class Round(NamedTuple):
    start: int  # the row's length before the round
    drafted: int
    accepted: int


class Tally(NamedTuple):
    """Of the drafter's first choices that one round reached."""

    start: int
    tried: int
    missed: int
    doubt: float  # how many it expected to miss


@dataclass(frozen=True)
class JudgeStats:
    """What happened in one call, summed over its `rows`.

    `accepted` counts the draft tokens in the output, the `judged` ones included. `would_keep` counts the
    mismatches that a judge in shadow mode would have kept.
    """

    rounds: int
    drafted: int
    accepted: int
    judged: int
    new_tokens: int
    judged_positions: tuple[int, ...]  # indices into the new tokens
    would_keep: int
    tokens: tuple[TracedToken, ...] = field(default=(), repr=False, compare=False)  # of a single row
    rows: tuple["JudgeStats", ...] = field(default=(), repr=False)

    @classmethod
    def total(cls, rows: Sequence["JudgeStats"]) -> "JudgeStats":
        sums = {name: sum(getattr(row, name) for row in rows) for name in (*COUNTS, "would_keep")}
        positions = sorted({position for row in rows for position in row.judged_positions})
        tokens = rows[0].tokens if len(rows) == 1 else ()
        return cls(**sums, judged_positions=tuple(positions), tokens=tokens, rows=tuple(rows))

    @property
    def tokens_per_round(self) -> float:
        return self.new_tokens / self.rounds if self.rounds else 0.0

    def trace(self, tokenizer: Any) -> Trace:
        """Where each token of the response came from."""
        if len(self.rows) > 1:
            raise ValueError("A trace shows one response. Take a row of the batch: `judge_stats.rows[0].trace(...)`.")
        return Trace(self.tokens, tokenizer)


@dataclass(eq=False)
class Row:
    tokens: list[int]
    max_length: int
    threshold: float = 0.0
    cached: int = 0  # leading tokens that were put into the target's slot beforehand
    unknown: int = 0  # leading tokens that only that cache has seen; `tokens` has stand-ins for them
    rule: int = 0  # which of the decoder's rules decides
    shadow: bool = False  # the rule is asked, but keeps nothing
    prompt_length: int = field(init=False)
    slot: int = field(default=0, init=False)
    rounds: list[Round] = field(default_factory=list, init=False)
    tallies: list[Tally] = field(default_factory=list, init=False)
    asked: list[tuple[int, Ruling]] = field(default_factory=list, init=False)  # each with its round's start
    judged: set[int] = field(default_factory=set, init=False)  # indices into `tokens`
    rulings: dict[int, Ruling] = field(default_factory=dict, init=False)  # by index into `tokens`
    log_probs: list[float] = field(default_factory=list, init=False)  # of the response's tokens
    repeats: RepeatWatch = field(default_factory=RepeatWatch, init=False)
    finished: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = len(self.tokens)

    def cut(self, length: int) -> None:
        """Forget everything after the first `length` tokens."""
        del self.tokens[length:]
        del self.log_probs[max(0, length - self.prompt_length) :]
        begun = (each for each in self.rounds if each.start < length)
        self.rounds = [each._replace(accepted=min(each.accepted, length - each.start)) for each in begun]
        self.tallies = [each for each in self.tallies if each.start < length]
        self.asked = [(start, ruling) for start, ruling in self.asked if start < length]
        self.rulings = {index: ruling for index, ruling in self.rulings.items() if index < length}
        self.judged = {index for index in self.judged if index < length}
        self.repeats = RepeatWatch()

    def allowance(self, guards: Guards, before_round: list[int]) -> Allowance:
        """What the guards leave to its rule."""
        run_length, cap = guards.repeat_length, guards.max_judged_tokens
        if run_length and self.repeats.sees_loop(before_round, self.prompt_length, run_length):
            return Allowance(0.0, 0)
        tokens = math.inf if cap is None else cap - len(self.would_keep if self.shadow else self.judged)
        return Allowance(0.0 if self.shadow else self.threshold, tokens, self.rule)

    @property
    def response(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def room(self) -> int:
        """The most tokens worth drafting. The target adds one of its own."""
        return self.max_length - len(self.tokens) - 1

    @property
    def would_keep(self) -> set[int]:
        kept = (index for index, ruling in self.rulings.items() if ruling.risk(self.rule) < self.threshold)
        return set(kept) if self.shadow else set()

    @property
    def stats(self) -> JudgeStats:
        judged = tuple(index - self.prompt_length for index in sorted(self.judged))
        drafted, accepted = sum(each.drafted for each in self.rounds), sum(each.accepted for each in self.rounds)
        counts = len(self.rounds), drafted, accepted, len(judged), len(self.response)
        return JudgeStats(*counts, judged, len(self.would_keep), tuple(self._traced()))

    def _traced(self) -> Iterator[TracedToken]:
        accepted = {each.start + depth for each in self.rounds for depth in range(each.accepted)}
        would_keep = self.would_keep
        for index, token in enumerate(self.response, self.prompt_length):
            if ruling := self.rulings.get(index):
                origin: Origin = "judged" if index in self.judged else "corrected"
                risk = ruling.risk(self.rule) if ruling.risk(self.rule) < math.inf else None
                yield TracedToken(token, origin, ruling.draft_token, ruling.target_token, risk, index in would_keep)
            elif index in accepted:
                yield TracedToken(token, "drafted", token, token)
            else:
                yield TracedToken(token, "target", None, token)
