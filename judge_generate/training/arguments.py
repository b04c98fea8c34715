"""Settings for the trainers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from os import PathLike

from ..feature_names import check_feature_names


@dataclass
class JudgeTrainingArguments:
    """
    Args:
        output_dir: Holds the labels, their features and the judge. A run resumes from it.
        max_new_tokens: The longest response, with or without a swapped token.
        suffix_length: How many later tokens a SelfJudge score reads.
        batch_size: Prompts decoded side by side. Each needs a cache of its own.
        skip_wrong_answers: AutoJudge mines only prompts that the target gets right, so that "important" means harmful.
        skip_longer_than: Mine only responses of at most this many tokens.
        threshold_prompts: How many prompts with a task AutoJudge labels, to set SelfJudge's score threshold.
        unimportant_share: Without such prompts, the share of SelfJudge's scores that count as unimportant.
        score_threshold: SelfJudge's scores above it count as unimportant. It takes the place of both rules above.
        features: What the head reads, from `judge_generate.features.FEATURES`. None leaves it to cross-validation.
        recall: The share of held-out important mismatches that the first threshold rejects.
        seed: Decides which prompts share a cross-validation fold.
        allow_unsandboxed_code: Where there is no sandbox, run generated code with all of the user's rights.
        dataset_names: What the card says about the data. Hub ids become tags.
    """

    output_dir: str | PathLike[str]
    max_new_tokens: int = 256
    suffix_length: int = 20
    batch_size: int = 6
    skip_wrong_answers: bool = False
    skip_longer_than: int | None = None
    threshold_prompts: int = 100
    unimportant_share: float = 0.25
    score_threshold: float | None = None
    features: Sequence[str] | None = None
    recall: float = 0.9
    seed: int = 0
    allow_unsandboxed_code: bool = False
    dataset_names: Sequence[str] = ()
    disable_tqdm: bool = False

    def __post_init__(self) -> None:
        least = {"max_new_tokens": 1, "suffix_length": 1, "batch_size": 1, "threshold_prompts": 0, "seed": 0}
        for name, bound in (least | ({} if self.skip_longer_than is None else {"skip_longer_than": 1})).items():
            if type(value := getattr(self, name)) is not int or value < bound:
                raise ValueError(f"`{name}` must be an integer of at least {bound}, got {value!r}.")
        for name in ("skip_wrong_answers", "allow_unsandboxed_code"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"`{name}` must be True or False, got {value!r}.")
        if not (_is_number(self.recall) and 0 < self.recall <= 1):
            raise ValueError(f"`recall` must be above 0 and at most 1, got {self.recall!r}.")
        if not (_is_number(self.unimportant_share) and 0 < self.unimportant_share < 1):
            raise ValueError(f"`unimportant_share` must lie between 0 and 1, got {self.unimportant_share!r}.")
        if not (self.score_threshold is None or _is_number(self.score_threshold)):
            raise ValueError(f"`score_threshold` must be a finite number, got {self.score_threshold!r}.")
        if self.features is not None:
            check_feature_names(self.features)
        if isinstance(self.dataset_names, str):
            self.dataset_names = [self.dataset_names]

    def refuse(self, names: Sequence[str], reason: str) -> None:
        """Raises if any of them has been set."""
        for field in fields(self):
            if field.name in names and getattr(self, field.name) != field.default:
                raise ValueError(f"`{field.name}` would have no effect {reason}. Leave it out.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
