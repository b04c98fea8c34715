"""What drafting heads share: their files, and the target's layers that they borrow."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from .. import compat
from ..compat import CausalLM
from ..judge.files import CONFIG, WEIGHTS, locate, read_weights
from ..judge.identity import ModelIdentity, fingerprint_of, full_name
from ..runtime.costs import PassCosts
from ..runtime.torch_runner import TorchRunner
from ..storage import read_json, write_atomically, write_json
from .base import Drafter
from .pairs import MAX_PADDING

Weights = dict[str, Tensor]
MAX_SHARE = 0.15  # of the target's pass. Only a toy's head is dearer.


class Head(nn.Module):
    """Drafts from a target's hidden states. Move it to the target's device, and pass it as `assistant_model=`."""

    kind: ClassVar[str]
    weight_files: ClassVar[Sequence[str]] = (WEIGHTS, "pytorch_model.bin")
    anchor: Tensor
    target_hidden_size: int
    vocab_size: int | None  # None if it borrows the target's output layer

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        self.name_or_path = ""
        # Packed layers have no parameter to tell where they are.
        self.register_buffer("anchor", torch.empty(0, device="cpu"), persistent=False)

    @classmethod
    def from_pretrained(
        cls,
        source: str | PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        subfolder: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | PathLike[str] | None = None,
        local_files_only: bool = False,
        **overrides: Any,
    ) -> Self:
        """Load from a folder or a Hub id, in the checkpoint's `dtype` by default."""
        options = {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}

        def find(name: str) -> Path:
            return locate(source, name, subfolder, "head", **options)

        settings, weights = read_json(find(CONFIG)), cls._read_weights(source, find)
        if unknown := overrides.keys() - cls._overridable():
            raise ValueError(f"{cls.__name__}.from_pretrained has no argument `{min(unknown)}`. Leave it out.")
        try:
            dtype = dtype or next(each.dtype for each in weights.values() if each.is_floating_point())
            weights = {name: each.to(dtype) if each.is_floating_point() else each for name, each in weights.items()}
            head = cls._from_checkpoint(settings | overrides, weights)
        except (KeyError, TypeError, RuntimeError, StopIteration) as error:
            raise ValueError(
                f"{source} is not in a layout that {cls.__name__} reads. Check that it is that kind of head, and see "
                f"docs/drafters.md for the layouts. The cause: {error!r:.400}"
            ) from error
        head.name_or_path, head.anchor = full_name(str(source)), head.anchor.to(dtype)
        return head.eval()

    def save_pretrained(self, save_directory: str | PathLike[str]) -> None:
        weights = {name: each.contiguous() for name, each in self._checkpoint().items()}
        write_json(Path(save_directory, CONFIG), self.settings, indent=1)
        write_atomically(Path(save_directory, WEIGHTS), safetensors.torch.save(weights))

    @cached_property
    def identity(self) -> ModelIdentity:
        first = [each for each in self.state_dict().values() if each.is_floating_point()][:4]
        sizes = self.target_hidden_size, 0, self.vocab_size or 0
        return ModelIdentity(self.name_or_path, self.kind, *sizes, fingerprint_of(first))

    def check_target(self, model: CausalLM) -> None:
        config = compat.text_config(model)
        vocab_size = self.vocab_size or config.vocab_size
        if config.hidden_size != self.target_hidden_size or abs(config.vocab_size - vocab_size) > MAX_PADDING:
            raise ValueError(
                f"This {type(self).__name__} was made for a target with states of {self.target_hidden_size} and "
                f"{vocab_size} tokens, but yours has {config.hidden_size} and {config.vocab_size}. Use the head that "
                "was trained for your model."
            )

    def drafter(self, model: CausalLM, slots: int) -> Drafter:
        raise NotImplementedError

    @classmethod
    def _from_checkpoint(cls, settings: dict[str, Any], weights: Weights) -> Self:
        raise NotImplementedError

    def _checkpoint(self) -> Weights:
        return self.state_dict()

    @classmethod
    def _overridable(cls) -> set[str]:
        return set()

    @classmethod
    def _is_own(cls, name: str) -> bool:
        """Whether a sharded checkpoint's weight is the head's."""
        return True

    @classmethod
    def _read_weights(cls, source: object, find: Callable[[str], Path]) -> Weights:
        for name in cls.weight_files:
            with suppress(FileNotFoundError):
                return _read_file(find(name))
        for name in Head.weight_files:
            try:
                shards = read_json(find(f"{name}.index.json"))["weight_map"]
            except FileNotFoundError:
                continue
            files = (_read_file(find(file)) for file in {file for key, file in shards.items() if cls._is_own(key)})
            return {key: weight for file in files for key, weight in file.items() if cls._is_own(key)}
        raise FileNotFoundError(f"{source} has none of {', '.join(cls.weight_files)}. Give the head's own folder.")


def _read_file(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return read_weights(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is cut short, or holds more than tensors. Fetch it again.") from error


class Borrowed:
    """A layer of the target's, for a caller with another device or dtype. It stays out of the caller's modules."""

    def __init__(self, layer: nn.Module, target: TorchRunner) -> None:
        self.layer = layer
        self.weight = torch.empty(0, device=target.device, dtype=target.dtype)  # asking a packed layer would unpack it

    def __call__(self, inputs: Tensor) -> Tensor:
        dtype = self.weight.dtype if inputs.is_floating_point() else None
        return self.layer(inputs.to(self.weight.device, dtype)).to(inputs.device)


def seconds_for_weights(weights: int, target: TorchRunner, tokens: int, verify: PassCosts, layers: float = 2) -> float:
    """An estimate for a step that reads so many weights, from the target's pass.

    On a GPU, launching its kernels takes as long as some of the target's `layers`, however few the weights.
    """
    share = weights / target.weights
    if not target.is_compute_bound:
        share = max(share, layers / compat.text_config(target.model).num_hidden_layers)
    return min(share, MAX_SHARE) * float(verify(tokens))
