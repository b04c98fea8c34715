"""Linear layers on FBGEMM: 16-bit weights, packed for the CPU, with float32 arithmetic."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

FP16_MAX = torch.finfo(torch.float16).max
# The worst rounding error that packing may cause, as a share of the largest weight. It admits bfloat16, whose
# tiniest values lose bits in float16, and excludes true float32 weights.
MAX_PACKING_ERROR = 2**-16
MAX_PACKING_THREADS = 4  # each holds a float32 copy of one layer
MADV_PAGEOUT = 21


def fbgemm_is_available() -> bool:
    """False on Arm, and in a torch that has dropped these deprecated operators."""
    return "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
        torch.ops.quantized, "linear_dynamic_fp16"
    )


class PackedLinear(nn.Module):
    """An inference-only linear layer. It saves as the layer that it replaced, and turns back into it when it is
    moved or cast, or when anything asks for its weight."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.transposed = isinstance(layer, Conv1D)
        weight: Tensor = layer.weight.detach().float()
        weight = weight.T.contiguous() if self.transposed else weight
        self.out_features, self.in_features = weight.shape
        self.bias = None if layer.bias is None else layer.bias.detach().float().clone()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, self.bias)

    @property
    def weight(self) -> Any:
        # The caller may write to it, as merging an adapter does, and a copy would lose that in silence.
        return self._turn_back().weight

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(hidden, self.packed)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _unpacked(self) -> nn.Module:
        sizes = self.in_features, self.out_features
        with torch.device("meta"):
            layer: Any = Conv1D(*reversed(sizes)) if self.transposed else nn.Linear(*sizes)
        weight = torch.ops.quantized.linear_unpack_fp16(self.packed)[0]
        layer.weight = nn.Parameter(weight.T.contiguous() if self.transposed else weight)
        layer.bias = None if self.bias is None else nn.Parameter(self.bias)
        return layer

    def _turn_back(self) -> nn.Module:
        # A module does not know its parent, so it cannot put another in its place.
        layer: Any = self._unpacked()
        self.__dict__, self.__class__ = layer.__dict__, layer.__class__
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._unpacked()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._turn_back()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = fn(torch.empty(0, dtype=torch.float32, device="cpu"))
        unchanged = probe.is_cpu and probe.dtype == torch.float32
        return self if unchanged else self._turn_back()._apply(fn, recurse)


def pack_linear_layers(model: nn.Module, *, may_round: bool) -> None:
    """Swap in packed layers and turn the rest of `model` to float32. Each old layer is let go once it is packed."""

    def pack(name: str) -> None:
        layer: Any = model.get_submodule(name)
        if _survives_packing(layer.weight, may_round):
            model.set_submodule(name, PackedLinear(layer))
            _release_mapped_pages(layer.weight)

    # FBGEMM packs on one core.
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_PACKING_THREADS)) as pool:
        list(pool.map(pack, [name for name, module in model.named_modules() if is_linear(module)]))
    nn.Module.float(model)


def is_linear(module: nn.Module) -> bool:
    # Subclasses, such as quantised layers, compute something else.
    return type(module) in (nn.Linear, Conv1D)


def _survives_packing(weight: Tensor, may_round: bool) -> bool:
    weight = weight.detach()
    largest = weight.abs().max().item()
    if not largest <= FP16_MAX:
        return False
    return may_round or (weight.half().to(weight.dtype) - weight).abs().max().item() <= largest * MAX_PACKING_ERROR


def _release_mapped_pages(weight: Tensor) -> None:
    """Loaded weights are views of one mapped file, all of which would stay resident until the last view is gone.

    This is only advice to the kernel: whoever still reads the weight gets its pages back from the file.
    """
    if sys.platform == "linux" and not weight.untyped_storage().resizable():
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), MADV_PAGEOUT)
