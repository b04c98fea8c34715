"""Leaves the cache, and finds the hidden states, as plain `generate` would have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .. import compat
from ..compat import CausalLM


@dataclass
class Replay:
    """Has the stock model read the columns that `cache` lacks, such as the padding after a row's end."""

    model: CausalLM
    cache: Any
    tokens: Tensor  # the last columns of `mask`
    mask: Tensor
    chunk_size: int

    def fill_cache(self) -> Any:
        self._read(states=False)
        return self.cache

    def hidden_states(self, new_tokens: int) -> Any:
        """Every layer's states, for the prompt and then for each new token but the last."""
        layers = [torch.cat(chunks, dim=1) for chunks in zip(*self._read(states=True), strict=True)]
        widths = [self.tokens.shape[1] - new_tokens + 1, *[1] * (new_tokens - 1)]
        return tuple(zip(*(layer.split(widths, dim=1) for layer in layers), strict=True))

    @torch.no_grad()
    def _read(self, states: bool) -> list[Any]:
        mask = self.mask.to(self.tokens.device, torch.long)
        positions = (mask.cumsum(-1) - 1).masked_fill(mask == 0, 0)
        first = mask.shape[1] - self.tokens.shape[1]
        hidden_states = []
        for start in range(first, mask.shape[1], self.chunk_size):
            end = start + self.chunk_size
            inputs = {"input_ids": self.tokens[:, start - first : end - first], "attention_mask": mask[:, :end]}
            optional: dict[str, Any] = {"position_ids": positions[:, start:end], "logits_to_keep": 1}
            inputs |= {name: value for name, value in optional.items() if compat.accepts(self.model, name)}
            output = self.model(**inputs, cache=self.cache, use_cache=True, output_hidden_states=states)
            hidden_states.append(output.hidden_states)
        return hidden_states


class DeferredCache(DynamicCache):
    """Turns into the cache that `complete` returns when first used. Most callers want only the text."""

    def __init__(self, complete: Callable[[], DynamicCache]) -> None:
        self.complete = complete

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._resolve(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._resolve().__reduce_ex__(protocol)

    def _resolve(self) -> Any:
        cache: Any = self.complete()
        del self.complete
        self.__dict__, self.__class__ = vars(cache) | vars(self), cache.__class__
        return self
