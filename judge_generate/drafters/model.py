"""Drafts greedily with a small causal LM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.candidate_generator import CandidateGenerator

from .. import compat
from ..acceptance.verify import Draft
from ..compat import CausalLM
from ..runtime.choose import draft_runner
from ..runtime.runner import shared_length


def check_pair(model: CausalLM, assistant_model: CausalLM) -> None:
    if not hasattr(assistant_model, "generate"):
        raise ValueError(
            "A judge needs a draft to judge. Pass `assistant_model=`, a loaded small model with the target's "
            f"tokenizer; got {type(assistant_model).__name__}."
        )
    target_size, draft_size = (compat.text_config(each).vocab_size for each in (model, assistant_model))
    if target_size != draft_size:
        raise ValueError(
            f"`assistant_model` has a vocabulary of {draft_size} tokens and the target has {target_size}. Different "
            "vocabularies are not supported with a judge yet: choose a draft with the target's."
        )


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

    def propose(self, sequences: Sequence[list[int]], windows: Sequence[int], states: bool = False) -> Draft:
        """Draft `windows[i]` tokens after `sequences[i]`, whose slot is `i`."""
        # Past the draft's context, the target goes on alone.
        room = max(0, self.context - max(map(len, sequences)))
        counts = [min(window, room) for window in windows]
        if not any(counts):
            return Draft(torch.empty(len(sequences), 0, dtype=torch.long), counts)

        step = self.runner.feed(self._unread_tails(sequences), keep=1)
        logits, tokens, read_states = [], [], []
        for remaining in reversed(range(max(counts))):
            logits.append(step.logits)
            tokens.append(step.logits.argmax(-1))
            # The last token is read only for its state.
            if remaining or states:
                step = self.runner.feed(tokens[-1], states=states)
                if step.states is not None:
                    read_states.append(step.states)
        return Draft(torch.cat(tokens, 1), counts, torch.cat(logits, 1), torch.cat(read_states, 1) if states else None)

    def _unread_tails(self, sequences: Sequence[list[int]]) -> Tensor:
        # A wholly accepted window leaves two tokens unread. Reading two in every row saves those rows a pass.
        behind = [len(tokens) - length for tokens, length in zip(sequences, self.runner.lengths, strict=False)]
        tail = 2 if 2 in behind and min(map(len, sequences)) > 1 else 1
        for slot, tokens in enumerate(sequences):
            self.runner.hold(slot, tokens, len(tokens) - tail)
        return torch.tensor([tokens[-tail:] for tokens in sequences])

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Any, Any]:
        if len(input_ids) != 1:
            raise ValueError("`get_candidates` takes one row. Use `propose` for several.")
        tokens = input_ids[0].tolist()
        self.runner.truncate(0, shared_length(tokens, self._last_candidates))
        draft = self.propose([tokens], [self.num_assistant_tokens])
        self._last_candidates = tokens + draft.tokens[0].tolist()
        return input_ids.new_tensor([self._last_candidates]), draft.logits
