"""What a task is."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

Columns = Mapping[str, Any]  # one row of a dataset
Prompt = str | list[dict[str, str]]


@dataclass(frozen=True)
class Task:
    """Gives a row's prompt, the answer in a response, and a response's quality. Subclass it to change any of them.

    `answer` maps a response to its answer, or to None when it has none. Equal answers mean no harm. Where rows have a
    `reference_column`, `answer` is applied to it too, to get the right answer.
    """

    name: str
    answer: Callable[[str], Any] | None = None
    prompt_column: str = "prompt"
    reference_column: str | None = None

    has_right_answers: ClassVar[bool] = True  # False where answers are only more or less alike

    @property
    def prompt_columns(self) -> list[str]:
        """A row needs one of them."""
        return list(dict.fromkeys([self.prompt_column, "prompt", "messages"]))

    def prompt(self, row: Columns) -> Prompt | None:
        """The task's own question where the row has one, else its `prompt` or `messages` as they are."""
        question = row.get(self.prompt_column)
        if isinstance(question, str) and question.strip():
            return self.phrase(question, row)
        prompt = question or row.get("prompt") or as_list(row.get("messages") or [])
        # Chat datasets mostly end with the reply, which is for the target to write.
        while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
        return prompt or None

    def phrase(self, question: str, row: Columns) -> str:
        return question

    def answer_of(self, response: str, row: Columns) -> Any:
        if self.answer is None:
            raise NotImplementedError
        return self.answer(response)

    def same_answer(self, first: Any, second: Any) -> bool:
        """Neither is None."""
        return bool(first == second)

    def reference(self, row: Columns) -> Any:
        """The right answer, or None where the row has none."""
        text = row.get(self.reference_column) if self.reference_column else None
        return None if text in (None, "") else self.answer_of(str(text), row)

    def score(self, response: str, row: Columns) -> float | None:
        """Quality from 0 to 1, or None where the row has no reference."""
        reference = self.reference(row)
        if reference is None:
            return None
        answer = self.answer_of(response, row)
        return float(answer is not None and self.same_answer(reference, answer))

    def depends_on(self, row: Columns) -> Any:
        """What decides answers and scores, besides the prompt. A run resumes only while its `repr` is the same."""
        return row.get(self.reference_column) if self.reference_column else None

    def check(self) -> None:
        """Raises if answers cannot be worked out."""
        if not callable(self.answer) and type(self).answer_of is Task.answer_of:
            raise ValueError(f"The task {self.name!r} needs an `answer` function, or an `answer_of` method.")
        if isinstance(self.answer, FunctionType):
            try:
                inspect.signature(self.answer).bind("response")
            except TypeError as error:
                raise ValueError(
                    f"The task {self.name!r} must take one argument, a response's text ({error}). To read the row too, "
                    "subclass Task."
                ) from error


def as_list(cell: Any) -> list[Any]:
    """A spreadsheet holds a list as JSON."""
    value = json.loads(cell) if isinstance(cell, str) else cell
    if not isinstance(value, list | tuple):
        raise TypeError(f"{cell!r:.60} is not a list")
    return list(value)
