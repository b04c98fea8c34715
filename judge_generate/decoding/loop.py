"""The one decoding loop. `generate`, mining and evaluation all run their rows through it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch.nn.functional import cross_entropy

from ..acceptance.draft import Draft
from ..acceptance.guards import Guards
from ..acceptance.rules import Rule
from ..acceptance.verdicts import Allowance, Verdict
from ..acceptance.verify import Verifier
from ..compat import CausalLM
from ..drafters.base import Drafter, Order
from ..drafters.budget import best_window
from ..runtime.choose import exact_runner
from ..runtime.runner import Pass, Runner, send, shared_length
from .pieces import Piece, begin_rounds
from .processors import Processors
from .rows import Round, Row
from .window import Plan, Planner, outlook, tally

# A job yields to have its row decoded to the end. It may then rewind the row and yield again.
Job = Iterator[None]


class Decoder:
    """Decodes as many rows side by side as the drafter has slots, each at its own pace.

    Args:
        rules: Each row names the one that decides for it.
        window: The length of each round's chain. 0 is plain decoding, and None leaves it to the loop.
        as_if_alone: Give each row the rounds, and so the text, of a batch of one. It is greedy.
        keeps_log_probs: Record the target's log-probability of each token.
        processors: Without them, decoding is greedy on the model's own logits.
        on_tokens: Called whenever rows have grown. It may cut them and finish them.
    """

    def __init__(
        self,
        model: CausalLM,
        drafter: Drafter,
        stop_tokens: Collection[int],
        rules: Sequence[Rule] = (),
        window: int | None = None,
        *,
        as_if_alone: bool = False,
        keeps_log_probs: bool = False,
        guards: Guards | None = None,
        processors: Processors | None = None,
        on_tokens: Callable[[], None] = lambda: None,
    ) -> None:
        self.slots = len(drafter.starts)
        self.target = exact_runner(model, self.slots, drafter.taps)
        self.drafter = drafter
        drafter.attach(self.target)
        self.stop_tokens = stop_tokens
        self.rules = rules
        self.reads = {name for rule in rules for name in rule.reads}
        self.sampler = processors.draft_probs if processors and processors.sample else None
        self.planner = Planner(drafter, window, bool(self.sampler))
        self.as_if_alone = as_if_alone
        self.is_in_pieces = as_if_alone and bool(window) and drafter.goes_on_anywhere
        self.keeps_log_probs = keeps_log_probs
        self.guards = guards or Guards()
        self.verifier = Verifier(rules, self.guards, stop_tokens, asks_blindly=self.target.device.type != "cpu")
        self.processors = processors
        self.on_tokens = on_tokens
        self.rows: list[Row] = []  # by slot

    @property
    def runners(self) -> list[Runner]:
        """The target's, and a draft model's if there is one."""
        return [self.target, *filter(None, [self.drafter.language_model])]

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
        self.target.truncate(row.slot, shared)
        self.drafter.truncate(row.slot, shared)
        row.cut(shared)
        row.tokens += tokens[shared:]
        row.finished = self._has_ended(row)

    @torch.no_grad()
    def _step(self) -> None:
        """One round, or a piece of one, for every row: draft, verify in one pass, and roll back to what stayed."""
        rows, processors = self.rows, self.processors
        self.target.hold_all([row.tokens for row in rows], unread=1)
        piece = self._draft_piece() if self.is_in_pieces else None
        plan = self.planner.plan_each if self.as_if_alone else self.planner.plan
        draft = piece.draft if piece else self._ask_drafter(plan(rows))
        roots = send([row.tokens[-1:] for row in rows], draft.tokens.device)
        outputs = self.target.feed(
            torch.cat([roots, draft.tokens], dim=1),
            counts=[1 + count for count in draft.counts],
            parents=draft.parents,
            states="target_state" in self.reads,
        )

        starts = [len(row.tokens) for row in rows]
        allowances = [self._allowance(row) for row in rows]
        if processors is None:
            verdicts = self.verifier.best_paths(draft, outputs, allowances)
            self._emit_verdicts(piece.close(verdicts) if piece else verdicts)
        else:
            verdicts = self._emit_token_by_token(draft, outputs, allowances, processors)
        for row, start, verdict in zip(rows, starts, verdicts, strict=True):
            self._settle(row, start, draft, verdict)
        if self.keeps_log_probs:
            self._record_log_probs(outputs, starts, verdicts)

    def _draft_piece(self) -> Piece:
        width = max(1, best_window([outlook(row).acceptance for row in self.rows], self.planner.prices)[0])
        left = begin_rounds(self.rows, self.planner.window or 0)
        return Piece(self._ask_drafter(Plan([min(each, width + 1) for each in left])), width)

    def _ask_drafter(self, plan: Plan) -> Draft:
        sequences, rooms = [row.tokens for row in self.rows], [row.room for row in self.rows]
        wants = {"logits": bool(self.rules), "states": "draft_state" in self.reads}
        return self.drafter.propose(
            Order(sequences, plan.depths, rooms, 0, plan.budgets, sampler=self.sampler, **wants)
        )

    def _allowance(self, row: Row) -> Allowance:
        if not self.rules:
            return Allowance(0.0, 0)
        return row.allowance(self.guards, row.tokens[: row.rounds[-1].start] if self.is_in_pieces else row.tokens)

    def _emit_verdicts(self, verdicts: list[Verdict]) -> None:
        for row, verdict in zip(self.rows, verdicts, strict=True):
            for index in range(len(verdict.tokens)):
                if not row.finished:
                    self._emit(row, verdict, index)
        self.on_tokens()

    def _emit_token_by_token(
        self, draft: Draft, outputs: Pass, allowances: list[Allowance], processors: Processors
    ) -> list[Verdict]:
        """Each token is final before the next one is scored, so processors never see one that is taken back."""
        verdicts = [Verdict() for _ in self.rows]
        rows, depth = list(self.rows), 0
        while rows:
            going = {row.slot: verdicts[row.slot] for row in rows}
            scores = processors(rows, outputs.logits[list(going), [each.path[-1] for each in going.values()]])
            self.verifier.extend(going, draft, outputs, allowances, scores, processors.sample)
            for row, verdict in zip(rows, going.values(), strict=True):
                self._emit(row, verdict, depth)
            self.on_tokens()
            depth += 1
            unfinished = [row for row in rows if not row.finished]
            rows = [row for row in unfinished if len(going[row.slot].path) > depth]
            if processors.in_lockstep and rows != unfinished:
                break
        return verdicts

    def _emit(self, row: Row, verdict: Verdict, index: int) -> None:
        if verdict.judged[index]:
            row.judged.add(len(row.tokens))
        if index in verdict.rulings:
            row.rulings[len(row.tokens)] = verdict.rulings[index]
        row.tokens.append(verdict.tokens[index])
        row.finished = self._has_ended(row)

    def _settle(self, row: Row, start: int, draft: Draft, verdict: Verdict) -> None:
        emitted = max(0, len(row.tokens) - start)
        if emitted:
            so_far = row.rounds.pop() if self.is_in_pieces else Round(start, draft.counts[row.slot], 0)
            row.rounds.append(so_far._replace(accepted=so_far.accepted + min(emitted, len(verdict.path) - 1)))
            row.asked += [(so_far.start, ruling) for ruling in verdict.asked]
            row.tallies.append(tally(draft, row.slot, verdict.path, start))
        self.target.keep_path(row.slot, start - 1, verdict.path[:emitted])
        self.drafter.settle(row.slot, row.tokens, start)

    def _record_log_probs(self, outputs: Pass, starts: list[int], verdicts: list[Verdict]) -> None:
        places = [
            (row.slot, node, token)
            for row, start, verdict in zip(self.rows, starts, verdicts, strict=True)
            for node, token in zip(verdict.path, row.tokens[start:], strict=False)
        ]
        slots, nodes, tokens = torch.tensor(places, device=outputs.logits.device).T
        found = -cross_entropy(outputs.logits[slots, nodes].float(), tokens, reduction="none")
        for (slot, _, _), log_prob in zip(places, found.tolist(), strict=True):
            self.rows[slot].log_probs.append(log_prob)

    def _add(self, row: Row) -> None:
        row.slot = len(self.rows)
        self.rows.append(row)
        self.target.truncate(row.slot, row.cached)
        self.drafter.begin(row.slot, row.unknown, row.cached)

    def _remove(self, row: Row) -> None:
        """The last row takes over the slot, so that passes stay dense. This one's cache waits behind them."""
        last = self.rows.pop()
        if last is not row:
            self.target.swap(row.slot, last.slot)
            self.drafter.swap(row.slot, last.slot)
            self.rows[row.slot] = last
            row.slot, last.slot = last.slot, row.slot

    def _has_ended(self, row: Row) -> bool:
        has_stop_token = len(row.tokens) > row.prompt_length and row.tokens[-1] in self.stop_tokens
        return has_stop_token or len(row.tokens) >= row.max_length
