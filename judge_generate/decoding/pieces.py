"""Verifies a round over several passes.

A large batch pays for every token in a pass, and most of a long window is thrown away. In pieces, drafting stops at the
first rejection, while the text and the rounds stay those of whole windows.
"""

from collections.abc import Sequence

from ..acceptance.draft import Draft
from ..acceptance.verdicts import Verdict
from .rows import Round, Row


def begin_rounds(rows: Sequence[Row], window: int) -> list[int]:
    """Start a round in each row whose last one has ended. Returns how many tokens each has left to draft."""
    for row in rows:
        if not row.rounds or row.rounds[-1].start + row.rounds[-1].accepted < len(row.tokens):
            row.rounds.append(Round(len(row.tokens), min(window, row.room), 0))
    return [row.rounds[-1].drafted - row.rounds[-1].accepted for row in rows]


class Piece:
    """The target reads `width` tokens of each chain. Where the round goes on after them, `chains` has one more."""

    def __init__(self, chains: Draft, width: int) -> None:
        self.chains = chains
        self.width = width
        self.draft = chains.first(width)

    def close(self, verdicts: list[Verdict]) -> list[Verdict]:
        """The target's own token after a piece stands only if it is the draft's too. Else the judge has to see both."""
        for verdict, tokens, count in zip(verdicts, self.chains.tokens.tolist(), self.chains.counts, strict=True):
            if verdict.path[-1] == self.width < count:
                if verdict.tokens[-1] == tokens[self.width]:
                    verdict.path.append(self.width + 1)
                else:
                    del verdict.tokens[-1], verdict.judged[-1]
        return verdicts
