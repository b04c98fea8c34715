"""Drafts with a small causal LM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.candidate_generator import CandidateGenerator

from .. import compat
from ..acceptance.verify import Draft
from ..compat import CausalLM
from ..runtime.choose import draft_runner
from ..runtime.runner import shared_length


class JudgeCandidateGenerator(CandidateGenerator):
    """Drafts for up to `slots` rows, and keeps their cache from round to round.

    Our loop calls `propose`. `get_candidates` is transformers' interface to the same thing, for one row and
    `num_assistant_tokens` tokens.
    """

    def __init__(self, assistant_model: CausalLM, slots: int = 1, num_assistant_tokens: int = 5) -> None:
        self.runner = draft_runner(assistant_model, slots)
        self.context = compat.context_length(assistant_model)
        self.num_assistant_tokens = num_assistant_tokens
        self._last_candidates: list[int] = []

    def propose(
        self,
        sequences: Sequence[list[int]],
        windows: Sequence[int],
        states: bool = False,
        sampler: Callable[[Tensor], Tensor] | None = None,
    ) -> Draft:
        """Draft `windows[i]` tokens after `sequences[i]`, whose slot is `i`.

        `sampler` turns logits into the probabilities to draw from. Without it, drafting is greedy.
        """
        # Past the draft's context, the target goes on alone.
        too_long = [slot for slot, tokens in enumerate(sequences) if len(tokens) + max(windows) > self.context]
        counts = [0 if slot in too_long else window for slot, window in enumerate(windows)]
        if not any(counts):
            return Draft(torch.empty(len(sequences), 0, dtype=torch.long), counts)
        # Such a row keeps its place in the batch, with a stub of its text.
        sequences = [tokens[:1] if slot in too_long else tokens for slot, tokens in enumerate(sequences)]

        step = self.runner.feed(self._unread_tails(sequences), keep=1)
        logits, probs, tokens, read_states = [], [], [], []
        for remaining in reversed(range(max(counts))):
            logits.append(step.logits[:, 0])
            if sampler is not None:
                probs.append(sampler(logits[-1]))
            tokens.append(probs[-1].multinomial(1)[:, 0] if probs else logits[-1].argmax(-1))
            # The last token is read only for its state.
            if remaining or states:
                step = self.runner.feed(tokens[-1][:, None], states=states)
                if step.states is not None:
                    read_states.append(step.states[:, 0])
        for slot in too_long:
            self.runner.truncate(slot, 0)
        return Draft(torch.stack(tokens, dim=1), counts, _joined(logits), _joined(read_states), _joined(probs))

    def _unread_tails(self, sequences: Sequence[list[int]]) -> Tensor:
        # A wholly accepted window leaves two tokens unread. Reading two in every row saves those rows a pass.
        behind = [len(tokens) - length for tokens, length in zip(sequences, self.runner.lengths, strict=False)]
        tail = 2 if 2 in behind and min(map(len, sequences)) > 1 else 1
        self.runner.hold_all(sequences, unread=tail)
        return torch.tensor([tokens[-tail:] for tokens in sequences])

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Any, Any]:
        if len(input_ids) != 1:
            raise ValueError("`get_candidates` takes one row. Use `propose` for several.")
        tokens = input_ids[0].tolist()
        self.runner.truncate(0, shared_length(tokens, self._last_candidates))
        draft = self.propose([tokens], [self.num_assistant_tokens])
        self._last_candidates = tokens + draft.tokens[0].tolist()
        return input_ids.new_tensor([self._last_candidates]), draft.logits


def _joined(steps: list[Tensor]) -> Tensor | None:
    return torch.stack(steps, dim=1) if steps else None
