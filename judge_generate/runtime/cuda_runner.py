"""Replays short passes as CUDA graphs. Launching their kernels one by one takes longer than running them."""

import copy
import gc
import logging
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat import CausalLM
from .cache import SlotCache
from .fusion import can_fuse, fused_twin
from .masks import Parents, ancestry, chain, chain_ancestry
from .runner import Pass
from .support import takes_trees
from .torch_runner import TorchRunner

logger = logging.getLogger(__name__)

CAPTURES_ATTRIBUTE = "judge_generate_captures"
MAX_WIDTH, EXACT_WIDTHS = 72, 8  # wider passes are padded to a multiple of that, so that they share graphs
MAX_PROMPT_TOKENS, PROMPT_STEP = 256, 64  # a longer prompt keeps the GPU busy without a graph
MAX_ROUNDING = 0.1  # a twin whose outputs are further from the model's, relatively, computes something else
MIN_COLUMNS = 512  # attention spans the next power of two, so that one graph serves many lengths

_capturing = threading.Lock()  # torch captures one graph at a time


def can_capture(model: CausalLM) -> bool:
    """A replay runs no Python, so it would miss an adapter's switches and a rotary embedding's rescaling."""
    return (
        model.device.type == "cuda"
        and takes_trees(model)
        and compat.rotary_rescaling_length(model) is None
        and not any(hasattr(module, "base_layer") for module in model.modules())
    )


@dataclass
class Capture:
    """The fixed tensors of one shape of pass."""

    tokens: Tensor
    sizes: Tensor
    sees: Tensor
    replay: tuple[torch.cuda.CUDAGraph, Pass] | None = None


@dataclass
class Workspace:
    """A cache, and the graphs that are tied to its addresses and to those of the weights."""

    signature: list[Any]
    cache: SlotCache
    captures: dict[tuple[int, ...], Capture] = field(default_factory=dict)
    capacities: list[int] = field(default_factory=list)
    memory: Any = None


class CapturePool:
    """Keeps the last call's workspace for the next. Calls that overlap get one each."""

    def __init__(self, compiles: bool) -> None:
        self.compiles = compiles
        self.idle: deque[Workspace] = deque(maxlen=1)

    def take(self, fresh: Workspace) -> Workspace:
        with suppress(IndexError):
            if (used := self.idle.pop()).signature == fresh.signature:
                return used
        return fresh

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return CapturePool, (self.compiles,)  # a copy of the model has other addresses


class CudaGraphRunner(TorchRunner):
    def __init__(self, model: CausalLM, slots: int, taps: Sequence[int], pool: CapturePool) -> None:
        super().__init__(model, slots, taps)
        self.pool = pool
        self.name += " with compiled layers" if pool.compiles else ""
        self.workspace = pool.take(Workspace([slots, self.taps, pool.compiles, *_signature(model)], self.cache))
        self.cache = self.workspace.cache
        for buffer in self.buffers():
            buffer.zero_()  # an earlier call's overflow must not reach this one
        weakref.finalize(self, pool.idle.append, self.workspace)

    # Buffers outlive the call, and those made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _forward(
        self, tokens: Tensor, first_slot: int, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass:
        real_rows, real_width = tokens.shape
        step = 1 if real_width < EXACT_WIDTHS else EXACT_WIDTHS if real_width <= MAX_WIDTH else PROMPT_STEP
        width = math.ceil(real_width / step) * step
        # Rows end one by one, and a graph for each count would cost more than it saves. The slots that ride along are
        # written only past their lengths.
        lengths = self.lengths[: _next_power_of_two(real_rows)]
        rows = len(lengths)
        is_prompt = width > MAX_WIDTH or keep < real_width < width
        is_partial_tree = parents is not None and len(parents[0]) > real_width
        # Graphs for prompts have not run on a GPU, so they are not a default.
        captures_prompt = self.pool.compiles and rows * width <= MAX_PROMPT_TOKENS
        if first_slot or is_partial_tree or (is_prompt and not captures_prompt):
            return super()._forward(tokens, first_slot, counts, parents, keep, states)
        if is_prompt or keep == real_width:
            wanted, keep = (slice(0, real_rows), slice(real_width - keep, real_width)), width
        else:
            wanted = slice(0, real_rows), slice(0, keep)
        columns = max(MIN_COLUMNS, _next_power_of_two(max(lengths) + width))
        self._forget_if_buffers_moved()
        shape = (rows, width, columns, keep, states, parents is None)
        capture = self.workspace.captures.get(shape)
        is_first_of_shape = capture is None
        if capture is None:
            sees = chain_ancestry(rows, width, self.device).clone()
            capture = Capture(tokens.new_zeros(rows, width), tokens.new_empty(2, rows), sees)
        capture.tokens[:real_rows, :real_width] = tokens
        if parents is not None:
            padded = [[*tree, *chain(width)[real_width:]] for tree in parents]
            capture.sees[:real_rows].copy_(ancestry(padded), non_blocking=True)
        capture.sizes.copy_(torch.tensor([lengths, [*counts, *[0] * (rows - real_rows)]]), non_blocking=True)
        arguments = (capture.tokens, capture.sizes, capture.sees, slice(0, rows), columns, keep, states)

        # The first pass warms up and grows the buffers. It also spares a capture for a shape that never recurs.
        if is_first_of_shape:
            result = self._masked_pass(*arguments)
            self._forget_if_buffers_moved()
            if twin := self._twin_for(width):
                # A twin that fails may have written to the cache.
                result = self._try_twin(twin, arguments, result) or self._masked_pass(*arguments)
            self.workspace.captures[shape] = capture
            return _copy(result, wanted)
        if capture.replay is None:
            capture.replay = self._capture(partial((self._twin_for(width) or self)._masked_pass, *arguments))
        graph, result = capture.replay
        graph.replay()
        # The graphs share their memory, so the next replay overwrites these.
        return _copy(result, wanted)

    def _capture(self, run: Callable[[], Pass]) -> tuple[torch.cuda.CUDAGraph, Pass]:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(self.device):
            if self.pool.compiles:
                run()  # nothing can be compiled during a capture, and this may be a new twin
            collects = gc.isenabled()
            gc.disable()  # freeing an old graph would break the capture
            try:
                stream = torch.cuda.Stream()
                with torch.cuda.graph(graph, self.workspace.memory, stream, capture_error_mode="thread_local"):
                    result = run()
            finally:
                if collects:
                    gc.enable()
        self.workspace.memory = graph.pool()
        return graph, result

    def _twin_for(self, width: int) -> TorchRunner | None:
        return self._twin if self.pool.compiles and width <= MAX_WIDTH else None

    @cached_property
    def _twin(self) -> TorchRunner | None:
        """It shares our cache."""
        if not can_fuse(self.model):
            return None
        twin = copy.copy(self)
        twin.model = fused_twin(self.model)
        return twin

    def _try_twin(self, twin: TorchRunner, arguments: tuple[Any, ...], stock: Pass) -> Pass | None:
        try:
            with _capturing:
                result = twin._masked_pass(*arguments)
            if all(theirs is None or _is_close(ours, theirs) for ours, theirs in zip(result, stock, strict=True)):
                return result
            reason = "they compute something else than the model does"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # torch.compile needs Triton and a C compiler, and cannot follow all code
            reason = repr(error)
        logger.warning("%s runs without compiled layers: %s", type(self.model).__name__, reason)
        self.pool.compiles = False
        return None

    def _forget_if_buffers_moved(self) -> None:
        layers = next(iter(self.cache.slot_layers.values())), self.cache.tapped
        capacities = [buffer.shape[2] for layer in layers for buffer in layer.buffers]
        if capacities != self.workspace.capacities:
            self.workspace.captures, self.workspace.capacities, self.workspace.memory = {}, capacities, None


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _is_close(ours: Any, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= MAX_ROUNDING * theirs.float().norm())


def _copy(result: Pass, part: tuple[slice, slice]) -> Pass:
    return Pass(result.logits[part].clone(), None if result.states is None else result.states[part].clone())


def _signature(model: CausalLM) -> list[Any]:
    """Changes whenever a graph captured earlier might compute something else than the model now does."""
    modules = [
        (id(module), module.training, *module._forward_hooks, *module._forward_pre_hooks) for module in model.modules()
    ]
    return [torch.is_autocast_enabled("cuda"), modules, [weight.data_ptr() for weight in model.parameters()]]
