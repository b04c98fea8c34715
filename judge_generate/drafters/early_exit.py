"""The target's first layers as a draft (LayerSkip, arXiv 2404.16710)."""

import copy
from typing import Any

from torch import nn

from .. import compat
from ..compat import CausalLM
from ..runtime.cuda_runner import CAPTURES_ATTRIBUTE
from ..runtime.onnx_runner import ONNX_ATTRIBUTE
from ..runtime.prefix import PREFIX_ATTRIBUTE
from ..runtime.support import ATTENTION_LAYERS
from ..runtime.twins import layer_stack, shallow_copy


def first_layers(model: CausalLM, count: int) -> CausalLM:
    """A model that shares the target's weights. transformers would edit the target's config while it drafts."""
    model = compat.unwrapped(model)
    config = compat.text_config(model)
    total = config.num_hidden_layers
    if type(count) is not int or not 1 <= count < total:
        raise ValueError(f"`assistant_early_exit` must be a number of layers from 1 to {total - 1}, got {count!r}.")
    stack = layer_stack(model)
    if stack is None:
        raise ValueError(
            f"`assistant_early_exit` finds no list of layers in {type(model).__name__}. Use a draft model."
        )

    configs: dict[int, Any] = {}
    shorter = copy.deepcopy(model.config, configs).get_text_config(decoder=True)
    if vars(config).get("layer_types"):
        shorter.layer_types = config.layer_types[:count]
        if ATTENTION_LAYERS.isdisjoint(shorter.layer_types) and not ATTENTION_LAYERS.isdisjoint(config.layer_types):
            raise ValueError("`assistant_early_exit` must take in this model's first attention layer. Raise it.")
    shorter.num_hidden_layers = count

    def cut(module: nn.Module) -> nn.Module:
        if module is stack:
            return stack[:count]
        if not any(each is stack for each in module.modules()):
            return module
        twin = shallow_copy(module)
        for name, child in module.named_children():
            setattr(twin, name, cut(child))
        if id(getattr(module, "config", None)) in configs:
            twin.config = configs[id(module.config)]
        return twin

    draft = cut(model)
    # What `optimize` keeps from call to call is the whole model's.
    vars(draft).update(dict.fromkeys([CAPTURES_ATTRIBUTE, ONNX_ATTRIBUTE, PREFIX_ATTRIBUTE]))
    return draft
