"""Puts vLLM's flat batches to the verifier and the guards that `generate` uses."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Collection
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...acceptance.draft import Draft
from ...acceptance.guards import Guards
from ...acceptance.rules import Rule
from ...acceptance.verify import Drawn, Verifier
from ...decoding.rows import COUNTS, Row
from ...feature_names import DRAFT_FEATURES
from ...runtime.runner import Pass, fit_vocabulary

logger = logging.getLogger("vllm.judge_generate")  # vLLM shows only its own loggers

SCORES_AT_ONCE = 2**25  # vLLM has set no memory aside for us, and a judge makes a few float32 copies of these
LOG_SECONDS = 10


class Step(NamedTuple):
    """Request `i` has the rows from `offsets[i]` on: one for its last token, and then one for each draft token."""

    requests: list[int]  # their places in vLLM's state
    offsets: Tensor
    tokens: Tensor  # -1 where a draft has a gap
    positions: Tensor
    unwarped: Tensor
    final: Tensor
    choices: Tensor
    states: Tensor
    draft_logits: Tensor | None  # [places, window, vocabulary]


class Rounds:
    """`history` is vLLM's `RequestState`."""

    def __init__(self, rule: Rule, guards: Guards, history: Any) -> None:
        self.rule, self.guards, self.history = rule, guards, history
        self.rows: dict[int, Row] = {}  # each holds a response without its prompt
        self.stop_tokens: dict[int, Collection[int]] = {}
        self.totals = Counter(dict.fromkeys(COUNTS, 0))
        self.logged_at = time.monotonic()

    def begin(self, request: int, stop_tokens: Collection[int]) -> None:
        row = self.rows[request] = Row([], sys.maxsize, self.rule.threshold)
        self.stop_tokens[request] = stop_tokens
        # vLLM does not say how much of a pre-empted response was judged, so a cap counts as used up.
        was_preempted = self.history.prefill_len.np[request] > self.history.prompt_len.np[request]
        if was_preempted and self.guards.max_judged_tokens is not None:
            row.threshold = 0

    def verify(self, step: Step) -> list[list[int]]:
        """Each request's surviving draft tokens, and then the target's own."""
        offsets, tokens, positions = step.offsets.tolist(), step.tokens.tolist(), step.positions.tolist()
        self._read_responses(step.requests, [positions[start] + 1 for start in offsets[:-1]])
        chains = [[*takewhile(lambda token: token >= 0, tokens[start + 1 : end])] for start, end in pairwise(offsets)]
        size = max(1, SCORES_AT_ONCE // (step.final.shape[-1] * (1 + max(map(len, chains)))))
        kept = []
        for first in range(0, len(chains), size):
            part = slice(first, first + size)
            kept += self._verify_part(step, step.requests[part], offsets[:-1][part], chains[part])
        if time.monotonic() > self.logged_at + LOG_SECONDS:
            logger.info("Judge totals: %s", dict(self.totals))
            self.logged_at = time.monotonic()
        return kept

    def _read_responses(self, requests: list[int], lengths: list[int]) -> None:
        """Steps without a draft add tokens too, so the text comes from vLLM."""
        prompt_lengths = self.history.prompt_len.np
        missing = [
            (request, column)
            for request, length in zip(requests, lengths, strict=True)
            for column in range(prompt_lengths[request] + len(self.rows[request].tokens), length)
        ]
        if missing:
            texts = self.history.all_token_ids.gpu
            found = texts[torch.tensor(missing, device=texts.device).unbind(1)].tolist()
            for (request, _), token in zip(missing, found, strict=True):
                self.rows[request].tokens.append(token)

    def _verify_part(
        self, step: Step, requests: list[int], starts: list[int], chains: list[list[int]]
    ) -> list[list[int]]:
        draft, rows = Draft.of(chains), [self.rows[each] for each in requests]
        width = draft.tokens.shape[1]
        spans = zip(starts, draft.counts, strict=True)
        nodes = step.choices.new_tensor([[start + min(i, count) for i in range(width + 1)] for start, count in spans])
        if step.draft_logits is not None and DRAFT_FEATURES.intersection(self.rule.reads):
            draft.logits = fit_vocabulary(step.draft_logits[requests, :width], step.final.shape[-1])
            draft.tokens = draft.tokens.to(draft.logits.device)
        logits = step.unwarped[nodes]
        drawn = Drawn(step.choices[nodes], logits if step.final is step.unwarped else step.final[nodes])
        allowances = [
            row.allowance(self.guards, row.tokens)._replace(stop_tokens=self.stop_tokens[request])
            for request, row in zip(requests, rows, strict=True)
        ]
        verifier = Verifier([self.rule], self.guards, ())
        verdicts = verifier.best_paths(draft, Pass(logits, step.states[nodes]), allowances, drawn)
        for row, verdict, count in zip(rows, verdicts, draft.counts, strict=True):
            judged = [index for index, is_judged in enumerate(verdict.judged, len(row.tokens)) if is_judged]
            row.judged.update(judged)
            new = len(verdict.tokens)
            self.totals.update(rounds=1, drafted=count, accepted=new - 1, judged=len(judged), new_tokens=new)
        return [each.tokens for each in verdicts]
