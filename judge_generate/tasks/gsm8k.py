"""GSM8K (Cobbe et al. 2021): the bare question is the prompt, and the last number is the answer."""

import re
from decimal import Decimal

from .task import Task

# A hyphen straight after a word, a number or a bracket subtracts. It is not a sign.
NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "").replace("$", "")) if numbers else None


GSM8K = Task(name="gsm8k", answer=last_number, prompt_column="question", reference_column="answer")
