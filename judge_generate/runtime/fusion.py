"""A twin of a model whose layers are compiled. In a CUDA graph, small kernels take a third of a stock pass.

It shares the model's weights and runs the model's own code, so the model itself stays as it is. One layer is compiled
and all use it, which takes seconds where a whole model would take minutes.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..compat import CausalLM
from .attention import GROUPED_ATTENTION
from .cache import SlotCache, SlotLayer
from .siblings import join_siblings
from .twins import layer_stack, structural_copy

# The defaults choose kernels by timing them, so that rounding would differ from run to run.
COMPILER: dict[str, Any] = {"options": {"shape_padding": False, "deterministic": True}}
MAX_VARIANTS = 64  # of a layer, for all models of a process. Each has about four.


def can_fuse(model: CausalLM) -> bool:
    """Hooks and patched methods would run on the original modules, or be lost."""
    model = compat.unwrapped(model)
    stack = layer_stack(model)
    return (
        stack is not None
        and len(stack) == len(compat.layer_types(model))
        and not any(module.training or "forward" in vars(module) for module in model.modules())
        and all(
            getattr(module, "layer_idx", index) == index and not compat.has_user_hooks(module)
            for index, layer in enumerate(stack)
            for module in layer.modules()
        )
    )


def fused_twin(model: CausalLM) -> CausalLM:
    """It takes only a `SlotCache` whose buffers have room for the pass."""
    twin = structural_copy(compat.unwrapped(model))
    config = compat.text_config(twin)
    inner_config = compat.with_sdpa_replaced(config, GROUPED_ATTENTION)
    for index, layer in enumerate(layer_stack(twin) or ()):
        # A second copy, out of reach of the hooks with which transformers records outputs.
        inner = structural_copy(layer)
        for module in list(inner.modules()):
            module._forward_hooks.clear()
            join_siblings(module)
            if getattr(module, "config", None) is config:
                module.config = inner_config
        layer.forward = partial(_run_layer, inner, index)
    return twin


class OwnCache:
    """Hides the layer's number from the compiler, so that all layers share what it makes."""

    def __init__(self, layer: SlotLayer) -> None:
        self.layer = layer
        for buffer in layer.buffers:
            torch._dynamo.mark_static(buffer, [1, 3])

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.layer.update(keys, values)


def _run_layer(layer: nn.Module, index: int, *args: Any, **kwargs: Any) -> Any:
    from torch.fx.experimental import _config as shapes

    def own(value: Any) -> Any:
        is_ours = isinstance(value, SlotCache) and index in value.slot_layers
        return OwnCache(value.slot_layers[index]) if is_ours else value

    compiled = _compiled()
    # Sizes that happen to be equal in the first pass must not be taken to be one size.
    with (
        torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS, specialize_float=True),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return compiled(layer, *map(own, args), **{name: own(value) for name, value in kwargs.items()})


@cache
def _compiled() -> Any:
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return layer.forward(*args, **kwargs)

    return torch.compile(forward, dynamic=True, **COMPILER)
