"""Rules that decide which mismatches stay."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor

from ..features import Mismatches


class Rule(ABC):
    """Scores each mismatch with a risk of 0 or more. It stays when `risk < threshold`, so 0 is lossless."""

    threshold: float
    reads: Collection[str] = ()  # feature names; hidden states are computed only when named here
    strict_tokens: Collection[int] = ()  # never judged, whichever model proposed them

    @abstractmethod
    def risk(self, mismatches: Mismatches) -> Tensor: ...


class Exact(Rule):
    """Keeps no mismatch: lossless speculative decoding."""

    threshold = 0.0

    def risk(self, mismatches: Mismatches) -> Tensor:
        return torch.full(mismatches.tokens.shape, torch.inf)

    def __repr__(self) -> str:
        return "Exact()"
