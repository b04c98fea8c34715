"""Turns datasets' rows into prompts, one at a time, so that memory does not grow with their number."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from .task import Columns, Prompt, Task

Rows = Iterable[Columns]

MAX_CHARACTERS = 10_000_000


def encode_prompt(tokenizer: Any, prompt: Prompt) -> list[int]:
    """A string is the user's turn where the tokenizer has a chat template, and plain text otherwise."""
    if isinstance(prompt, str):
        if not tokenizer.chat_template:
            return list(tokenizer(prompt, verbose=False)["input_ids"])
        prompt = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"])


def digest_of(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Example:
    id: int  # the row number, counted through a mix
    name: str  # for messages
    prompt: list[int]
    task: Task
    row: Columns
    tokenizer: Any

    @property
    def prompt_id(self) -> int:
        return self.id

    @property
    def digest(self) -> str:
        return digest_of(self.prompt, self.task.depends_on(self.row))

    def answer(self, response: list[int]) -> Any:
        return self._ask(self.task.answer_of, response)

    def score(self, response: list[int]) -> float | None:
        return self._ask(self.task.score, response)

    def keeps_answer(self, answer: Any, response: list[int]) -> bool:
        def same(text: str, row: Columns) -> bool:
            found = self.task.answer_of(text, row)
            return found is answer if found is None or answer is None else self.task.same_answer(answer, found)

        return self._ask(same, response)

    def _ask(self, method: Callable[[str, Columns], Any], response: list[int]) -> Any:
        text = self.tokenizer.decode(response, skip_special_tokens=True)
        try:
            return method(text, self.row)
        except Exception as error:
            raise ValueError(
                f"{self.name}: the task {self.task.name!r} raised {error!r} on the response {text!r:.300}. Make it "
                "return None where it finds no answer."
            ) from error


class Examples:
    """The rows of one dataset for each task. A mix takes a row from each in turn, so that any part of it is mixed."""

    def __init__(self, tasks: Sequence[Task], datasets: Sequence[Rows], tokenizer: Any) -> None:
        self.tasks = tasks
        self.datasets = [indexable(dataset) for dataset in datasets]
        self.tokenizer = tokenizer
        sizes = np.array([len(dataset) for dataset in self.datasets])
        self.places = np.argwhere(np.arange(sizes.max())[:, None] < sizes)

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:
        number, source = self.places[index].tolist()
        task, row = self.tasks[source], self.datasets[source][number]
        name = f"Row {number}" + (f" of dataset {source} ({task.name})" if len(self.tasks) > 1 else "")
        with blaming(name, row):
            prompt = task.prompt(row)
            if len(str(prompt)) > MAX_CHARACTERS:
                raise ValueError(f"its prompt has over {MAX_CHARACTERS:,} characters, too long for any model")
            tokens = encode_prompt(self.tokenizer, prompt) if _has_text(prompt) else []
        if not tokens:
            columns = task.prompt_columns
            raise ValueError(f"{name} needs text in one of the columns {columns}. Its columns are {list(row)}.")
        return Example(index, name, tokens, task, row, self.tokenizer)


def _has_text(prompt: Any) -> TypeGuard[Prompt]:
    return bool(prompt.strip()) if isinstance(prompt, str) else isinstance(prompt, list)


def indexable(dataset: Any) -> Any:
    if dataset is None or isinstance(dataset, str | Mapping) or not isinstance(dataset, Iterable):
        raise ValueError(
            f"A dataset must be a `datasets.Dataset` or a list of dicts, got {dataset!r:.80}. Of a DatasetDict, give "
            "one split."
        )
    rows = dataset if isinstance(dataset, Sequence) or hasattr(dataset, "column_names") else list(dataset)
    if not isinstance(rows, Sized):
        raise ValueError("A streamed dataset has no length. Give some of its rows, as in `list(dataset.take(1000))`.")
    if not len(rows):
        raise ValueError("The dataset has no rows.")
    return rows


@contextmanager
def blaming(name: str, row: Any) -> Iterator[None]:
    """Says which row could not be read."""
    if not isinstance(row, Mapping):
        raise ValueError(f"A dataset's rows must be dicts, such as {{'prompt': ...}}. {name} is {row!r:.60}.")
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{name} needs the column or field {error}. Its columns are {list(row)}.") from error
    except Exception as error:
        raise ValueError(f"{name} cannot be used: {error!s:.300} ({type(error).__name__}).") from error
