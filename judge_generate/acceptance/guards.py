"""Limits that hold whatever a judge says, since lossy decoding is known to loop and ramble."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

LOOP_OCCURRENCES = 3  # sound text often restates a phrase once


@dataclass(frozen=True)
class Guards:
    """
    Args:
        min_probability: A token is kept only if the target gives it more than this.
        repeat_length: A response is lossless from the round after it has written one run of this many tokens for the
            third time. None turns that off.
        max_judged_tokens: The most tokens that the judge may keep in one response.
        strict_tokens: Ids that are never judged, besides the end-of-sequence and control tokens.
    """

    min_probability: float = 1e-4
    repeat_length: int | None = 12
    max_judged_tokens: int | None = None
    strict_tokens: Collection[int] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.min_probability, Real) or not 0 <= self.min_probability < 1:
            raise ValueError(f"`min_probability` must be at least 0 and under 1, got {self.min_probability!r}.")
        for name, least in (("repeat_length", 1), ("max_judged_tokens", 0)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                raise ValueError(f"`{name}` must be None or an integer of at least {least}, got {value!r}.")
        if not isinstance(self.strict_tokens, Collection) or any(type(each) is not int for each in self.strict_tokens):
            raise ValueError(f"`strict_tokens` must be a list of token ids, got {self.strict_tokens!r:.80}.")


class RepeatWatch:
    """Follows one growing response, at a constant cost a token."""

    def __init__(self) -> None:
        self.runs: Counter[tuple[int, ...]] = Counter()
        self.next_start = 0
        self.has_looped = False

    def sees_loop(self, tokens: list[int], prompt_length: int, run_length: int) -> bool:
        for start in range(max(self.next_start, prompt_length), len(tokens) - run_length + 1):
            run = tuple(tokens[start : start + run_length])
            self.runs[run] += 1
            self.has_looped |= self.runs[run] >= LOOP_OCCURRENCES
            self.next_start = start + 1
        return self.has_looped


def control_tokens(tokenizer: Any) -> set[int]:
    """Chat and tool-call markers. Tokenizers add both, but often flag only the first kind as special."""
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip(" \t\r\n▁")}
    return added | set(tokenizer.all_special_ids)
