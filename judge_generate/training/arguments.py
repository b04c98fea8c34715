"""Settings for the trainers."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

from ..features import DEFAULT_FEATURES, check_feature_names


@dataclass
class JudgeTrainingArguments:
    """
    Args:
        output_dir: Holds the labels, their features and the judge. A run resumes from it.
        max_new_tokens: The longest response, with or without a swapped token.
        suffix_length: How many later tokens a SelfJudge score reads. It is no part of AutoJudge.
        batch_size: Prompts decoded side by side. Each needs a cache of its own.
        skip_wrong_answers: Mine only prompts that the target gets right, so that "important" means harmful.
        skip_longer_than: Mine only responses of at most this many tokens. The cost grows with the length squared.
        features: What the head reads, from `judge_generate.features.FEATURES`.
        recall: The share of held-out important mismatches that the first threshold rejects.
        seed: Decides which prompts share a cross-validation fold.
    """

    output_dir: str | PathLike[str]
    max_new_tokens: int = 256
    suffix_length: int = 20
    batch_size: int = 6
    skip_wrong_answers: bool = False
    skip_longer_than: int | None = None
    features: Sequence[str] = DEFAULT_FEATURES
    recall: float = 0.9
    seed: int = 0
    disable_tqdm: bool = False

    def __post_init__(self) -> None:
        optional = () if self.skip_longer_than is None else ("skip_longer_than",)
        for name in ("max_new_tokens", "suffix_length", "batch_size", *optional):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"`{name}` must be a positive integer, got {value!r}.")
        if not 0 < self.recall <= 1:
            raise ValueError(f"`recall` must be above 0 and at most 1, got {self.recall!r}.")
        check_feature_names(self.features)
