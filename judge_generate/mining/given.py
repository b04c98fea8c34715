"""Labels that a user brings: as they are, or as responses with their wrong spans marked (arXiv 2501.19309)."""

import operator
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..decoding.loop import Decoder
from ..decoding.rows import Row
from ..runtime.forks import disagreements
from ..tasks import NO_TASK, Task
from ..tasks.examples import Example, Examples, Rows, blaming, digest_of, indexable
from ..tasks.task import Columns, as_list
from .miner import ExampleList, Miner
from .mismatches import Reading
from .store import Label, LabelStore, Search

LABEL_COLUMNS = ("prompt_id", "context", "draft_token", "important")
SPAN_COLUMNS = ("response", "wrong_spans")
TRUTH = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
LABELS_TO_TELL = 20  # after this many, it shows whether they were made with this target


@dataclass(frozen=True)
class GivenExample(Example):
    response: list[int]
    labels: list[Label]  # with spans, one for every token that may become a label
    given_id: int

    @property
    def prompt_id(self) -> int:
        return self.given_id

    @property
    def digest(self) -> str:
        return digest_of(self.prompt, self.response, [tuple(label) for label in self.labels])


def given_examples(tasks: Sequence[Task], datasets: Sequence[Rows], tokenizer: Any) -> ExampleList:
    datasets = [indexable(dataset) for dataset in datasets]
    first = next(iter(datasets[0]))
    with blaming("Row 0", first):
        columns = list(first)
    if "wrong_spans" in columns:
        return MarkedResponses(Examples(tasks, datasets, tokenizer))
    if "draft_token" not in columns:
        raise ValueError(
            f"Given labels need the columns {LABEL_COLUMNS}, or a prompt with {SPAN_COLUMNS}. The columns are "
            f"{columns}. To mine labels from prompts, use SelfJudge or AutoJudge."
        )
    return LabelRows(datasets, tokenizer)


class LabelRows:
    """One example for each `prompt_id` of each dataset."""

    def __init__(self, datasets: Sequence[Any], tokenizer: Any) -> None:
        self.datasets = datasets
        self.tokenizer = tokenizer
        numbers: dict[tuple[int, int], list[int]] = defaultdict(list)
        for source, dataset in enumerate(datasets):
            for number, row in enumerate(dataset):
                with blaming(f"Row {number}", row):
                    numbers[source, int(row["prompt_id"])].append(number)
        self.groups = sorted(numbers.items())

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> GivenExample:
        (source, prompt_id), numbers = self.groups[index]
        rows = sorted((self._read(source, number) for number in numbers), key=lambda each: len(each[0]))
        (shortest, first), (longest, last) = rows[0], rows[-1]
        if len({len(context) for context, _ in rows}) < len(rows) or any(c != longest[: len(c)] for c, _ in rows):
            raise ValueError(
                f"The labels with prompt_id {prompt_id} do not lie at different places in one response. Drop repeated "
                "rows, and give each response an id of its own."
            )
        start = len(shortest) - first.position
        labels = [label._replace(position=len(context) - start) for context, label in rows]
        # Ids of different datasets would clash.
        given_id = prompt_id if len(self.datasets) == 1 else index
        prompt, response = longest[:start], [*longest[start:], last.draft_token]
        name = f"The prompt_id {prompt_id}"
        return GivenExample(index, name, prompt, NO_TASK, {}, self.tokenizer, response, labels, given_id)

    def _read(self, source: int, number: int) -> tuple[list[int], Label]:
        row = self.datasets[source][number]
        with blaming(f"Row {number}", row):
            context = [operator.index(token) for token in as_list(row["context"])]
            position, draft_token = int(row.get("position") or 0), int(row["draft_token"])
            if not 0 <= position < len(context):
                raise ValueError("`context` must hold the prompt's tokens, and the response's up to `position`")
            if (important := TRUTH.get(str(row["important"]).lower())) is None:
                raise ValueError(f"`important` must be true or false, not {row['important']!r}")
            target_token = None if row.get("target_token") in (None, "") else int(row["target_token"])
            score = None if row.get("score") in (None, "") else float(row["score"])
            return context, Label(position, target_token, draft_token, important, score)


class MarkedResponses:
    """Tokens before the first wrong span are unimportant, and those in a span important. The rest are left out, as
    they may only follow from a mistake."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> GivenExample:
        example = self.examples[index]
        with blaming(example.name, example.row):
            if not isinstance(text := example.row["response"], str) or not text.strip():
                raise ValueError("`response` must be text")
            spans = list(_spans(example.row))
            encoded = example.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            response, offsets = list(encoded["input_ids"]), encoded["offset_mapping"]
        first_wrong = min((start for start, _ in spans), default=len(text))
        labels = []
        for position, (begin, end) in enumerate(offsets):
            is_wrong = any(begin < stop and start < end for start, stop in spans)
            if is_wrong or end <= first_wrong:
                labels.append(Label(position, None, response[position], is_wrong))
        return GivenExample(**vars(example), response=response, labels=labels, given_id=index)


def _spans(row: Columns) -> Iterator[tuple[int, int]]:
    text, cell = row["response"], row["wrong_spans"] or []
    for span in [cell] if isinstance(cell, str) and not cell.startswith("[") else as_list(cell):
        if isinstance(span, str):
            if text.count(span) != 1:
                raise ValueError(f"{span!r:.60} is in `response` {text.count(span)} times, not once; use [start, end]")
            start, end = text.index(span), text.index(span) + len(span)
        else:
            start, end = map(operator.index, (span["start"], span["end"]) if isinstance(span, dict) else as_list(span))
        if not 0 <= start < end <= len(text):
            raise ValueError(f"the span {span} is not within the {len(text)} characters of `response`")
        yield start, end


class GivenLabelReader(Miner):
    """Nothing is decoded. With `only_mismatches`, a token that the target would have chosen itself gets no label,
    since no judge is ever asked about one."""

    activity = "Reading"

    def __init__(self, decoder: Decoder, store: LabelStore, only_mismatches: bool) -> None:
        super().__init__(decoder, store, max_new_tokens=1)
        self.only_mismatches = only_mismatches
        self.agreed = self.compared = 0

    def _begin(self, row: Row, example: Any) -> Generator[None, None, Search]:
        yield from ()
        return Search(example.id, example.digest, example.response)

    def _label(self, row: Row, example: Any, search: Search) -> Generator[None, None, Reading | None]:
        yield from ()
        labels, text, start = example.labels, example.prompt + search.response, len(example.prompt)
        if self.only_mismatches:
            self.decoder.rewind(row, text)
            differing = dict(disagreements(self.decoder.target, row.slot, text, start))
            labels = [label for label in labels if start + label.position in differing]
        if not labels:
            return None
        search.labels = labels
        reading = self._read(row, example, search)
        pairs = list(zip(labels, reading.choices, strict=True))
        self._check_target([label.target_token == own for label, own in pairs if label.target_token is not None])
        search.labels = [
            label._replace(target_token=own) if label.target_token is None else label for label, own in pairs
        ]
        self._count(search)
        return reading

    def _check_target(self, agreements: list[bool]) -> None:
        self.agreed += sum(agreements)
        self.compared += len(agreements)
        if self.compared >= LABELS_TO_TELL and self.agreed < self.compared / 2:
            raise ValueError(
                f"The target chooses `target_token` at only {self.agreed} of {self.compared} labels, so they were made "
                "with another model or tokenizer. Use that model, or mine labels for this one."
            )
