"""Linear layers that read one input, such as query, key and value, computed as one product."""

from itertools import accumulate, filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def lay_siblings_together(model: nn.Module) -> None:
    """Move their weights into one block of memory. Each layer keeps its own as a view."""
    for module in model.modules():
        for layers in filterfalse(_lie_together, _siblings(module).values()):
            parts = torch.cat([each.weight.data for each in layers]).split([each.out_features for each in layers])
            for layer, part in zip(layers, parts, strict=True):
                layer.weight.data = part


def join_siblings(module: nn.Module) -> None:
    """Replace those of its children whose weights still lie together."""
    for names, layers in _siblings(module).items():
        if _lie_together(layers):
            first, (*starts, height) = layers[0].weight.data, _bounds(layers)
            joint = Joint(first.as_strided((height, first.shape[1]), first.stride()))
            for name, start, layer in zip(names, starts, layers, strict=True):
                setattr(module, name, Part(joint, start, layer))


def _bounds(layers: list[Any]) -> list[int]:
    return list(accumulate((each.out_features for each in layers), initial=0))


def _lie_together(layers: list[Any]) -> bool:
    first = layers[0].weight.data
    places = [(each.weight.untyped_storage().data_ptr(), each.weight.storage_offset()) for each in layers]
    expected = [(first.data_ptr(), start * first.shape[1]) for start in _bounds(layers)[:-1]]
    return places == expected and first.is_contiguous()


def _siblings(module: nn.Module) -> dict[tuple[str, ...], list[Any]]:
    found: dict[tuple[str, ...], list[Any]] = {
        names: [getattr(module, name, None) for name in names] for names in SIBLINGS
    }
    return {
        names: layers
        for names, layers in found.items()
        if all(type(each) is nn.Linear and type(each.weight) is nn.Parameter for each in layers)
        and len({(each.in_features, each.weight.dtype) for each in layers}) == 1
    }


class Joint(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.last: tuple[Tensor, Tensor] | None = None  # an input and its product


class Part(nn.Module):
    """The first sibling to get an input computes the product for all."""

    def __init__(self, joint: Joint, start: int, layer: nn.Linear) -> None:
        super().__init__()
        self.joint, self.start, self.end, self.bias = joint, start, start + layer.out_features, layer.bias

    def forward(self, hidden: Tensor) -> Tensor:
        joint = self.joint
        if joint.last is None or joint.last[0] is not hidden:
            joint.last = hidden, linear(hidden, joint.weight)
        part = joint.last[1][..., self.start : self.end]
        if self.end == len(joint.weight):
            joint.last = None
        return part if self.bias is None else part + self.bias
