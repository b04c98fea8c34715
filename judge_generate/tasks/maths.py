"""GSM8K (Cobbe et al. 2021) and MATH-500 (Hendrycks et al. 2021; Lightman et al. 2023)."""

import re
from decimal import Decimal
from typing import Any

from .task import Columns, Task

# A hyphen straight after a word, a number or a bracket subtracts. It is not a sign.
NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "").replace("$", "")) if numbers else None


class SymbolicMaths(Task):
    """math-verify finds the answers and compares them. It is imported late, since sympy is slow to load."""

    def phrase(self, question: str, row: Columns) -> str:
        return f"{question}\n\nWork it out step by step, and put the final answer in \\boxed{{}}."

    def answer_of(self, response: str, row: Columns) -> Any:
        from math_verify import parse

        return parse(response) or None

    def same_answer(self, first: Any, second: Any) -> bool:
        from math_verify import verify

        return verify(first, second)

    def reference(self, row: Columns) -> Any:
        latex = self.depends_on(row)
        return None if latex in (None, "") else self.answer_of(f"$\\boxed{{{latex}}}$", row)


GSM8K = Task("gsm8k", last_number, prompt_column="question", reference_column="answer")
MATH_500 = SymbolicMaths("math500", prompt_column="problem", reference_column="answer")
