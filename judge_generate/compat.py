"""Every private or undocumented transformers name that we use."""

import sys
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.cache_utils import get_layer_types_and_kwargs

# A causal LM, or a wrapper that forwards attributes to one (PEFT, torch.compile). They share no base class.
CausalLM = Any


def text_config(model: CausalLM) -> Any:
    return model.config.get_text_config(decoder=True)


def context_length(model: CausalLM) -> int:
    return getattr(text_config(model), "max_position_embeddings", None) or sys.maxsize


def rotary_rescaling_length(model: CausalLM) -> int | None:
    """The length past which the rotary embedding changes its frequencies, if it ever does."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    lengths = {"dynamic": context_length(model), "longrope": rope.get("original_max_position_embeddings")}
    return lengths.get(rope.get("rope_type", "default"))


def layer_types(model: CausalLM) -> list[str]:
    return get_layer_types_and_kwargs(text_config(model))[0]


def keeps_only_keys_and_values(model: CausalLM) -> bool:
    return model._supports_default_dynamic_cache()


def accepts_custom_masks(model: CausalLM) -> bool:
    """Whether attention takes order from `position_ids` and a 4D mask alone, unlike ALiBi or FlashAttention."""
    return model.is_backend_compatible() and text_config(model)._attn_implementation in ("sdpa", "eager")


def accepts_logits_to_keep(model: CausalLM) -> bool:
    return model._supports_logits_to_keep()


def default_generation_settings() -> dict[str, Any]:
    """Every public field of `GenerationConfig`, with the value that `generate` uses when nobody sets it."""
    fields = {name: value for name, value in vars(GenerationConfig()).items() if not name.startswith("_")}
    return fields | GenerationConfig._get_default_generation_params()


def merged_generation_config(
    model: CausalLM, generation_config: GenerationConfig | None, arguments: dict[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """The config that `generate` would use, and the arguments that are no part of it."""
    return model._prepare_generation_config(generation_config, **arguments)


def stop_token_ids(generation_config: GenerationConfig) -> frozenset[int]:
    ids = generation_config.eos_token_id
    return frozenset() if ids is None else frozenset(torch.as_tensor(ids).flatten().tolist())
