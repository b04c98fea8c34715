"""Chains and trees, for any drafter that reads some tokens and then scores the ones that may follow."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..acceptance.draft import Draft
from ..runtime.masks import Parents, chain
from ..runtime.runner import Pass, send, shared_length
from .base import Drafter, Order
from .budget import Budget
from .saplings import Node, Sapling


class SteppingDrafter(Drafter):
    reads_trees = True  # if not, a tree is a chain with leaves beside it

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self.trunks: dict[int, list[int]] = {}  # by slot, the chain that was read for its last tree

    @abstractmethod
    def _reach(self, order: Order) -> Sequence[int]:
        """How deep each row can be drafted."""

    @abstractmethod
    def _read_roots(self, order: Order) -> Tensor:
        """The logits after each sequence, `[rows, 1, vocabulary]`."""

    @abstractmethod
    def _read(self, order: Order, tokens: Tensor, parents: Parents | None) -> Pass:
        """Read the next depth. `parents` covers every node that has been read, from the root."""

    def prefers_trees(self, samples: bool) -> bool:
        return True

    @torch.no_grad()
    def propose(self, order: Order) -> Draft:
        self.trunks = {slot: [] for slot in order.slots}
        order = replace(order, depths=[*map(min, order.depths, self._reach(order))])
        if not any(order.depths):
            return Draft.of([[] for _ in order.slots])
        return self._tree(order) if order.budgets else self._chain(order)

    def settle(self, slot: int, tokens: list[int], start: int) -> None:
        trunk = self.trunks.get(slot)
        self.truncate(slot, len(tokens) - 1 if trunk is None else start + shared_length(trunk, tokens[start:-1]))

    def _chain(self, order: Order) -> Draft:
        """The host never waits for the device here."""
        self.trunks = {slot: [] for slot, depth in zip(order.slots, order.depths, strict=True) if not depth}
        step = Pass(self._read_roots(order), None)
        logits, probs, tokens, states = [], [], [], []
        for remaining in reversed(range(max(order.depths))):
            logits.append(step.logits[:, 0])
            if order.sampler is not None:
                probs.append(order.sampler(logits[-1]))
            tokens.append(probs[-1].multinomial(1)[:, 0] if probs else logits[-1].argmax(-1))
            # The last token is read only for its state.
            if remaining or order.states:
                step = self._read(order, tokens[-1][:, None], None)
                if order.states:
                    states.append(cast(Tensor, step.states)[:, 0])
        kept_logits = _joined(logits) if order.logits else None
        return Draft(torch.stack(tokens, dim=1), list(order.depths), kept_logits, _joined(states), _joined(probs))

    def _tree(self, order: Order) -> Draft:
        saplings: list[Sapling] = []
        plots: list[tuple[Budget, list[Sapling]]] = []
        for budget in order.budgets:
            plots.append((budget, budget.plant(order.depths[len(saplings) :])))
            saplings += plots[-1][1]
        logits, parents = [self._read_roots(order)], [[-1] for _ in saplings]
        states: list[Tensor] = []
        branches = min(order.budgets[0].branches, logits[0].shape[-1])
        while True:
            # An overflow in the drafter must cost only speed.
            top = logits[-1].float().softmax(-1).nan_to_num().topk(branches)
            for sapling, tokens, probs in zip(saplings, top.indices.tolist(), top.values.tolist(), strict=True):
                sapling.sprout(tokens, probs, branches if self.reads_trees else 1)
            for budget, its_saplings in plots:
                budget.prune(its_saplings)
            unread = [each.tips or (self._lacking_states(each) if order.states else []) for each in saplings]
            if not any(unread):
                return _harvest(saplings, logits if order.logits else [], states)
            step = self._read_nodes(order, unread, parents)
            logits.append(step.logits)
            states += [] if step.states is None or not order.states else [step.states]

    def _lacking_states(self, sapling: Sapling) -> list[Node]:
        # A chain cannot be gone back to, so its end is read whether or not it has been chosen so far.
        return [
            node for node in (sapling.chosen if self.reads_trees else sapling.nodes) if node.is_first and not node.place
        ]

    def _read_nodes(self, order: Order, unread: list[list[Node]], parents: list[list[int]]) -> Pass:
        width, tokens = max(map(len, unread)), []
        for slot, nodes, tree in zip(order.slots, unread, parents, strict=True):
            for node in nodes:
                node.place = len(tree)
                tree.append(cast(Node, node.parent).place)
                if node.place == len(self.trunks[slot]) + 1 and tree[-1] == node.place - 1:
                    self.trunks[slot].append(node.token)
            padding = width - len(nodes)
            tree += [0 if self.reads_trees else len(tree) - 1] * padding
            tokens.append([node.token for node in nodes] + [0] * padding)
        return self._read(order, torch.tensor(tokens), _unless_chains(parents))


def _joined(steps: list[Tensor]) -> Tensor | None:
    return torch.stack(steps, dim=1) if steps else None


def _harvest(saplings: list[Sapling], logits: list[Tensor], states: list[Tensor]) -> Draft:
    """`logits` are by place, and `states` too but for the root's."""

    def gathered(steps: list[Tensor], place_of: Callable[[Node], int]) -> Tensor | None:
        if not (steps and width):
            return None
        places = send(Draft.of([[*map(place_of, each.chosen)] for each in saplings]).tokens, steps[0].device)
        return torch.cat(steps, dim=1)[torch.arange(len(places), device=places.device)[:, None], places]

    draft = Draft.of([[node.token for node in each.chosen] for each in saplings])
    width = max(draft.counts)
    draft.parents = _unless_chains([each.parents(width) for each in saplings])
    draft.doubts = [[node.doubt for node in (each.root, *each.chosen)] for each in saplings]
    draft.logits = gathered(logits, lambda node: cast(Node, node.parent).place)
    draft.states = gathered(states, lambda node: node.place - 1)
    draft.tokens = send(draft.tokens, logits[0].device) if logits else draft.tokens
    return draft


def _unless_chains(parents: list[list[int]]) -> Parents | None:
    return None if all(tree == chain(len(tree)) for tree in parents) else parents
