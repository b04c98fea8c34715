"""Tasks whose answer is the text itself: CNN/DailyMail summaries (See et al. 2017) and open-ended prompts."""

from typing import Any

from .task import Columns, Prompt, Task

SAME_TEXT = 0.7  # the ROUGE-L from which two responses count as one answer


class Words:
    """rouge-score's own tokenizer drops every letter outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        return "".join(letter if letter.isalnum() else " " for letter in text.casefold()).split()


def rouge_l(first: str, second: str) -> float:
    """F1, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    return RougeScorer(["rougeL"], tokenizer=Words()).score(first, second)["rougeL"].fmeasure


class FreeText(Task):
    has_right_answers = False

    def answer_of(self, response: str, row: Columns) -> str | None:
        return response.strip() or None

    def same_answer(self, first: Any, second: Any) -> bool:
        return first == second or rouge_l(first, second) >= SAME_TEXT

    def score(self, response: str, row: Columns) -> float | None:
        reference = self.reference(row)
        return None if reference is None else rouge_l(reference, response)


class Summary(FreeText):
    def phrase(self, question: str, row: Columns) -> str:
        return f"Summarise this article in three sentences.\n\n{question}"


class OpenEnded(FreeText):
    """Reads Dolly's and Alpaca's columns too. It has no score: a good response may be unlike the reference."""

    @property
    def prompt_columns(self) -> list[str]:
        return [*super().prompt_columns, "instruction"]

    def prompt(self, row: Columns) -> Prompt | None:
        parts = [row.get(name) for name in ("instruction", "context", "input")]
        return super().prompt(row) or ("\n\n".join(filter(None, parts)) if parts[0] else None)


CNN_DAILYMAIL = Summary("cnn_dailymail", prompt_column="article", reference_column="highlights")
OPEN_ENDED = OpenEnded("open_ended")
NO_TASK = OpenEnded("none")
