"""Matrix products on weights that are laid out for the CPU beforehand, and the contest between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from . import machine

FP16_MAX = torch.finfo(torch.float16).max
# The worst rounding error that packing may cause, as a share of the largest weight. It admits bfloat16, whose
# tiniest values lose bits in float16, and excludes true float32 weights.
MAX_PACKING_ERROR = 2**-16
WORST_UNDERFLOW = 2**-25  # half of float16's least step, and the most that a bfloat16 in its range can lose
REQUEST = {1: 1.0, 6: 1.0, 64: 0.05}  # passes of each width: plain steps, rounds and a prefill


class Kernel(ABC):
    """Weights are `[outputs, inputs]`."""

    @abstractmethod
    def takes(self, weight: Tensor, may_round: bool) -> bool: ...

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None) -> Any: ...

    @abstractmethod
    def unpack(self, packed: Any) -> Tensor: ...

    @abstractmethod
    def run(self, hidden: Tensor, packed: Any, bias: Tensor | None) -> Tensor: ...

    def dtype_for(self, weight: Tensor) -> torch.dtype:
        """Of its inputs."""
        return weight.dtype


class Fbgemm(Kernel):
    """16-bit weights with float32 arithmetic, on x86. torch has deprecated it."""

    def takes(self, weight: Tensor, may_round: bool) -> bool:
        is_there = "fbgemm" in torch.backends.quantized.supported_engines
        if not (is_there and hasattr(torch.ops.quantized, "linear_dynamic_fp16")):
            return False
        # Copies of each layer would slow the start by half.
        if not (largest := torch.stack(weight.aminmax()).abs().max().item()) <= FP16_MAX:
            return False
        allowed = largest * MAX_PACKING_ERROR
        if may_round or (weight.dtype in (torch.float16, torch.bfloat16) and allowed >= WORST_UNDERFLOW):
            return True
        return (weight.half().to(weight.dtype) - weight).abs().max().item() <= allowed

    def dtype_for(self, weight: Tensor) -> torch.dtype:
        return torch.float32

    def pack(self, weight: Tensor, bias: Tensor | None) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), bias)

    def unpack(self, packed: Any) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(packed)[0]

    def run(self, hidden: Tensor, packed: Any, bias: Tensor | None) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(hidden, packed)


class OneDnn(Kernel):
    """The model's own dtype: float32 anywhere, and bfloat16 where the CPU has it (AVX-512, AMX, newer Arm)."""

    def takes(self, weight: Tensor, may_round: bool) -> bool:
        if not torch.backends.mkldnn.is_available():
            return False
        has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16)

    def pack(self, weight: Tensor, bias: Tensor | None) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 6)

    def unpack(self, packed: Any) -> Tensor:
        return packed.to_dense()

    def run(self, hidden: Tensor, packed: Any, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(hidden, packed, bias, "none", [], "")


KERNELS: Sequence[Kernel] = (Fbgemm(), OneDnn())


def fastest_kernel(weights: Sequence[Tensor], may_round: bool) -> Kernel | None:
    """For layers like these, or None if the stock one wins. Give enough of them to overflow the CPU's cache."""
    able = {type(each).__name__: each for each in KERNELS if all(each.takes(weight, may_round) for weight in weights)}

    def seconds(layers: list[Callable[[Tensor], Tensor]], dtype: torch.dtype) -> float:
        def passes(width: int) -> float:
            inputs = [torch.ones(width, weight.shape[1], dtype=dtype) for weight in weights]
            return machine.fastest_of(lambda: [layer(each) for layer, each in zip(layers, inputs, strict=True)])

        return sum(share * passes(width) for width, share in REQUEST.items())

    def contest() -> str:
        found = {"stock": seconds([partial(linear, weight=each) for each in weights], weights[0].dtype)}
        for name, kernel in able.items():
            layers: list[Any] = [partial(kernel.run, packed=kernel.pack(each, None), bias=None) for each in weights]
            found[name] = seconds(layers, kernel.dtype_for(weights[0]))
        return min(found, key=found.__getitem__)

    conditions = list(able), weights[0].dtype, [each.shape for each in weights]
    return able.get(machine.measured_once(conditions, contest)) if able else None
