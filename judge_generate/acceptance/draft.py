"""What a drafter proposes for one round."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..runtime.masks import Parents, chain


@dataclass
class Draft:
    """A tree of tokens for each row. Node 0 is the row's last token, so drafted token `i` is node `i + 1`.

    Of a node's children, the first is the drafter's first choice.
    """

    tokens: Tensor  # [rows, drafted]
    counts: list[int]  # real tokens in each row; padding follows them
    logits: Tensor | None = None  # [rows, drafted, vocabulary]: the draft's own, before each token
    states: Tensor | None = None  # [rows, drafted, hidden]: the draft's state after reading each token
    probs: Tensor | None = None  # like `logits`: what each token was sampled from, if it was
    parents: Parents | None = None  # None for chains
    doubts: Sequence[Sequence[float]] | None = None  # by node: the drafter's own odds that its first child is wrong
    copied: Collection[int] = ()  # rows for which those four tensors and lists mean nothing

    @classmethod
    def of(cls, chains: Sequence[list[int]]) -> "Draft":
        counts = [len(tokens) for tokens in chains]
        padded = [tokens + [0] * (max(counts) - len(tokens)) for tokens in chains]
        return cls(torch.tensor(padded, dtype=torch.long), counts)

    def first(self, width: int) -> "Draft":
        """The start of each chain."""
        return replace(self, tokens=self.tokens[:, :width], counts=[min(count, width) for count in self.counts])

    def tree(self, row: int) -> Sequence[int]:
        """Each real node's parent."""
        nodes = 1 + self.counts[row]
        return chain(nodes) if self.parents is None else self.parents[row][:nodes]

    def first_choices(self, row: int) -> dict[int, int]:
        """The first child of each node that has any."""
        found: dict[int, int] = {}
        for node, parent in enumerate(self.tree(row)[1:], 1):
            found.setdefault(parent, node)
        return found
