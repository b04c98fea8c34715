"""Picks the fastest runner that `optimize` has prepared for a model."""

from collections.abc import Sequence

from ..compat import CausalLM
from .cuda_runner import CAPTURES_ATTRIBUTE, CudaGraphRunner, can_capture
from .onnx_runner import ONNX_ATTRIBUTE, OnnxRunner
from .recurrent_runner import RecurrentRunner
from .runner import Runner
from .support import is_recurrent
from .torch_runner import TorchRunner


def exact_runner(model: CausalLM, slots: int, taps: Sequence[int] = ()) -> TorchRunner:
    """One that computes what the model does, as a target's must."""
    if is_recurrent(model):
        return RecurrentRunner(model, slots, taps)
    pool = getattr(model, CAPTURES_ATTRIBUTE, None)
    if pool and can_capture(model):
        return CudaGraphRunner(model, slots, taps, pool)
    return TorchRunner(model, slots, taps)


def draft_runner(model: CausalLM, slots: int) -> Runner:
    graph = getattr(model, ONNX_ATTRIBUTE, None)
    return OnnxRunner(graph, model, slots) if graph and model.device.type == "cpu" else exact_runner(model, slots)
