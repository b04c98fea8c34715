"""Every private or undocumented transformers name that we use."""

import copy
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.generation import candidate_generator

# A causal LM, or a wrapper that forwards attributes to one (PEFT, torch.compile). They share no base class.
CausalLM = Any
# A recurrent layer's tensors, by kind ("conv" or "recurrent") and number.
LayerState = dict[tuple[str, int], Tensor]

DFlashTokenCandidateGenerator = candidate_generator.DFlashTokenCandidateGenerator
MTPCandidateGenerator = candidate_generator.MTPCandidateGenerator
PromptLookupCandidateGenerator = candidate_generator.PromptLookupCandidateGenerator
SharedCacheCandidateGenerator = candidate_generator.SinglePositionMultiTokenCandidateGenerator


def text_config(model: CausalLM) -> Any:
    return model.config.get_text_config(decoder=True)


def save_from_any_process(model: CausalLM, folder: Path) -> None:
    """`save_pretrained` writes nothing in any process of a distributed run but the first."""
    alias = copy.copy(model)
    alias.should_save_on_this_rank = lambda is_main_process: True
    alias.save_pretrained(folder)


def context_length(model: CausalLM) -> int:
    return configured_context_length(text_config(model))


def configured_context_length(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or sys.maxsize


def rotary_rescaling_length(model: CausalLM) -> int | None:
    """The length past which the rotary embedding changes its frequencies, if it ever does."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    lengths = {"dynamic": context_length(model), "longrope": rope.get("original_max_position_embeddings")}
    return lengths.get(rope.get("rope_type", "default"))


def layer_types(model: CausalLM) -> list[str]:
    return get_layer_types_and_kwargs(text_config(model))[0]


def layer_settings(model: CausalLM) -> list[dict[str, Any]]:
    """What each layer's cache is built with."""
    return get_layer_types_and_kwargs(text_config(model))[1]


def uses_standard_cache(model: CausalLM) -> bool:
    return model._supports_default_dynamic_cache()


def forgets_state_in_long_passes(model: CausalLM) -> bool:
    """Mamba-1's scan starts from zeros whenever it reads several tokens, whatever the cache holds."""
    return any(hasattr(sys.modules.get(type(each).__module__), "mamba_selective_scan") for each in model.modules())


def adapter_rewrites_inputs(model: CausalLM) -> bool:
    """PEFT's prompt tuning and activated LoRA work on the inputs that the stock loop prepares."""
    owner = getattr(model.prepare_inputs_for_generation, "__self__", model)
    return any(
        adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
        for adapter in getattr(owner, "peft_config", {}).values()
    )


def accepts_custom_masks(model: CausalLM) -> bool:
    """Whether attention takes order from `position_ids` and a 4D mask alone, unlike ALiBi or FlashAttention."""
    # Recurrent layers keep a model from being backend compatible, though its attention is the usual one.
    is_usual = model.is_backend_compatible() or "linear_attention" in layer_types(model)
    return is_usual and text_config(model)._attn_implementation in ("sdpa", "eager")


def with_sdpa_replaced(config: Any, implementation: str) -> Any:
    """A copy. Eager attention stays, since it may do what SDPA cannot."""
    config = copy.deepcopy(config)
    if config._attn_implementation == "sdpa":
        config._attn_implementation = implementation
    return config


def has_user_hooks(module: torch.nn.Module) -> bool:
    """transformers has hooks of its own, which record hidden states."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return any(getattr(hook, "__name__", None) != "output_capturing_hook" for hook in hooks)


def unwrapped(model: CausalLM) -> CausalLM:
    return model.get_input_embeddings.__self__  # a wrapper forwards this method


def accepts(model: CausalLM, argument: str) -> bool:
    return argument in inspect.signature(unwrapped(model).forward).parameters


def is_gemma_assistant(model: Any) -> bool:
    return type(model).__name__.startswith(("Gemma4Assistant", "Gemma4UnifiedAssistant"))


def layers_with_shared_cache(model: CausalLM) -> dict[str, int]:
    """By layer type, the one whose keys and values a Gemma assistant attends to."""
    sharing = (each for each in model.modules() if getattr(each, "store_full_length_kv", False))
    return {each.layer_type: each.layer_idx for each in sharing}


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
    return _ids(generation_config.eos_token_id)


def special_token_ids(config: GenerationConfig) -> frozenset[int]:
    return stop_token_ids(config) | _ids(config.bos_token_id) | _ids(config.pad_token_id)


def _ids(ids: Any) -> frozenset[int]:
    return frozenset() if ids is None else frozenset(torch.as_tensor(ids).flatten().tolist())


def mask_length(prepared_config: GenerationConfig, input_ids: Tensor) -> int:
    """`generate` drops an attention mask that is all ones, and keeps only its length."""
    return getattr(prepared_config, "_mask_length", input_ids.shape[-1])


def padding_after_the_end(prepared_config: Any, criteria: list[Any]) -> int | None:
    """Plain `generate` pads finished rows only if it has an end-of-sequence token."""
    pad_token = prepared_config._pad_token_tensor
    return int(pad_token) if pad_token is not None and any(hasattr(each, "eos_token_id") for each in criteria) else None


def read_state(layer: Any, tokens_ago: int = 0) -> LayerState:
    """A recurrent cache layer's state, or nothing if it has no record of that time."""
    state = {}
    for index in range(layer.number_of_states):
        if layer.is_conv_states_initialized[index]:
            inputs, size = layer.conv_states[index], layer.conv_kernel_size[index]
            inputs = inputs[..., : inputs.shape[-1] - tokens_ago]
            state["conv", index] = torch.nn.functional.pad(inputs, (size - inputs.shape[-1], 0))
        if layer.is_recurrent_states_initialized[index]:
            if tokens_ago and tokens_ago > len(layer.recurrent_states_history[index]):
                return {}
            now = layer.recurrent_states[index]
            state["recurrent", index] = layer.recurrent_states_history[index][-tokens_ago] if tokens_ago else now
    return state


def write_state(layer: Any, state: LayerState, length: int) -> None:
    for (kind, index), tensor in state.items():
        (layer.update_conv_state if kind == "conv" else layer.update_recurrent_state)(tensor, index)
    layer.cumulative_length_linear.fill_(length)


def cached_rows(cache: Any) -> int:
    layer = cache.layers[0]
    return len(layer.keys if hasattr(layer, "keys") else next(iter(read_state(layer).values())))


def cache_capacity(cache: Any) -> int:
    """The columns that fit in a static cache. Sliding layers never fill up."""
    layers = (layer for layer in cache.layers if hasattr(layer, "max_cache_len") and not layer.is_sliding)
    return min((layer.max_cache_len for layer in layers), default=sys.maxsize)
