"""`optimize()`: the fastest kernels on this machine, and a preallocated cache."""

from typing import Any, Literal

import torch
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..compat import CausalLM
from .cache import PreallocatedLayer
from .cuda_runner import CAPTURES_ATTRIBUTE, CapturePool, can_capture
from .export import export_draft
from .fusion import can_fuse
from .onnx_runner import ONNX_ATTRIBUTE
from .packing import is_linear, pack_linear_layers
from .prefix import PREFIX_ATTRIBUTE, PrefixMemory
from .siblings import lay_siblings_together
from .support import can_roll_back, is_recurrent

ROLE_ATTRIBUTE = "judge_generate_role"


def optimize(model: CausalLM, role: Literal["target", "draft"] = "target", *, compile: bool = False) -> CausalLM:
    """Prepare `model` for fast inference, in place, and return it.

    A target keeps the values of its weights. A draft may be quantised, since the target checks what it writes.
    `compile` has the layers of a model on one GPU compiled, during its first requests.
    """
    if role not in ("target", "draft"):
        raise ValueError(f'`role` must be "target" or "draft", got {role!r}.')
    is_head = hasattr(model, "drafter")
    if not isinstance(model, nn.Module) or not (is_head or hasattr(model, "generate")):
        raise ValueError(f"optimize() takes a loaded causal language model or a head, got {type(model).__name__}.")
    earlier_role = getattr(model, ROLE_ATTRIBUTE, None)
    if earlier_role == role and not compile:
        return model
    if (earlier_role, role) == ("draft", "target"):
        raise ValueError("This model was optimized as a draft, which may have rounded its weights. Load it again.")

    model.eval()
    devices = {weight.device for weight in model.parameters()}
    is_on_one_gpu = not is_head and len(devices) == 1 and model.device.type == "cuda" and _is_dense(model)
    if compile and not (is_on_one_gpu and can_capture(model) and can_fuse(model)):
        raise ValueError(
            "`compile=True` takes a dense attention model on one CUDA GPU, without quantisation, adapters or hooks. "
            "Leave it out."
        )
    if is_head:
        if devices == {torch.device("cpu")}:
            pack_linear_layers(model, may_round=True)
    elif is_on_one_gpu:
        if compile:
            lay_siblings_together(model)
        if not (compile and _compiles(model)):  # a new pool would lose the graphs
            setattr(model, CAPTURES_ATTRIBUTE, CapturePool(compile))
    elif devices == {torch.device("cpu")} and _is_dense(model):
        if role == "draft":
            setattr(model, ONNX_ATTRIBUTE, export_draft(model))
            model.register_load_state_dict_post_hook(_drop_graph)
        pack_linear_layers(model, may_round=role == "draft")
        # In 16 bits, rounding would hide a change to the model since the last call.
        if model.dtype == torch.float32 and can_roll_back(model) and not is_recurrent(model):
            setattr(model, PREFIX_ATTRIBUTE, PrefixMemory())
    if earlier_role is None:
        model.register_forward_pre_hook(_preallocate_cache, with_kwargs=True)
    setattr(model, ROLE_ATTRIBUTE, role)
    return model


def arithmetic(model: CausalLM) -> str:
    """What changes a model's text though it stays the same model to a judge: its precision, kernels and adapters."""
    quantisation = getattr(model.config, "quantization_config", None)
    adapters = sum(weight.double().abs().sum().item() for name, weight in model.named_parameters() if "lora_" in name)
    parts = [
        str(model.dtype),
        getattr(model, ONNX_ATTRIBUTE, None) and "exported",
        quantisation and f"quantised {quantisation!r}",
        adapters and f"adapters {adapters:.6g}",
    ]
    return ", ".join(part for part in parts if part)


def _compiles(model: CausalLM) -> bool:
    pool = getattr(model, CAPTURES_ATTRIBUTE, None)
    return pool is not None and pool.compiles


def _is_dense(model: CausalLM) -> bool:
    """Whether the weights lie in plain linear layers, unlike a quantised model's or a mixture of experts'.

    Packing turns all other weights to float32, doubling them, and a CUDA graph cannot follow routing done on the host.
    """
    if getattr(model, "is_quantized", False):
        return False
    linear = other = 0
    for module in model.modules():
        size = sum(weight.numel() for weight in module.parameters(recurse=False))
        if is_linear(module):
            linear += size
        elif not isinstance(module, nn.Embedding):
            other += size
    return other <= linear / 4


def _preallocate_cache(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Give plain `generate` layers that append in place. The stock ones copy the whole past at every step."""
    cache = kwargs.get("cache")
    if type(cache) is DynamicCache and not cache.offloading and not torch.is_grad_enabled():
        for index, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer and not layer.is_initialized:
                cache.layers[index] = PreallocatedLayer()


def _drop_graph(model: nn.Module, incompatible_keys: Any) -> None:
    """The graph holds the old weights."""
    setattr(model, ONNX_ATTRIBUTE, None)
