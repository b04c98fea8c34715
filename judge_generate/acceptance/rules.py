"""Rules that decide which mismatches stay, and need no training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..features import Mismatches


def check_bound(bound: Any, name: str) -> float:
    if isinstance(bound, bool) or not isinstance(bound, Real) or math.isnan(bound) or bound < 0:
        raise ValueError(f"`{name}` must be a number, 0 (lossless) or more. Got {bound!r}.")
    return float(bound)


class Rule(ABC):
    """Scores each mismatch with a risk of 0 or more. It stays when `risk < threshold`, so 0 is lossless."""

    threshold: float
    reads: Collection[str] = ()  # feature names; hidden states are computed only when named here
    strict_tokens: Collection[int] = ()  # never judged, whichever model proposed them

    @abstractmethod
    def risk(self, mismatches: Mismatches) -> Tensor:
        """One number for each mismatch."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.threshold:g})"


class Exact(Rule):
    """Keeps no mismatch: lossless speculative decoding."""

    threshold = 0.0

    def risk(self, mismatches: Mismatches) -> Tensor:
        return torch.full(mismatches.tokens.shape, torch.inf)

    def __repr__(self) -> str:
        return "Exact()"


class TopK(Rule):
    """Keeps a draft token that is among the target's `k` likeliest."""

    def __init__(self, k: int) -> None:
        self.threshold = check_bound(k, "k")
        if k < 1 or not self.threshold.is_integer():
            raise ValueError(f"`k` must be a positive integer, got {k!r}.")

    def risk(self, mismatches: Mismatches) -> Tensor:
        # Ties count against the token, so that TopK(1) keeps none in greedy decoding.
        return (mismatches.target_log_probs >= mismatches.target_log_prob[:, None]).sum(-1) - 1


class Margin(Rule):
    """Keeps a draft token that the target finds less than `nats` less likely than its own."""

    def __init__(self, nats: float) -> None:
        self.threshold = check_bound(nats, "nats")

    def risk(self, mismatches: Mismatches) -> Tensor:
        return mismatches.margin


class Divergence(Rule):
    """Keeps a mismatch where KL(target || draft) is under `kl` (JuDi, arXiv 2601.04766)."""

    reads = ("kl",)

    def __init__(self, kl: float) -> None:
        self.threshold = check_bound(kl, "kl")

    def risk(self, mismatches: Mismatches) -> Tensor:
        return mismatches.kl
