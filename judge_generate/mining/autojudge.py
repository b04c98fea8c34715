"""AutoJudge's semi-greedy search (arXiv 2504.20039).

Walk the mismatches of the target's response from left to right. At each, put in the draft's token and let the target
finish. If the answer stays, the mismatch is unimportant and the search goes on from the new response.
"""

from collections.abc import Generator

from ..decoding.loop import Decoder
from ..decoding.rows import Row
from ..drafters.recall import Recalling
from ..tasks.examples import Example
from .miner import RESPONSE_SHARE, Miner
from .mismatches import read_mismatches
from .store import Label, LabelStore, Search, Status

SCAN_WIDTH = 12  # tokens that the draft reads at a time in search of the next mismatch, which is rarely further


class AutoJudgeMiner(Miner):
    """With a `suffix_length`, each label gets its SelfJudge score too."""

    def __init__(
        self,
        decoder: Decoder,
        store: LabelStore,
        max_new_tokens: int,
        skip_longer_than: int | None = None,
        skip_wrong_answers: bool = False,
        suffix_length: int | None = None,
    ) -> None:
        super().__init__(decoder, store, max_new_tokens, skip_longer_than)
        self.skip_wrong_answers = skip_wrong_answers
        self.suffix_length = suffix_length
        decoder.drafter = self.recalling = Recalling(decoder.drafter, decoder.planner.prices.verify)
        decoder.planner.window = 0  # it makes its own plans

    def _status(self, example: Example, response: list[int]) -> Status:
        if example.answer(response) is None:
            return "no_answer"
        if self.skip_wrong_answers and example.task.has_right_answers and example.score(response) != 1:
            return "wrong_answer"
        return "searching"

    def _label(self, row: Row, example: Example, search: Search) -> Generator[None]:
        # Alike is not the same, so responses are held to the first one and cannot drift from it.
        answer = example.answer(search.first_response or search.response)
        start, phrasebook = len(example.prompt), self.recalling.phrasebooks[row.slot]
        phrasebook.add(example.prompt)
        text = example.prompt + search.response
        while mismatch := self._next_mismatch(
            row, text, start + (search.labels[-1].position + 1 if search.labels else 0)
        ):
            at, token = mismatch
            score = None
            if self.suffix_length:
                [score] = read_mismatches(self.decoder.runners, row.slot, text, {at: token}, self.suffix_length).scores
            phrasebook.add(text, at + 1)
            self.decoder.rewind(row, [*text[:at], token])
            yield
            phrasebook.add(row.tokens, at + 1)
            important = not example.keeps_answer(answer, row.response)
            search.labels.append(Label(at - start, text[at], token, important, score))
            if not important:
                search.first_response = search.first_response or search.response
                search.response, text = row.response, list(row.tokens)
            self.store.save(search)
            self._count(search, since=-1)
            # Continuations get shorter as the search goes on.
            left = max(0, len(text) - at) / len(search.response)
            self._show(search, 1 - (1 - RESPONSE_SHARE) * left**2)

    def _next_mismatch(self, row: Row, text: list[int], first: int) -> tuple[int, int] | None:
        self.decoder.rewind(row, text)
        for start in range(first, len(text), SCAN_WIDTH):
            for mismatch in self.recalling.disagreements(row.slot, text[: start + SCAN_WIDTH], start):
                return mismatch
        return None
