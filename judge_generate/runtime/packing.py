"""Swaps a model's linear layers for ones on the CPU's fastest kernel."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from . import machine
from .kernels import KERNELS, Kernel, fastest_kernel
from .support import count_weights

MAX_PACKING_THREADS = 4  # each holds a float32 copy of one layer
CONTEST_WEIGHTS = 50_000_000
MADV_PAGEOUT = 21


class PackedLinear(nn.Module):
    """An inference-only linear layer. It saves as the layer that it replaced, and turns back into it when it is
    moved or cast, or when anything asks for its weight."""

    def __init__(self, layer: nn.Linear | Conv1D, kernel: Kernel) -> None:
        super().__init__()
        weight = _matrix(layer)
        self.transposed = isinstance(layer, Conv1D)
        self.kernel, self.kernel_name, self.dtype = kernel, type(kernel).__name__, kernel.dtype_for(weight)
        self.out_features, self.in_features = weight.shape
        self.bias = None if layer.bias is None else layer.bias.detach().to(self.dtype, copy=True)
        self.packed = kernel.pack(weight, self.bias)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": self.kernel.unpack(self.packed)}  # oneDNN's form cannot be copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"packed": state["kernel"].pack(state["packed"], state["bias"])})

    @property
    def weight(self) -> Any:
        # The caller may write to it, as merging an adapter does, and a copy would lose that in silence.
        return self._turn_back().weight

    def forward(self, hidden: Tensor) -> Tensor:
        return self.kernel.run(hidden, self.packed, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, kernel={self.kernel_name}"

    def _unpacked(self) -> nn.Module:
        sizes = self.in_features, self.out_features
        with torch.device("meta"):
            layer: Any = Conv1D(*reversed(sizes)) if self.transposed else nn.Linear(*sizes)
        weight = self.kernel.unpack(self.packed)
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
        probe = fn(torch.empty(0, dtype=self.dtype, device="cpu"))
        unchanged = probe.is_cpu and probe.dtype == self.dtype
        return self if unchanged else self._turn_back()._apply(fn, recurse)


def pack_linear_layers(model: nn.Module, *, may_round: bool) -> None:
    """Swap in packed layers, and cast the rest of `model` to suit them. Each old layer is let go once it is packed."""
    names = [name for name, module in model.named_modules() if is_linear(module)]
    if not names or (kernel := _choose_kernel(model, names, may_round)) is None:
        return
    dtype = kernel.dtype_for(_matrix(model.get_submodule(names[0])))

    def pack(name: str) -> None:
        layer: Any = model.get_submodule(name)
        if kernel.takes(_matrix(layer), may_round):
            model.set_submodule(name, PackedLinear(layer, kernel))
            _release_mapped_pages(layer.weight)
            _release_freed_memory()

    # FBGEMM packs on one core.
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_PACKING_THREADS)) as pool:
        list(pool.map(pack, sorted(names, key=lambda name: -_matrix(model.get_submodule(name)).numel())))
    if dtype == torch.float32:
        loaded = [weight.data for weight in model.parameters() if weight.dtype != dtype]
        nn.Module.float(model)
        for weight in loaded:
            _release_mapped_pages(weight)


def _choose_kernel(model: nn.Module, names: list[str], may_round: bool) -> Kernel | None:
    if count_weights(model) < machine.MIN_WEIGHTS:
        return KERNELS[0] if KERNELS[0].takes(torch.zeros(1, 1), may_round) else None
    weights = [_matrix(model.get_submodule(name)) for name in names]
    totals = accumulate(each.numel() for each in weights)
    return fastest_kernel(weights[: 1 + sum(each < CONTEST_WEIGHTS for each in totals)], may_round)


def _matrix(layer: Any) -> Tensor:
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def is_linear(module: nn.Module) -> bool:
    # Subclasses, such as quantised layers, compute something else.
    return type(module) in (nn.Linear, Conv1D)


def _release_mapped_pages(weight: Tensor) -> None:
    """Loaded weights are views of one mapped file, all of which would stay resident until the last view is gone.

    This is only advice to the kernel: whoever still reads the weight gets its pages back from the file.
    """
    if sys.platform == "linux" and not weight.untyped_storage().resizable():
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), MADV_PAGEOUT)


def _release_freed_memory() -> None:
    """glibc would keep the float32 copies that lay between the packed layers, a quarter of the model in all."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
