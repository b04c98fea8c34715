"""Recognises a model by its shape and a few of its weights, whatever its name, dtype or kernels."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..compat import CausalLM

SAMPLES = 32  # from each of four weights
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
TOLERANCE = 0.005  # relative; covers rounding to bfloat16 and to float16 together


@dataclass(frozen=True)
class ModelIdentity:
    name: str  # for people only
    model_type: str
    hidden_size: int
    num_layers: int
    vocab_size: int
    fingerprint: list[float]

    @classmethod
    def of(cls, model: CausalLM) -> "ModelIdentity":
        # Quantisers and optimize() leave embeddings and norms alone.
        norms = [module for module in model.modules() if _is_norm(module)]
        sampled = [model.get_input_embeddings(), *norms[:1], *norms[len(norms) // 2 :][:1], *norms[-1:]]
        unweighed = cls.of_config(model.name_or_path, compat.text_config(model))
        return replace(unweighed, fingerprint=fingerprint_of(map(_weight, sampled)))

    @classmethod
    def of_config(cls, name: str, config: Any) -> "ModelIdentity":
        """Its shape alone."""
        sizes = config.hidden_size, config.num_hidden_layers, config.vocab_size
        return cls(full_name(name), config.model_type, *sizes, [])

    @property
    def hub_id(self) -> str | None:
        return self.name if HUB_ID.fullmatch(self.name) else None

    @property
    def shape(self) -> str:
        return f"{self.model_type}, {self.num_layers} layers of {self.hidden_size}, {self.vocab_size} tokens"

    def for_sharing(self, hub_id: str | None) -> "ModelIdentity":
        """Without the path of a folder, which may tell who and where its owner is."""
        if hub_id is not None and not HUB_ID.fullmatch(hub_id):
            raise ValueError(f"{hub_id!r} is not a Hub id, such as org/name.")
        # Windows paths split at either slash.
        return replace(self, name=hub_id or self.hub_id or f"./{PureWindowsPath(self.name).name or 'model'}")

    def is_same_model(self, other: "ModelIdentity") -> bool:
        return self.shape == other.shape and _is_close(self.fingerprint, other.fingerprint)

    def has_its_norms(self, model: nn.Module, only_the_last: bool) -> bool:
        """For another engine's copy of the model, which orders its layers in its own way and shards its embedding."""
        found = [fingerprint_of([_weight(each)]) for each in model.modules() if _is_norm(each)]
        sampled = [self.fingerprint[start : start + SAMPLES] for start in range(SAMPLES, 4 * SAMPLES, SAMPLES)]
        return all(any(_is_close(own, each) for each in found) for own in sampled[-1 if only_the_last else 0 :])

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed model'} ({self.shape})"


def full_name(name_or_path: str) -> str:
    """A folder is named in full, so that it cannot be taken for a Hub id."""
    return os.path.abspath(name_or_path) if os.path.isdir(name_or_path) else name_or_path


def fingerprint_of(weights: Iterable[Tensor]) -> list[float]:
    # An odd stride visits many columns of a matrix, not one.
    samples = (each.detach().flatten()[:: each.numel() // SAMPLES | 1][:SAMPLES] for each in weights)
    return [float(f"{value:.6g}") for each in samples for value in each.float().tolist()]


def _is_close(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and torch.allclose(torch.tensor(first), torch.tensor(second), TOLERANCE, 1e-7)


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and isinstance(getattr(module, "weight", None), Tensor)


def _weight(module: nn.Module) -> Tensor:
    if not module.get_parameter("weight").is_meta:
        return module.get_parameter("weight")
    from accelerate.utils import align_module_device  # only accelerate offloads weights

    with align_module_device(module, "cpu"):
        return module.get_parameter("weight").detach()
