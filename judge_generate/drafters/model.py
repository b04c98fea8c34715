"""Drafts with a small causal LM."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from transformers.generation.candidate_generator import CandidateGenerator

from .. import compat
from ..compat import CausalLM
from ..runtime.choose import draft_runner, exact_runner
from ..runtime.costs import PassCosts, pass_costs
from ..runtime.forks import disagreements
from ..runtime.masks import Parents
from ..runtime.runner import Pass, shared_length
from .base import Order
from .cached import CachedDrafter

TYPICAL_STEP = 0.06  # of the target's pass, for a draft too small to time


class JudgeCandidateGenerator(CachedDrafter, CandidateGenerator):
    """Our loop calls `propose`. `get_candidates` is transformers' interface to it, for a chain in one row."""

    goes_on_anywhere = True

    def __init__(
        self, assistant_model: CausalLM, slots: int = 1, num_assistant_tokens: int = 5, exact: bool = False
    ) -> None:
        self.make_runner = exact_runner if exact else draft_runner
        super().__init__(self.make_runner(assistant_model, slots), compat.context_length(assistant_model))
        self.num_assistant_tokens = num_assistant_tokens
        self.language_model = self.runner
        self._last_candidates: list[int] = []

    @cached_property
    def costs(self) -> PassCosts | None:
        return pass_costs(self.runner, lambda: self.make_runner(self.runner.model, 1))

    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        return steps * (self.costs(rows) if self.costs else TYPICAL_STEP * verify(rows))

    def prefers_trees(self, samples: bool) -> bool:
        """A sampled chain is accepted more often, and a tree makes the host wait for each step on a GPU."""
        is_offloaded = any(weight.is_meta for weight in self.target.model.parameters())
        return not samples and (self.runner.device.type == "cpu" or is_offloaded)

    def disagreements(self, slot: int, text: list[int], start: int) -> Iterator[tuple[int, int]]:
        return disagreements(self.runner, slot, text, start)

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Any, Any]:
        if len(input_ids) != 1:
            raise ValueError("`get_candidates` takes one row. Use `propose` for several.")
        tokens, depth = input_ids[0].tolist(), [self.num_assistant_tokens]
        self.truncate(0, shared_length(tokens, self._last_candidates))
        draft = self.propose(Order([tokens], depth, depth, logits=True))
        self._last_candidates = tokens + draft.tokens[0].tolist()
        return input_ids.new_tensor([self._last_candidates]), draft.logits

    def _read(self, order: Order, tokens: Tensor, parents: Parents | None) -> Pass:
        return self.runner.feed(tokens, order.first_slot, parents=parents, states=order.states)
