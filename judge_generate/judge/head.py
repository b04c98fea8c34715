"""`Judge`: a standardised linear head that gives the probability that a mismatch is important."""

import warnings
from os import PathLike
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from ..compat import CausalLM
from ..features import DRAFT_SIGNALS
from ..storage import write_atomically
from .card import write_card
from .config import JudgeConfig, check_threshold
from .files import BUNDLED, CONFIG, WEIGHTS, locate, read_weights
from .identity import ModelIdentity


class Judge(nn.Module):
    """`sigmoid((features - mean) / scale @ weight + bias)`.

    `allow_finetune` lets it judge models of the same shape as its own but with other weights.
    """

    mean: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, config: JudgeConfig, tensors: dict[str, Tensor], allow_finetune: bool = False) -> None:
        super().__init__()
        self.config = config
        self.allow_finetune = allow_finetune
        expected = dict.fromkeys(("mean", "scale", "weight"), (config.width,)) | {"bias": ()}
        found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if found != expected:
            raise ValueError(
                f"These are not this judge's weights: its config needs {expected}, but they hold {found!s:.200}. "
                f"Use the {WEIGHTS} that was saved with the config."
            )
        if not all(tensor.isfinite().all() for tensor in tensors.values()) or not (tensors["scale"] > 0).all():
            raise ValueError("The judge's weights are damaged: all must be finite, and `scale` above 0. Fit it again.")
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().contiguous().clone())

    def forward(self, features: Tensor) -> Tensor:
        """P(important) for each row of `features`. Features that are not finite give 1."""
        mean, scale, weight, bias = (each.to(features) for each in (self.mean, self.scale, self.weight, self.bias))
        logit = (features - mean) / scale @ weight + bias
        return torch.where(logit.isfinite(), logit.sigmoid(), 1.0)

    @property
    def threshold(self) -> float:
        return self.config.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        self.config.threshold = check_threshold(value, "threshold")

    def extra_repr(self) -> str:
        measured = any(entry["threshold"] == self.threshold for entry in self.config.quality)
        cost = "cost on its card" if measured else "cost in quality not measured"
        return f"target={self.config.target.name!r}, threshold={self.threshold:.3g}, {cost}"

    def check_models(self, model: CausalLM, assistant_model: CausalLM) -> None:
        self._check_model("target", self.config.target, ModelIdentity.of(model))
        draft, features = ModelIdentity.of(assistant_model), self.config.features
        if "draft_state" in features:
            self._check_model("draft", self.config.draft, draft)
        elif set(DRAFT_SIGNALS) & set(features) and not (self.allow_finetune or self.config.draft.is_same_model(draft)):
            # Probabilities mean the same whichever draft gives them, unlike hidden states.
            message = f"This judge was made with the draft {self.config.draft}. Its figures may not hold for yours."
            warnings.warn(message, stacklevel=2)

    def _check_model(self, role: str, expected: ModelIdentity, given: ModelIdentity) -> None:
        if expected.shape != given.shape:
            raise ValueError(f"This judge was made for the {role} {expected}, not {given}. Train one for your models.")
        if not self.allow_finetune and not expected.is_same_model(given):
            raise ValueError(
                f"This judge was made for the {role} {expected}. Yours has that shape but other weights. Train a judge "
                "for it or, if it is a fine-tune, load this one with `Judge.from_pretrained(..., allow_finetune=True)` "
                "and measure the quality again."
            )

    def save_pretrained(self, save_directory: str | PathLike[str]) -> None:
        folder = Path(save_directory)
        if (folder / CONFIG).exists() or (folder / WEIGHTS).exists():
            # A model's files have the same names.
            try:
                JudgeConfig.load(folder / CONFIG)
            except (ValueError, FileNotFoundError) as error:
                raise ValueError(
                    f"Saving would overwrite files in {folder} that are no judge's. Choose another folder."
                ) from error
        self.config.save(folder / CONFIG)
        write_atomically(folder / WEIGHTS, safetensors.torch.save(self.state_dict()))
        write_card(self.config, folder)

    @classmethod
    def from_pretrained(
        cls,
        source: str | PathLike[str],
        *,
        allow_finetune: bool = False,
        subfolder: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> "Judge":
        """Load from a folder or a Hub id."""
        config = JudgeConfig.load(locate(source, CONFIG, subfolder, revision=revision, token=token))
        tensors = read_weights(locate(source, WEIGHTS, subfolder, revision=revision, token=token))
        return cls(config, tensors, allow_finetune)

    @classmethod
    def for_model(cls, model: CausalLM, task: str | None = None) -> "Judge":
        """The judge that ships with this package for `model`."""
        identity = ModelIdentity.of(model)
        bundled = [cls.from_pretrained(config.parent) for config in sorted(BUNDLED.glob(f"*/{CONFIG}"))]
        for judge in bundled:
            if judge.config.target.is_same_model(identity) and task in (None, judge.config.training["task"]):
                return judge
        offered = ", ".join(f"{judge.config.target.name} on {judge.config.training['task']}" for judge in bundled)
        raise ValueError(
            f"No judge is bundled for {identity}{f' on {task}' if task else ''}, only for: {offered}. Train one with "
            "AutoJudgeTrainer, or decode losslessly with `judge=Exact()`."
        )
