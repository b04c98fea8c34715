"""MMLU (Hendrycks et al. 2021), asked so that the model reasons first: a lone letter leaves nothing to draft."""

import re
from string import ascii_uppercase
from typing import Any

from .task import Columns, Task, as_list

# A capital before a lower-case word is the article, unless that word goes on about a letter.
LETTER = r"([A-Z])(?![\w'])(?! (?!is\b|because\b|since\b|as\b)[a-z])"
STATED = re.compile(rf"(?i:answer|option|choice)(?i: is| would be)?[\s:*(\[$]*(?:\\boxed\{{)?{LETTER}")
CONCLUDED = re.compile(rf"(?i:answer)(?i: is| would be)?[\s:*(\[$]*(?i:option |choice )?\(?(?:\\boxed\{{)?{LETTER}")
LEADING = re.compile(r"\A[\s*(]*([A-Z])(?:[.):*]|\s*\Z)")


class MultipleChoice(Task):
    def phrase(self, question: str, row: Columns) -> str:
        options = "\n".join(f"{letter}. {choice}" for letter, choice in _options(row).items())
        return f'{question}\n\n{options}\n\nReason briefly, then end with "The answer is X", where X is a letter.'

    def answer_of(self, response: str, row: Columns) -> str | None:
        options = _options(row)
        for pattern in (CONCLUDED, LEADING, STATED):
            if letters := [letter for letter in pattern.findall(response) if letter in options]:
                return letters[-1]
        return None

    def reference(self, row: Columns) -> Any:
        given, letters = self.depends_on(row), list(_options(row))
        if given in (None, ""):
            return None
        by_name = dict(zip(letters, letters, strict=True)) | {str(index): each for index, each in enumerate(letters)}
        if (name := str(given).strip().upper()) not in by_name:
            raise ValueError(f"the answer {given!r} is neither a choice's letter nor its index from 0")
        return by_name[name]


def _options(row: Columns) -> dict[str, Any]:
    return dict(zip(ascii_uppercase, as_list(row["choices"]), strict=False))


MMLU = MultipleChoice("mmlu", prompt_column="question", reference_column="answer")
