"""What a judge's head reads. Mining and decoding both go through `Mismatches.features`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass
class Mismatches:
    """Draft tokens that the target would not have chosen, one a row.

    Logits are those that *predict* the token. States are the final hidden states *at* the token, after the model
    has read it, so they come from one position later.
    """

    tokens: Tensor
    target_logits: Tensor
    draft_logits: Tensor | None = None
    target_state: Tensor | None = None
    draft_state: Tensor | None = None

    def features(self, names: Sequence[str]) -> Tensor:
        """The named features side by side, as float32 `[mismatches, width]`."""
        return torch.column_stack([getattr(self, name).float() for name in names])

    @cached_property
    def target_log_probs(self) -> Tensor:
        return self.target_logits.float().log_softmax(-1)

    @cached_property
    def draft_log_probs(self) -> Tensor:
        if self.draft_logits is None:
            raise ValueError("This rule reads the draft's logits, and copied tokens have none. Use a draft model.")
        return self.draft_logits.float().log_softmax(-1)

    @cached_property
    def target_log_prob(self) -> Tensor:
        """Of the draft's token."""
        return self._at_token(self.target_log_probs)

    @property
    def margin(self) -> Tensor:
        """Nats by which the target prefers its own token."""
        return self.target_log_probs.amax(-1) - self.target_log_prob

    @property
    def rank(self) -> Tensor:
        """Log of the token's rank under the target, where the target's own choice has rank 1."""
        return (self.target_log_probs > self.target_log_prob[:, None]).sum(-1).log1p()

    @property
    def entropy(self) -> Tensor:
        return -self._target_mean(self.target_log_probs)

    @property
    def kl(self) -> Tensor:
        """KL(target || draft)."""
        return self._target_mean(self.target_log_probs - self.draft_log_probs)

    @property
    def draft_confidence(self) -> Tensor:
        return self._at_token(self.draft_log_probs).exp()

    @cached_property
    def _target_probs(self) -> Tensor:
        return self.target_log_probs.exp()

    def _target_mean(self, values: Tensor) -> Tensor:
        # Models mask tokens with -inf, and 0 * inf must count as 0.
        return (self._target_probs * values).masked_fill(self._target_probs == 0, 0).sum(-1)

    def _at_token(self, values: Tensor) -> Tensor:
        return values.gather(-1, self.tokens[:, None])[:, 0]
