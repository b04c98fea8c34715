"""Positions and attention masks for rows of different lengths and for token trees."""

from collections.abc import Sequence

import torch
from torch import Tensor

# For each row, each node's parent. Node 0 is the root, with parent -1, and parents come before their children.
Parents = Sequence[Sequence[int]]


def chain(width: int) -> list[int]:
    return list(range(-1, width - 1))


def chain_ancestry(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device=device).tril().expand(rows, -1, -1)


def ancestry(parents: Parents) -> Tensor:
    """`[rows, nodes, nodes]`: true where the second node is the first, or one of its ancestors."""
    parent = torch.tensor(parents).clamp(min=0)
    rows, nodes = parent.shape
    sees = torch.eye(nodes, dtype=torch.bool).repeat(rows, 1, 1)
    for node in range(1, nodes):
        sees[:, node] |= sees[torch.arange(rows), parent[:, node]]
    return sees


def layout(cached: Tensor, sees: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Place each row's tree, given as its `ancestry`, after its `cached[row]` tokens.

    Returns the nodes' positions, `[rows, nodes]`, and how far back from each node each cache column lies,
    `[rows, nodes, columns]`, which is -1 where the node must not see the column.
    """
    positions = cached[:, None] + sees.sum(-1) - 1
    column = torch.arange(columns, device=cached.device)
    distance = (positions[:, :, None] - column).masked_fill(column >= cached[:, None, None], -1)
    among_nodes = (positions[:, :, None] - positions[:, None]).masked_fill(~sees, -1)
    node_columns = cached[:, None, None] + column[: sees.shape[1]]
    return positions, distance.scatter(2, node_columns.expand_as(sees), among_nodes)


def additive_mask(distance: Tensor, sliding_window: int | None, dtype: torch.dtype) -> Tensor:
    hidden = distance < 0
    if sliding_window is not None:
        hidden |= distance >= sliding_window
    return torch.zeros_like(distance, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)[:, None]
