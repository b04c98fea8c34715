"""A row's tree while it is drafted. Each node has a chance of being accepted, and the likeliest ones are verified.

This is EAGLE-2's dynamic tree (arXiv 2406.16858), for any drafter that gives probabilities.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

LEAST_DOUBT = 0.005  # a drafter that is sure is still wrong now and then
LEAST_CHANCE = 0.05


@dataclass(eq=False)
class Node:
    token: int
    parent: "Node | None"
    chance: float  # that it is accepted, with all before it
    is_first: bool = False  # of its parent's children
    place: int = 0  # among the nodes that the drafter has read, once it has
    doubt: float = 0.0  # the drafter's own odds that this node's first child is wrong


@dataclass
class Sapling:
    """`caution` is how often the drafter has been wrong in this row, for each time that it expected to be."""

    levels_left: int
    caution: float = 1.0
    nodes: list[Node] = field(default_factory=list)  # the likeliest first, and so every parent before its children
    tips: list[Node] = field(default_factory=list)  # those that may be read next
    size: int = 0  # how many to verify

    def __post_init__(self) -> None:
        self.root = Node(0, None, 1.0)
        self.tips = [self.root] if self.levels_left else []

    def sprout(self, tokens: Sequence[list[int]], probs: Sequence[list[float]], max_tips: int) -> None:
        """Give each tip its likeliest children."""
        children = []
        for tip, guesses, (top, *others) in zip(self.tips, tokens, probs, strict=False):
            tip.doubt = 1 - top + LEAST_DOUBT
            first = max(LEAST_CHANCE, 1 - self.caution * tip.doubt)
            chances = [first, *(min(first, (1 - first) * each / tip.doubt) for each in others)]
            children += [Node(guesses[i], tip, tip.chance * each, not i) for i, each in enumerate(chances)]
        self.nodes = _likeliest_first(self.nodes + children)
        self.levels_left -= 1
        self.tips = _likeliest_first(children)[:max_tips] if self.levels_left > 0 else []

    @property
    def chosen(self) -> list[Node]:
        return self.nodes[: self.size]

    def parents(self, width: int) -> list[int]:
        """Of the root, the chosen nodes, and padding up to `width`, which continues a chain."""
        index = {node: number for number, node in enumerate([self.root, *self.chosen])}
        return [-1, *(index[node.parent or self.root] for node in self.chosen), *range(len(self.chosen), width)]


def _likeliest_first(nodes: list[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("chance"), reverse=True)  # ties keep their order
