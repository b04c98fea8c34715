"""Positions and attention masks for rows of different lengths and for token trees."""

from collections.abc import Sequence

import numpy as np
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
    sees = np.tile(np.eye(len(parents[0]), dtype=bool), (len(parents), 1, 1))
    for row, tree in zip(sees, parents, strict=True):
        for node, parent in enumerate(tree[1:], 1):
            row[node] |= row[parent]
    return torch.from_numpy(sees)


def layout(cached: Tensor, sees: Tensor, width: int, columns: int) -> tuple[Tensor, Tensor]:
    """Place the last `width` nodes of each row's tree, given as its `ancestry`, after its `cached[row]` tokens.

    Its other nodes are the last of those. Returns the new nodes' positions, `[rows, width]`, and how far back from each
    every cache column lies, `[rows, width, columns]`, which is -1 where the node must not see the column.
    """
    nodes = sees.shape[1]
    before_tree = cached[:, None] - (nodes - width)
    positions = before_tree + sees.sum(-1) - 1
    new = positions[:, -width:, None]
    column = torch.arange(columns, device=cached.device)
    distance = (new - column).masked_fill(column >= before_tree[:, None], -1)
    among_nodes = (new - positions[:, None]).masked_fill(~sees[:, -width:], -1)
    node_columns = (before_tree + column[:nodes])[:, None].expand_as(among_nodes)
    return new[..., 0], distance.scatter(2, node_columns, among_nodes)


def additive_mask(distance: Tensor, sliding_window: int | None, dtype: torch.dtype) -> Tensor:
    hidden = distance < 0
    if sliding_window is not None:
        hidden |= distance >= sliding_window
    return torch.zeros_like(distance, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)[:, None]
