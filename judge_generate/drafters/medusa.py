"""Medusa (arXiv 2401.10774): from the target's last state, each head guesses one token further ahead."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .. import compat
from ..compat import CausalLM
from ..runtime.costs import PassCosts
from ..runtime.masks import Parents
from ..runtime.runner import Pass, fit_vocabulary
from ..runtime.support import count_weights
from .base import Drafter, Order
from .heads import Borrowed, Head, Weights, seconds_for_weights
from .stepping import SteppingDrafter

PREFIX = "medusa_head."  # in a checkpoint that holds the target too


class Block(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, size)

    def forward(self, state: Tensor) -> Tensor:
        return state + silu(self.linear(state))


class MedusaHead(Head):
    """Without a `vocab_size`, the heads share the target's output layer."""

    kind = "medusa"
    weight_files = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", *Head.weight_files)

    def __init__(self, heads: int, layers: int, hidden_size: int, vocab_size: int | None = None) -> None:
        super().__init__({"medusa_num_heads": heads, "medusa_num_layers": layers})
        self.target_hidden_size, self.vocab_size = hidden_size, vocab_size
        self.heads = nn.ModuleList(nn.Sequential(*(Block(hidden_size) for _ in range(layers))) for _ in range(heads))
        for head in self.heads if vocab_size else ():
            head.add_module(str(layers), nn.Linear(hidden_size, vocab_size or 0, bias=False))

    def drafter(self, model: CausalLM, slots: int) -> Drafter:
        return MedusaDrafter(self, compat.text_config(model).num_hidden_layers, slots)

    @classmethod
    def _from_checkpoint(cls, settings: dict[str, Any], weights: Weights) -> Self:
        # The weights tell the shape. The authors' own configs name too few heads.
        own = {name.removeprefix(PREFIX): each for name, each in weights.items() if cls._is_own(name)}
        layers = sum(bool(re.fullmatch(r"0\.\d+\.linear\.weight", name)) for name in own)
        output = own.get(f"0.{layers}.weight")
        hidden_size = (own["0.0.linear.weight"] if output is None else output).shape[1]
        heads = len({name.partition(".")[0] for name in own})
        with torch.device("meta"):
            head = cls(heads, layers, hidden_size, None if output is None else len(output))
        head.heads.load_state_dict(own, assign=True)
        return head

    def _checkpoint(self) -> Weights:
        return self.heads.state_dict()

    @classmethod
    def _is_own(cls, name: str) -> bool:
        return name.removeprefix(PREFIX)[0].isdecimal()


class MedusaDrafter(SteppingDrafter):
    def __init__(self, head: MedusaHead, last_layer: int, slots: int) -> None:
        super().__init__(slots)
        self.head = head
        self.taps = [last_layer]
        self.max_depth = len(head.heads)

    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        return steps * seconds_for_weights(self._weights, self.target, rows, verify, layers=0.25)

    @cached_property
    def _weights(self) -> int:
        borrowed = 0 if self.head.vocab_size else count_weights(self.target.model.get_output_embeddings())
        return count_weights(self.head.heads[0]) + borrowed

    def _reach(self, order: Order) -> Sequence[int]:
        rows = zip(order.slots, order.sequences, strict=True)
        return [self.max_depth if len(tokens) - self.starts[slot] > 1 else 0 for slot, tokens in rows]

    def _read_roots(self, order: Order) -> Tensor:
        # The state that gave the root.
        states = self.target.tapped[list(order.slots), [len(tokens) - 2 for tokens in order.sequences]]
        self.states, self.heads_left = states[:, None].to(self.head.anchor), iter(self.head.heads)
        return self._next_logits()

    def _read(self, order: Order, tokens: Tensor, parents: Parents | None) -> Pass:
        return Pass(self._next_logits().expand(-1, tokens.shape[1], -1), None)

    def _next_logits(self) -> Tensor:
        logits = next(self.heads_left)(self.states)
        if self.head.vocab_size is None:
            logits = Borrowed(self.target.model.get_output_embeddings(), self.target)(logits)
        return fit_vocabulary(logits, self.target.vocab_size)
