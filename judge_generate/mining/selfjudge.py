"""SelfJudge (arXiv 2510.02329): the target scores each mismatch of its own response, and no task is needed."""

from collections.abc import Generator

from ..decoding.loop import Decoder
from ..decoding.rows import Row
from ..tasks.examples import Example
from .miner import Miner
from .mismatches import Reading, read_mismatches
from .store import Label, LabelStore, Search


class SelfJudgeMiner(Miner):
    def __init__(
        self, decoder: Decoder, store: LabelStore, max_new_tokens: int, skip_longer_than: int | None, suffix_length: int
    ) -> None:
        super().__init__(decoder, store, max_new_tokens, skip_longer_than)
        self.suffix_length = suffix_length

    def _label(self, row: Row, example: Example, search: Search) -> Generator[None, None, Reading | None]:
        yield from ()
        text, start = example.prompt + search.response, len(example.prompt)
        self.decoder.rewind(row, text)
        swaps = dict(self.decoder.drafter.disagreements(row.slot, text, start))
        if not swaps:
            return None
        reading = read_mismatches(self.decoder.runners, row.slot, text, swaps, self.suffix_length)
        search.labels = [
            Label(at - start, text[at], token, None, score)
            for (at, token), score in zip(swaps.items(), reading.scores, strict=True)
        ]
        self._count(search)
        return reading
