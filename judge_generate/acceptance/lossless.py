"""Rejection sampling (Leviathan et al., arXiv 2211.17192), which leaves the target's distribution as it is."""

import torch
from torch import Tensor


def sample_against_draft(target_probs: Tensor, draft_probs: Tensor, drafted: Tensor) -> Tensor:
    """A token for each row, distributed as `target_probs`, that is the `drafted` one as often as can be.

    `drafted` was drawn from `draft_probs`. Where nothing was drafted, those are all zero.
    """
    p, q = (probs.gather(-1, drafted[:, None])[:, 0] for probs in (target_probs, draft_probs))
    accepted = (torch.rand_like(p) * q < p) & (q > 0)
    residual = (target_probs - draft_probs).clamp(min=0)
    # Equal distributions leave no residual.
    residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, target_probs)
    return torch.where(accepted, drafted, residual.multinomial(1)[:, 0])
