"""AutoJudge's semi-greedy search (arXiv 2504.20039).

Walk the mismatches of the target's response from left to right. At each, put in the draft's token and let the target
finish. If the answer stays, the mismatch is unimportant and the search goes on from the new response.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..decoding.loop import Decoder, Job
from ..decoding.rows import Row
from ..features import FEATURES, Mismatches
from ..runtime.runner import Pass, Runner
from ..tasks.task import Example
from .run_folder import progress_bar
from .store import Label, LabelStore, Search

SCAN_WIDTH = 12  # tokens that the draft reads at a time in search of the next mismatch, which is rarely further


class AutoJudgeMiner:
    """Each prompt is one job of the decoder, so prompts share passes and a continuation reuses its prefix's cache."""

    def __init__(
        self,
        decoder: Decoder,
        store: LabelStore,
        answer_of: Callable[[list[int]], Any],
        max_new_tokens: int,
        skip_wrong_answers: bool = False,
        skip_longer_than: int | None = None,
    ) -> None:
        self.decoder = decoder
        self.store = store
        self.answer_of = answer_of
        self.max_new_tokens = max_new_tokens
        self.skip_wrong_answers = skip_wrong_answers
        self.longest_response = min(skip_longer_than or max_new_tokens, max_new_tokens)
        self.new_labels = 0

    def mine(self, examples: Sequence[Example], disable_tqdm: bool = False) -> None:
        remaining = [example for example in examples if not self.store.is_done(example)]
        done = len(examples) - len(remaining)
        rows = ((Row(each.prompt, len(each.prompt) + self.max_new_tokens), each) for each in remaining)
        with progress_bar("Mining", len(examples), done, disable_tqdm) as bar:
            self.decoder.run((row, self._search(row, example, bar)) for row, example in rows)

    def _search(self, row: Row, example: Example, progress: tqdm) -> Job:
        search = self.store.load(example)
        if search is None:
            # One token too many shows that a response is too long.
            limit = row.max_length
            row.max_length = min(limit, row.prompt_length + self.longest_response + 1)
            yield
            row.max_length = limit
            search = self._begin(example, row.response)
            self.store.save(example, search)
        answer = self.answer_of(search.response)

        # An earlier run's labels stand. Only their features have to be read again.
        features = [
            self._swap_in(row, [*example.prompt, *search.response[: label.position], label.draft_token])
            for label in search.labels
        ]
        while search.status == "searching" and (mismatch := self._next_mismatch(row, example.prompt, search)):
            position, token = mismatch
            features.append(self._swap_in(row, [*example.prompt, *search.response[:position], token]))
            yield
            important = bool(self.answer_of(row.response) != answer)
            search.labels.append(Label(position, search.response[position], token, important))
            if not important:
                search.response = row.response
            self.store.save(example, search)
            self.new_labels += 1
            progress.set_postfix(new_labels=self.new_labels)

        if features:
            self.store.save_features(example, {name: torch.cat([each[name] for each in features]) for name in FEATURES})
        if search.status == "searching":
            search.status = "mined"
            self.store.save(example, search)
        progress.update()

    def _begin(self, example: Example, response: list[int]) -> Search:
        if len(response) > self.longest_response:
            return Search(response, "too_long")
        answer = self.answer_of(response)
        if answer is None:
            return Search(response, "no_answer")
        if self.skip_wrong_answers and answer != example.reference:
            return Search(response, "wrong_answer")
        return Search(response)

    def _next_mismatch(self, row: Row, prompt: list[int], search: Search) -> tuple[int, int] | None:
        """The first position after the last label where the draft disagrees, and the draft's token there."""
        tokens = prompt + search.response
        self.decoder.rewind(row, tokens)
        first = len(prompt) + (search.labels[-1].position + 1 if search.labels else 0)
        for start in range(first, len(tokens), SCAN_WIDTH):
            end = min(start + SCAN_WIDTH, len(tokens))
            guesses = self._read(self.decoder.drafter.runner, row, end - 1, end - start).logits[0].argmax(-1)
            for index, guess in enumerate(guesses.tolist(), start):
                if guess != tokens[index]:
                    return index - len(prompt), guess
        return None

    def _swap_in(self, row: Row, tokens: list[int]) -> dict[str, Tensor]:
        """Make `tokens`, which end in a draft token, the row's text. Returns that token's features."""
        self.decoder.rewind(row, tokens)
        target, draft = (self._read(runner, row, len(tokens), 2) for runner in self.decoder.runners)
        mismatch = Mismatches(
            tokens=torch.tensor(tokens[-1:]),
            target_logits=target.logits[:, 0].cpu(),
            draft_logits=draft.logits[:, 0].cpu(),
            target_state=cast(Tensor, target.states)[:, 1].cpu(),
            draft_state=cast(Tensor, draft.states)[:, 1].cpu(),
        )
        return {name: mismatch.features([name]) for name in FEATURES}

    def _read(self, runner: Runner, row: Row, end: int, keep: int) -> Pass:
        """The outputs at the last `keep` of the row's first `end` tokens."""
        # A short gap in the cache rides along in the same pass.
        start = max(min(runner.lengths[row.slot], end - keep), end - runner.prefill_chunk)
        runner.hold(row.slot, row.tokens, start)
        return runner.feed(torch.tensor([row.tokens[start:end]]), row.slot, keep=keep, states=True)
