"""What all sources of labels share: resuming, dividing the work, progress, and reading features."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any, Protocol

from tqdm.auto import tqdm

from ..decoding.loop import Decoder, Job
from ..decoding.rows import Row
from ..tasks.examples import Example
from .mismatches import Reading, read_mismatches
from .run_folder import progress_bar
from .store import PROMPTS_PER_SHARD, LabelStore, Search, Status

BATCHES_SORTED = 16
RESPONSE_SHARE = 0.2  # of a prompt's work. It is rough, and serves only the first estimates of the time left.


class ExampleList(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


class Miner(ABC):
    """Each prompt is one job of the decoder, so prompts share passes and each keeps its cache throughout."""

    activity = "Mining"

    def __init__(
        self, decoder: Decoder, store: LabelStore, max_new_tokens: int, skip_longer_than: int | None = None
    ) -> None:
        self.decoder = decoder
        self.store = store
        self.max_new_tokens = max_new_tokens
        self.longest_response = min(skip_longer_than or max_new_tokens, max_new_tokens)
        self.bar: tqdm
        self.counts: Counter[str] = Counter()
        self.shares: dict[int, float] = {}  # of the prompts in flight, how much is done

    @abstractmethod
    def _label(self, row: Row, example: Example, search: Search) -> Generator[None, None, Reading | None]:
        """Add the missing labels to `search`. Returns their features, if it has read them on the way."""

    def mine(self, examples: ExampleList, disable_tqdm: bool = False) -> None:
        processes = self.store.processes

        def own() -> Iterator[tuple[int, Search | None]]:
            searches = enumerate(self.store.searches(len(examples)))
            return ((index, search) for index, search in searches if processes.owns(index // PROMPTS_PER_SHARD))

        def jobs() -> Iterator[tuple[Row, Job]]:
            waiting = ((examples[index], search) for index, search in own() if not self.store.is_done(search))
            # Attention spans the longest row of a batch, so prompts of like length go together.
            while some := list(islice(waiting, BATCHES_SORTED * self.decoder.slots)):
                for example, search in sorted(some, key=lambda each: len(each[0].prompt)):
                    row = Row(example.prompt, len(example.prompt) + self.max_new_tokens)
                    yield row, self._job(row, example, search)

        total = done = 0
        for index, search in own():
            total += 1
            done += self.store.is_done(search)
            if search:
                self.store.check_digest(examples[index], search.prompt_digest)
                self._count(search)
        activity = self.activity + (f" (process 1 of {processes.count})" if processes.count > 1 else "")
        with progress_bar(activity, total, done, disable_tqdm or not processes.is_main) as self.bar:
            self.decoder.run(jobs())
        processes.wait()

    def _job(self, row: Row, example: Example, search: Search | None) -> Job:
        if search is None:
            search = yield from self._begin(row, example)
            self.store.save(search)
            self._count(search)
        self._show(search, RESPONSE_SHARE)
        is_new = search.status == "searching"
        reading = (yield from self._label(row, example, search)) if is_new else None
        if search.labels:
            self.store.save_features(example.id, (reading or self._read(row, example, search)).features)
        if is_new:
            search.status = "mined"
            self.store.save(search)
        self._show(search, 1)
        del self.shares[example.id]

    def _begin(self, row: Row, example: Example) -> Generator[None, None, Search]:
        # One token too many shows that a response is too long.
        limit = row.max_length
        row.max_length = min(limit, row.prompt_length + self.longest_response + 1)
        yield
        row.max_length = limit
        status = "too_long" if len(row.response) > self.longest_response else self._status(example, row.response)
        return Search(example.id, example.digest, row.response, status)

    def _status(self, example: Example, response: list[int]) -> Status:
        return "searching"

    def _read(self, row: Row, example: Example, search: Search) -> Reading:
        text = example.prompt + search.response
        self.decoder.rewind(row, text)
        swaps = {len(example.prompt) + label.position: label.draft_token for label in search.labels}
        return read_mismatches(self.decoder.runners, row.slot, text, swaps)

    def _count(self, search: Search, since: int = 0) -> None:
        labels = search.labels[since:]
        found: dict[str, Any] = {"labels": len(labels), "important": sum(bool(each.important) for each in labels)}
        self.counts.update(found | ({} if search.status in ("searching", "mined") else {search.status: 1}))

    def _show(self, search: Search, share: float) -> None:
        self.bar.set_postfix(+self.counts, refresh=False)
        step = share - self.shares.get(search.prompt_id, 0)
        self.shares[search.prompt_id] = share
        self.bar.update(min(step, self.bar.total - self.bar.n))  # rounding must not take it past the end
