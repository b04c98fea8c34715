"""Runs a draft as one ONNX Runtime graph. A small model's step is otherwise mostly Python overhead."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import compat
from ..compat import CausalLM
from .cache import with_room
from .masks import Parents
from .runner import Pass, Runner

ONNX_ATTRIBUTE = "judge_generate_onnx"


def opt_out_of_telemetry() -> None:
    """ONNX Runtime reports to Microsoft unless this is set when it starts. Child processes inherit it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class OnnxGraph:
    """An exported draft. It holds no row's state, so threads and copies of the model can share it."""

    def __init__(self, path: Path) -> None:
        opt_out_of_telemetry()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would otherwise spin on the cores that the target needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.path = path
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.cache_names = [item.name for item in self.session.get_inputs() if item.name.startswith("past_key_values")]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return OnnxGraph, (self.path,)


class OnnxRunner(Runner):
    prefill_chunk = 256  # the graph computes logits for every token that it reads

    def __init__(self, graph: OnnxGraph, model: CausalLM, slots: int) -> None:
        super().__init__(model, slots)
        config = compat.text_config(model)
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.graph = graph
        self.widths = {"logits": config.vocab_size, "hidden_states": config.hidden_size}
        self.cache = [torch.zeros(slots, heads, 0, size, dtype=torch.float32) for _ in graph.cache_names]
        self.bindings: dict[tuple[int, int], Any] = {}

    def buffers(self) -> list[Tensor]:
        return self.cache

    def load(self, slot: int, buffers: Sequence[Tensor]) -> None:
        length = self.lengths[slot] = buffers[0].shape[2]
        self._make_room(length)
        for buffer, held in zip(self.cache, buffers, strict=True):
            buffer[slot, :, :length] = held[0]

    def _make_room(self, length: int) -> None:
        if length > self.cache[0].shape[2]:
            self.cache = [with_room(buffer, length) for buffer in self.cache]
            self.bindings.clear()

    def _forward(
        self, tokens: Tensor, first_slot: int, counts: Sequence[int], parents: Parents | None, keep: int, states: bool
    ) -> Pass:
        if parents is not None:
            raise ValueError("An exported draft cannot read a token tree.")
        rows, width = tokens.shape
        lengths = np.array(self.lengths[first_slot : first_slot + rows])
        self._make_room(int(lengths.max()) + width)
        if rows == 1 or width == 1:
            logits, hidden = self._run(tokens, first_slot, lengths)
        else:
            # Its attention operator appends either several tokens to one row, or one token to several rows.
            columns = [self._run(tokens[:, i : i + 1], first_slot, lengths + i) for i in range(width)]
            logits, hidden = (torch.cat(parts, dim=1) for parts in zip(*columns, strict=True))
        return Pass(logits[:, -keep:], hidden[:, -keep:] if states else None)

    def _run(self, tokens: Tensor, first_slot: int, lengths: np.ndarray) -> list[Tensor]:
        rows, width = tokens.shape
        binding = self._binding(first_slot, rows)
        totals = lengths + width
        ids = np.ascontiguousarray(tokens.numpy(), dtype=np.int64)
        mask = (np.arange(totals.max()) < totals[:, None]).astype(np.int64)
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", mask)
        outputs = [torch.empty(rows, width, size, dtype=torch.float32) for size in self.widths.values()]
        for name, output in zip(self.widths, outputs, strict=True):
            binding.bind_output(name, *_address(output))
        self.graph.session.run_with_iobinding(binding)
        return outputs

    def _binding(self, first_slot: int, rows: int) -> Any:
        if (first_slot, rows) not in self.bindings:
            binding = self.bindings[first_slot, rows] = self.graph.session.io_binding()
            for name, buffer in zip(self.graph.cache_names, self.cache, strict=True):
                # With past and present in the same memory, attention appends in place.
                address = _address(buffer[first_slot : first_slot + rows])
                binding.bind_input(name, *address)
                binding.bind_output(name.replace("past_key_values", "present"), *address)
        return self.bindings[first_slot, rows]


def _address(tensor: Tensor) -> tuple[str, int, type, tuple[int, ...], int]:
    return "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr()
