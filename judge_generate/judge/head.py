"""`Judge`: a standardised linear head that gives the probability that a mismatch is important."""

import hashlib
import os
import shutil
import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch
from huggingface_hub import HfApi
from torch import Tensor, nn

from ..compat import CausalLM
from ..feature_names import DRAFT_SIGNALS
from ..storage import write_atomically
from .card import is_edited, write_card
from .config import JudgeConfig, check_threshold
from .custom_generate import write_custom_generate
from .files import BUNDLED, CARD, CONFIG, WEIGHTS, locate, read_weights
from .hub import open_repository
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

    @property
    def digest(self) -> str:
        """The same for judges that give the same risks."""
        reads = repr((list(self.config.features), sorted(self.config.strict_tokens))).encode()
        return hashlib.sha256(safetensors.torch.save(self.state_dict()) + reads).hexdigest()[:16]

    def extra_repr(self) -> str:
        return f"target={self.config.target.name!r}, threshold={self.threshold:.3g}, {self.config.standing}"

    def check_models(self, model: CausalLM, assistant_model: CausalLM | ModelIdentity) -> None:
        self._check_model("target", self.config.target, ModelIdentity.of(model))
        draft = assistant_model if isinstance(assistant_model, ModelIdentity) else ModelIdentity.of(assistant_model)
        features = self.config.features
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
        self._save(Path(save_directory), self.config, os.fspath(save_directory))

    def _save(self, folder: Path, config: JudgeConfig, source: str) -> None:
        """`source` is what users will load it from."""
        if (folder / CONFIG).exists() or (folder / WEIGHTS).exists():
            # A model's files have the same names.
            try:
                JudgeConfig.load(folder / CONFIG)
            except (ValueError, FileNotFoundError) as error:
                raise ValueError(
                    f"Saving would overwrite files in {source} that are no judge's. Choose another place."
                ) from error
        config.save(folder / CONFIG)
        write_atomically(folder / WEIGHTS, safetensors.torch.save(self.state_dict()))
        write_card(config, folder, source)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str = "Upload a judge",
        target_id: str | None = None,
        draft_id: str | None = None,
        card: str | PathLike[str] | None = None,
    ) -> str:
        """Upload the config, the weights, a card and a `custom_generate` file in one commit. Returns the address.

        Models that were loaded from folders are named without their paths; `target_id` and `draft_id` give their Hub
        ids. `card` is a file to use in place of the generated card, unless it is a generated one itself.
        """
        target, draft = self.config.target.for_sharing(target_id), self.config.draft.for_sharing(draft_id)
        api = HfApi(token=token)
        url, files = open_repository(api, repo_id, "model", private)
        with TemporaryDirectory() as name:
            folder = Path(name)
            for existing in {CONFIG, CARD}.intersection(files):
                shutil.copyfile(api.hf_hub_download(url.repo_id, existing), folder / existing)
            if WEIGHTS in files:
                (folder / WEIGHTS).touch()
            if card is not None and is_edited(Path(card)):
                shutil.copyfile(card, folder / CARD)
            self._save(folder, replace(self.config, target=target, draft=draft), url.repo_id)
            write_custom_generate(folder, url.repo_id)
            api.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message=commit_message)
        return str(url)

    @classmethod
    def from_pretrained(
        cls,
        source: str | PathLike[str],
        *,
        allow_finetune: bool = False,
        subfolder: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | PathLike[str] | None = None,
        local_files_only: bool = False,
    ) -> "Judge":
        """Load from a folder or a Hub id."""
        options = {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        config = JudgeConfig.load(locate(source, CONFIG, subfolder, "judge", **options))
        return cls(config, read_weights(locate(source, WEIGHTS, subfolder, "judge", **options)), allow_finetune)

    @classmethod
    def for_model(cls, model: CausalLM, task: str | None = None) -> "Judge":
        """The judge that ships with this package for `model`. Of several, the safest across tasks.

        With a `task`, one that was made for it alone comes first, then those trained on it, then those measured on it.
        """
        identity = ModelIdentity.of(model)
        bundled = [cls.from_pretrained(config.parent) for config in sorted(BUNDLED.glob(f"*/{CONFIG}"))]

        def is_trained_on_task(config: JudgeConfig) -> bool:
            return task in config.training["task"].split(" + ")

        def knows_task(config: JudgeConfig) -> bool:
            return is_trained_on_task(config) or task in (None, *(each["rows"] for each in config.measured))

        def preference(judge: "Judge") -> tuple[bool, bool, float]:
            worst_drop = max((each["drop"] for each in judge.config.measured), default=1.0)
            return judge.config.training["task"] != task, not is_trained_on_task(judge.config), worst_drop

        if found := [
            each for each in bundled if each.config.target.is_same_model(identity) and knows_task(each.config)
        ]:
            return min(found, key=preference)
        offered = ", ".join(f"{judge.config.target.name} on {judge.config.training['task']}" for judge in bundled)
        raise ValueError(
            f"No judge is bundled for {identity}{f' on {task}' if task else ''}, only for: {offered}. Train one with "
            "AutoJudgeTrainer, or decode losslessly with `judge=Exact()`."
        )
