"""A judge's `config.json`."""

from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from ..feature_names import check_feature_names
from ..storage import read_versioned, write_versioned
from .calibration import Calibration
from .identity import ModelIdentity

FORMAT, FORMAT_VERSION = "judge_generate judge", 1


def check_threshold(threshold: Any, name: str) -> float:
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise ValueError(f"`{name}` is a probability, from 0 (lossless) to 1. Got {threshold!r}.")
    return float(threshold)


@dataclass
class JudgeConfig:
    """
    Args:
        features: What the head reads, in order.
        threshold: A mismatch is kept when P(important) is below it.
        strict_tokens: Tokens that are always verified strictly, such as the chat format's.
        training: How the head was made, and its held-out figures.
        quality: Measurements on whole responses, each at a threshold of its own.
        calibration: The last search for a threshold that meets a budget.
    """

    target: ModelIdentity
    draft: ModelIdentity
    features: list[str]
    threshold: float
    strict_tokens: list[int] = field(default_factory=list)
    training: dict[str, Any] = field(default_factory=dict)
    quality: list[dict[str, Any]] = field(default_factory=list)
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        check_feature_names(self.features)
        self.threshold = check_threshold(self.threshold, "threshold")

    @property
    def width(self) -> int:
        states = {"target_state": self.target.hidden_size, "draft_state": self.draft.hidden_size}
        return sum(states.get(name, 1) for name in self.features)

    @property
    def standing(self) -> str:
        """What is certified at today's threshold."""
        if self.calibration is None:
            return "never calibrated"
        if self.calibration.certifies(self.threshold):
            return f"certified for {self.calibration.budget} in greedy decoding"
        return "calibrated, but not certified at this threshold" if self.threshold else "lossless"

    @property
    def measured(self) -> list[dict[str, Any]]:
        """The evaluations that tell what today's threshold costs."""
        return [each for each in self.quality if each["threshold"] == self.threshold and not each["scores_too_low"]]

    def record_quality(self, entry: dict[str, Any]) -> None:
        """It takes the place of an earlier run of the same measurement."""
        names = ("rows", "prompts", "threshold", "window", "max_new_tokens")
        self.quality = [each for each in self.quality if any(each[name] != entry[name] for name in names)] + [entry]

    def save(self, path: Path) -> None:
        write_versioned(path, FORMAT, FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "JudgeConfig":
        fields = read_versioned(path, FORMAT, FORMAT_VERSION)
        try:
            for role in ("target", "draft"):
                fields[role] = ModelIdentity(**fields[role])
            if fields.get("calibration") is not None:
                fields["calibration"] = Calibration(**fields["calibration"])
            return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Restore it, or save the judge again.") from error
