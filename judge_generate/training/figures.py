"""How well a predictor of importance does on labels."""

from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from ..evaluation.intervals import bootstrap

RESAMPLES = 300


def threshold_at_recall(risks: np.ndarray, important: np.ndarray, recall: float) -> float:
    """The loosest threshold that rejects at least `recall` of the important mismatches."""
    ordered = np.sort(risks[important])[::-1]
    return float(ordered[int(np.ceil(recall * len(ordered))) - 1])


def figures(risks: np.ndarray, important: np.ndarray, prompt_ids: np.ndarray, kept: int) -> dict[str, Any]:
    """`recall` is that with the `kept` safest mismatches kept. The interval resamples prompts."""
    prompts, prompt_index = np.unique(prompt_ids, return_inverse=True)

    def resampled_auc(draw: np.ndarray) -> float:
        weights = np.bincount(draw, minlength=len(prompts))[prompt_index]
        drawn = important[weights > 0]
        return roc_auc_score(important, risks, sample_weight=weights) if drawn.any() and not drawn.all() else np.nan

    return {
        "auc": float(roc_auc_score(important, risks)),
        "auc_interval": list(bootstrap(resampled_auc, len(prompts), RESAMPLES)),
        "kept_at_90_recall": float((risks < threshold_at_recall(risks, important, 0.9)).mean()),
        "recall": float(1 - important[np.argsort(risks)[:kept]].sum() / important.sum()),
    }
