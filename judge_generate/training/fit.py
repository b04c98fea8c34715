"""Fits the head, with every prompt's labels on one side of each split."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from ..evaluation.intervals import bootstrap

FOLDS = 5
STATE_CS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1e-1)


@dataclass
class Labels:
    features: np.ndarray  # [labels, width]
    is_state: np.ndarray  # [width]
    important: np.ndarray
    prompt_ids: np.ndarray
    margins: np.ndarray


@dataclass
class Fit:
    labels: Labels
    tensors: dict[str, Tensor]
    state_c: float
    held_out: np.ndarray  # each label's P(important), from a head that never saw its prompt

    def threshold_at_recall(self, recall: float) -> float:
        return _threshold_at_recall(self.held_out, self.labels.important, recall)

    def report(self, threshold: float) -> dict[str, Any]:
        """Held-out figures for the head, beside those of the margin when it keeps as many mismatches."""
        kept = int((self.held_out < threshold).sum())
        figures = {
            name: self._figures(scores, kept)
            for name, scores in (("head", self.held_out), ("margin", self.labels.margins))
        }
        return {"threshold": threshold, "kept": kept / len(self.held_out), **figures}

    def _figures(self, scores: np.ndarray, kept: int) -> dict[str, Any]:
        important = self.labels.important
        prompts, prompt_index = np.unique(self.labels.prompt_ids, return_inverse=True)

        def resampled_auc(draw: np.ndarray) -> float:
            weights = np.bincount(draw, minlength=len(prompts))[prompt_index]
            has_both = len(set(important[weights > 0])) == 2
            return roc_auc_score(important, scores, sample_weight=weights) if has_both else np.nan

        return {
            "auc": float(roc_auc_score(important, scores)),
            "auc_interval": list(bootstrap(resampled_auc, len(prompts), resamples=300)),
            "kept_at_90_recall": float((scores < _threshold_at_recall(scores, important, 0.9)).mean()),
            "recall": float(1 - important[np.argsort(scores)[:kept]].sum() / important.sum()),
        }


def fit_head(labels: Labels, seed: int) -> Fit:
    """Choose the regularisation by held-out AUC, then fit on all labels."""
    folds = _folds(labels, seed)
    held_out = {}
    for state_c in STATE_CS if labels.is_state.any() else (1.0,):
        scores = held_out[state_c] = np.empty(len(labels.important))
        for train, test in folds:
            scaler, regression = _fit(labels, train, state_c)
            scores[test] = regression.predict_proba(scaler.transform(labels.features[test]))[:, 1]
    best = max(held_out, key=lambda state_c: roc_auc_score(labels.important, held_out[state_c]))
    scaler, regression = _fit(labels, np.arange(len(labels.important)), best)
    arrays = {
        "mean": scaler.mean_,
        "scale": scaler.scale_,
        "weight": regression.coef_[0],
        "bias": regression.intercept_[0],
    }
    return Fit(labels, {name: torch.tensor(array) for name, array in arrays.items()}, best, held_out[best])


def _folds(labels: Labels, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    prompts_with = [len(set(labels.prompt_ids[labels.important == kind])) for kind in (True, False)]
    if min(prompts_with) >= 2:
        splitter = StratifiedGroupKFold(min(FOLDS, *prompts_with), shuffle=True, random_state=seed)
        folds = [fold for fold in splitter.split(labels.features, labels.important, labels.prompt_ids) if len(fold[1])]
        if all(len(set(labels.important[train])) == 2 for train, _ in folds):
            return folds
    raise ValueError(
        "A judge needs both classes of label from several prompts, but {} prompts have an important mismatch and {} an "
        "unimportant one. Mine more prompts, and check that the task's answer can both change and stay.".format(
            *prompts_with
        )
    )


def _fit(labels: Labels, rows: np.ndarray, state_c: float) -> tuple[StandardScaler, LogisticRegression]:
    scaler = StandardScaler()
    standardised = scaler.fit_transform(labels.features[rows])
    # A penalty strong enough for thousands of state columns would silence the few signals. Shrinking a column by
    # sqrt(C) gives it a C of its own.
    shrink = np.where(labels.is_state, np.sqrt(state_c), 1).astype(standardised.dtype)
    standardised *= shrink
    regression = LogisticRegression(max_iter=1000).fit(standardised, labels.important[rows])
    regression.coef_ *= shrink
    return scaler, regression


def _threshold_at_recall(scores: np.ndarray, important: np.ndarray, recall: float) -> float:
    """The loosest threshold that rejects at least `recall` of the important mismatches."""
    ordered = np.sort(scores[important])[::-1]
    return float(ordered[int(np.ceil(recall * len(ordered))) - 1])
