"""What a task is, and how a dataset's rows become prompts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Task:
    """`answer` maps a response to its answer, or to None when it has none. Equal answers mean no harm.

    Where rows have a `reference_column`, `answer` is applied to it too, to get the right answer.
    """

    name: str
    answer: Callable[[str], Any]
    prompt_column: str = "prompt"
    reference_column: str | None = None


class Example(NamedTuple):
    id: int  # the row number
    prompt: list[int]
    reference: Any  # None where the row has no reference answer


def encode_prompt(tokenizer: Any, prompt: str | list[dict[str, str]]) -> list[int]:
    """A string is the user's turn where the tokenizer has a chat template, and plain text otherwise."""
    if isinstance(prompt, str):
        if not tokenizer.chat_template:
            return list(tokenizer(prompt)["input_ids"])
        prompt = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"])


def read_examples(dataset: Iterable[Mapping[str, Any]], task: Task, tokenizer: Any) -> list[Example]:
    columns = list(dict.fromkeys([task.prompt_column, "prompt", "messages"]))
    examples = []
    for number, row in enumerate(dataset):
        if not isinstance(row, Mapping):
            raise ValueError(f"A dataset's rows must be dicts, such as {{'prompt': ...}}. Row {number} is {row!r:.60}.")
        prompt = next((row[column] for column in columns if row.get(column)), None)
        tokens = encode_prompt(tokenizer, prompt) if isinstance(prompt, str | list) else []
        if not tokens:
            raise ValueError(f"Row {number} needs text in one of the columns {columns}. Its columns are {list(row)}.")
        reference = row.get(task.reference_column) if task.reference_column else None
        answer = None if reference is None else task.answer(str(reference))
        examples.append(Example(number, tokens, answer))
    if not examples:
        raise ValueError("The dataset has no rows.")
    return examples
