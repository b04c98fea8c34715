"""Models that share another's weights."""

import copy
from typing import Any

from torch import nn

from .. import compat
from ..compat import CausalLM


def shallow_copy(module: Any) -> Any:
    """With the same weights and children, though its children may be replaced."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    # accelerate wraps `forward` on the instance, still bound to the original.
    if not any(True for _ in module.parameters(recurse=False)):
        vars(twin).pop("forward", None)
    return twin


def structural_copy(module: Any) -> Any:
    """With the same weights, though any of its modules and forward hooks may be changed."""
    twin = shallow_copy(module)
    twin._forward_hooks = copy.copy(module._forward_hooks)
    twin._modules = {name: None if child is None else structural_copy(child) for name, child in module._modules.items()}
    return twin


def layer_stack(model: CausalLM) -> nn.ModuleList | None:
    stacks = (each for each in model.get_decoder().children() if isinstance(each, nn.ModuleList))
    return next((each for each in stacks if len(each) == compat.text_config(model).num_hidden_layers), None)
