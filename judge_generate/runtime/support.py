"""What a model's architecture and placement allow."""

from torch import nn

from .. import compat
from ..compat import CausalLM

MASKABLE_LAYERS = {"full_attention", "sliding_attention", "hybrid"}
ATTENTION_LAYERS = MASKABLE_LAYERS | {"chunked_attention"}
RECURRENT_LAYERS = {"conv", "linear_attention", "hybrid"}
STATELESS_LAYERS = {"dummy"}


def can_roll_back(model: CausalLM) -> bool:
    return (
        not model.config.is_encoder_decoder
        and compat.uses_standard_cache(model)
        and set(compat.layer_types(model)) <= ATTENTION_LAYERS | RECURRENT_LAYERS | STATELESS_LAYERS
        and not (is_recurrent(model) and compat.forgets_state_in_long_passes(model))
    )


def cannot_roll_back(model: CausalLM) -> ValueError:
    return ValueError(
        f"{type(model).__name__} cannot be the model or the `assistant_model` with `judge=`: rejected tokens cannot be "
        "removed from its cache. Use `generate` without `judge=`."
    )


def is_recurrent(model: CausalLM) -> bool:
    return not RECURRENT_LAYERS.isdisjoint(compat.layer_types(model))


def takes_ragged_rows(model: CausalLM) -> bool:
    """Whether one pass can hold rows of different lengths."""
    attention = ATTENTION_LAYERS.intersection(compat.layer_types(model))
    return not attention or (attention <= MASKABLE_LAYERS and compat.accepts_custom_masks(model))


def takes_trees(model: CausalLM) -> bool:
    """Whether positions and a mask alone decide what each token sees."""
    return takes_ragged_rows(model) and not is_recurrent(model)


def is_compute_bound(model: CausalLM) -> bool:
    """Whether a pass soon costs more with each token in it, unlike one that waits for a GPU's memory or a disk."""
    return all(weight.is_cpu for weight in model.parameters())


def count_weights(module: nn.Module) -> int:
    """Packed and quantised layers hold theirs in other forms."""

    def held(each: nn.Module) -> int:
        inputs, outputs = (getattr(each, name, None) for name in ("in_features", "out_features"))
        if isinstance(inputs, int) and isinstance(outputs, int) and not any(True for _ in each.children()):
            return inputs * outputs
        return sum(weight.numel() for weight in each.parameters(recurse=False))

    return sum(map(held, module.modules()))
