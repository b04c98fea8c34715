"""The one decoding loop. `generate`, mining and evaluation all run their rows through it."""

from collections.abc import Collection, Iterable, Iterator

import torch

from ..acceptance.rules import Rule
from ..acceptance.verify import Draft, Verdict, verify
from ..compat import CausalLM
from ..drafters.model import JudgeCandidateGenerator
from ..runtime.choose import exact_runner
from ..runtime.runner import Runner, shared_length
from .rows import Round, Row
from .window import choose_window

# A job yields to have its row decoded to the end. It may then rewind the row and yield again.
Job = Iterator[None]


class Decoder:
    """Decodes up to `slots` rows side by side, each at its own pace. `rows[i]` lives in slot `i` of both caches.

    `window` fixes the number of tokens drafted in a round; 0 is plain decoding, and None leaves it to the loop.
    """

    def __init__(
        self,
        model: CausalLM,
        drafter: JudgeCandidateGenerator,
        stop_tokens: Collection[int],
        rule: Rule | None = None,
        window: int | None = None,
    ) -> None:
        self.slots = len(drafter.runner.lengths)
        self.target = exact_runner(model, self.slots)
        self.drafter = drafter
        self.runners: tuple[Runner, ...] = (self.target, drafter.runner)
        self.stop_tokens = stop_tokens
        self.rule = rule
        self.window = window
        self.rows: list[Row] = []

    def decode(self, rows: Iterable[Row]) -> None:
        self.run((row, iter([None])) for row in rows)

    def run(self, jobs: Iterable[tuple[Row, Job]]) -> None:
        """Run each job on its row. A new one starts as soon as a slot is free."""
        waiting = iter(jobs)
        job_of: dict[Row, Job] = {}

        def resume(row: Row) -> None:
            if not any(not row.finished for _ in job_of[row]):
                del job_of[row]
                self._remove(row)

        while True:
            while len(self.rows) < self.slots and (entry := next(waiting, None)):
                row, job_of[row] = entry
                self._add(row)
                resume(row)
            if not self.rows:
                return
            self._step()
            for row in [row for row in self.rows if row.finished]:
                resume(row)

    def rewind(self, row: Row, tokens: list[int]) -> None:
        """Make `row` go on from `tokens`. The caches keep the prefix that is unchanged."""
        shared = shared_length(row.tokens, tokens)
        for runner in self.runners:
            runner.truncate(self.rows.index(row), shared)
        row.tokens = list(tokens)
        row.rounds = [each for each in row.rounds if each.start < shared]
        row.finished = self._has_ended(row)

    @torch.no_grad()
    def _step(self) -> None:
        """One round for every row: draft, verify in one target pass, and roll both caches back to what stayed."""
        reads = self.rule.reads if self.rule else ()
        sequences = [row.tokens for row in self.rows]
        draft = self.drafter.propose(sequences, [self._window(row) for row in self.rows], "draft_state" in reads)

        for slot, tokens in enumerate(sequences):
            self.target.hold(slot, tokens, len(tokens) - 1)
        roots = draft.tokens.new_tensor([tokens[-1:] for tokens in sequences])
        outputs = self.target.feed(
            torch.cat([roots, draft.tokens], dim=1),
            counts=[1 + count for count in draft.counts],
            parents=draft.parents,
            states="target_state" in reads,
        )
        verdicts = verify(draft, outputs, self.rule, [row.threshold for row in self.rows], self.stop_tokens)
        for slot, verdict in enumerate(verdicts):
            self._commit(slot, draft, verdict)

    def _window(self, row: Row) -> int:
        wanted = choose_window(row.rounds) if self.window is None else self.window
        return min(wanted, row.max_length - len(row.tokens) - 1)

    def _commit(self, slot: int, draft: Draft, verdict: Verdict) -> None:
        row = self.rows[slot]
        start = len(row.tokens)
        for token, judged in zip(verdict.tokens, verdict.judged, strict=True):
            row.tokens.append(token)
            told_to_stop = row.on_token is not None and row.on_token(row.tokens, judged)
            row.finished = told_to_stop or self._has_ended(row)
            if row.finished:
                break
        emitted = len(row.tokens) - start
        judged_at = tuple(start + index for index in range(emitted) if verdict.judged[index])
        accepted = min(emitted, len(verdict.path) - 1)
        row.rounds.append(Round(start, draft.counts[slot], accepted, judged_at, verdict.refused_risk))

        self.target.keep_path(slot, start - 1, verdict.path[:emitted])
        # The draft's cache holds a chain, so of a tree only the root is sure to be right.
        self.drafter.runner.truncate(slot, len(row.tokens) - 1 if draft.parents is None else start)

    def _add(self, row: Row) -> None:
        """The row starts from the cache of what it shares with the first row, such as a system prompt."""
        shared = shared_length(self.rows[0].tokens, row.tokens) if self.rows else 0
        for runner in self.runners:
            runner.copy(0, len(self.rows), shared)
        self.rows.append(row)

    def _remove(self, row: Row) -> None:
        """The last row takes over the slot, so that passes stay dense."""
        slot = self.rows.index(row)
        for runner in self.runners:
            runner.copy(len(self.rows) - 1, slot, len(self.rows[-1].tokens))
        self.rows[slot] = self.rows[-1]
        self.rows.pop()

    def _has_ended(self, row: Row) -> bool:
        has_stop_token = len(row.tokens) > row.prompt_length and row.tokens[-1] in self.stop_tokens
        return has_stop_token or len(row.tokens) >= row.max_length
