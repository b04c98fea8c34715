"""A store's labels as arrays to fit on. Features stay on disk until a set of them is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..mining.miner import ExampleList
from ..mining.store import Label, LabelStore


@dataclass
class Labels:
    important: np.ndarray
    prompt_ids: np.ndarray
    widths: dict[str, int]
    read: Callable[[Sequence[str]], np.ndarray]  # the named features, as a new float32 `[labels, width]`


def gather_labels(
    store: LabelStore, examples: ExampleList, decided: Callable[[list[Label]], list[Label]] = list
) -> Labels:
    """`decided` sets `important` where the store has only a score."""
    counts, important, groups = {}, [], []
    first_with_prompt: dict[int, int] = {}  # a repeated prompt must not get to both sides of a split
    for search in store.searches(len(examples)):
        if search and search.labels:
            index = search.prompt_id
            counts[index] = len(search.labels)
            important += [label.important for label in decided(search.labels)]
            groups += [first_with_prompt.setdefault(hash(tuple(examples[index].prompt)), index)] * counts[index]
    widths = {name: each.shape[1] for name, each in store.load_features(min(counts)).items()} if counts else {}

    def read(names: Sequence[str]) -> np.ndarray:
        matrix = torch.empty(len(important), sum(widths[name] for name in names), dtype=torch.float32)
        for index, rows in zip(counts, matrix.split(list(counts.values())), strict=True):
            stored = store.load_features(index)
            rows.copy_(torch.cat([stored[name] for name in names], dim=1))
        return matrix.numpy()

    return Labels(np.array(important, dtype=bool), np.array(groups), widths, read)
