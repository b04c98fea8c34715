"""Reads a text once, together with alternatives that branch off it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .masks import chain
from .runner import Pass, Runner


class Step(NamedTuple):
    position: int
    logits: Tensor  # [vocabulary]: they predict the text's token at `position`
    fork: Pass | None  # [fork's tokens, ...]: the outputs at the tokens that stand in for the text from there


def walk(runner: Runner, slot: int, text: list[int], start: int, forks: Mapping[int, list[int]]) -> Iterator[Step]:
    """A step for each position from `start`. `forks[i]` is read after `text[:i]`.

    Whatever `slot` holds must agree with `text`. Where the model reads trees, many forks share one pass.
    """
    # Wider passes gain a CPU nothing, and every token's logits are held at once.
    width = 192 if runner.is_compute_bound else 512
    runner.hold(slot, text, start - 1)
    while start < len(text):
        end, size = start, 0
        while end < len(text) and size < width:
            size += 1 + len(forks.get(end, ()))
            end += 1
            if end - 1 in forks and not runner.takes_trees:
                break
        tokens, parents, spans = text[start - 1 : end - 1], chain(end - start), {}
        for position in filter(forks.__contains__, range(start, end)):
            spans[position] = span = slice(len(tokens), len(tokens) + len(forks[position]))
            tokens += forks[position]
            parents += [position - start, *range(span.start, span.stop - 1)]

        is_chain = parents == chain(len(tokens))
        logits, states = runner.feed(torch.tensor([tokens]), slot, parents=None if is_chain else [parents], states=True)
        runner.truncate(slot, end - 1)
        for position in range(start, end):
            nodes = spans.get(position)
            fork = None if nodes is None or states is None else Pass(logits[0, nodes], states[0, nodes])
            yield Step(position, logits[0, position - start], fork)
        start = end


def disagreements(runner: Runner, slot: int, text: list[int], start: int) -> Iterator[tuple[int, int]]:
    """Each position from `start` at which the model would write something else, with what it would write."""
    steps = [step.logits.argmax() for step in walk(runner, slot, text, start, {})]
    for position, choice in enumerate(torch.stack(steps).tolist() if steps else [], start):
        if choice != text[position]:
            yield position, choice
