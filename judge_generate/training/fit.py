"""Chooses the head's features and regularisation, with every prompt's labels on one side of each split, and fits it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from tqdm.auto import tqdm

from ..feature_names import SIGNALS, STATES, TARGET_SIGNALS
from .figures import figures, threshold_at_recall
from .labels import Labels

CANDIDATES = (SIGNALS, ("target_state",), ("target_state", *SIGNALS), (*STATES, *SIGNALS))
TARGET_ONLY_CANDIDATES = (TARGET_SIGNALS, ("target_state",), ("target_state", *TARGET_SIGNALS))
FOLDS = 5
ENOUGH_HELD_OUT = 10_000  # labels. Further folds would cost as much again, and tell little more.
STATE_CS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1e-1)
WORTH_MORE_FEATURES = 0.005  # in AUC
ROWS_AT_ONCE = 4096  # the scaler copies its input to float64


class Trial(NamedTuple):
    features: Sequence[str]
    state_c: float
    auc: float
    risks: np.ndarray  # of the held-out labels, each from a head that never saw its prompt


@dataclass
class Fit:
    tensors: dict[str, Tensor]
    chosen: Trial
    trials: list[Trial]
    # Of the held-out labels:
    important: np.ndarray
    prompt_ids: np.ndarray
    margins: np.ndarray

    def threshold_at_recall(self, recall: float) -> float:
        return threshold_at_recall(self.chosen.risks, self.important, recall)

    def report(self, threshold: float) -> dict[str, Any]:
        """Held-out figures for the head, beside those of the margin when it keeps as many mismatches."""
        kept = int((self.chosen.risks < threshold).sum())
        predictors = {"head": self.chosen.risks, "margin": self.margins}
        return {
            "threshold": threshold,
            "kept": kept / len(self.important),
            **{name: figures(risks, self.important, self.prompt_ids, kept) for name, risks in predictors.items()},
        }


class Design:
    """One standardised copy of the features serves every fold and penalty. The scaler sees no label."""

    def __init__(self, labels: Labels, names: Sequence[str]) -> None:
        self.matrix = labels.read(names)
        self.is_state = np.repeat([name in STATES for name in names], [labels.widths[name] for name in names])
        self.shrink = np.ones(len(self.is_state), dtype=self.matrix.dtype)
        self.scaler = StandardScaler(copy=False)
        for start in range(0, len(self.matrix), ROWS_AT_ONCE):
            self.scaler.partial_fit(self.matrix[start : start + ROWS_AT_ONCE])
        self.matrix = self.scaler.transform(self.matrix)

    def penalise(self, state_c: float) -> None:
        """A penalty strong enough for thousands of state columns would silence the few signals. Shrinking a column by
        sqrt(C) gives it a C of its own."""
        shrink = np.where(self.is_state, np.sqrt(state_c), 1).astype(self.matrix.dtype)
        self.matrix *= shrink / self.shrink
        self.shrink = shrink


def fit_head(labels: Labels, candidates: Sequence[Sequence[str]], seed: int, disable_tqdm: bool = False) -> Fit:
    """`candidates` go from the cheapest in decoding to the dearest, which has to earn its place."""
    folds = _folds(labels, seed)
    with tqdm(desc="Fitting", total=len(candidates) + 1, unit="head", disable=disable_tqdm) as bar:
        trials = []
        for names in candidates:
            trials.append(_cross_validate(labels, names, folds))
            bar.update()
        best = max(trial.auc for trial in trials)
        chosen = next(trial for trial in trials if trial.auc >= best - WORTH_MORE_FEATURES)
        design = Design(labels, chosen.features)
        design.penalise(chosen.state_c)
        regression = LogisticRegression(max_iter=1000).fit(design.matrix, labels.important)
        bar.update()
    arrays = {
        "mean": design.scaler.mean_,
        "scale": design.scaler.scale_,
        "weight": regression.coef_[0] * design.shrink,
        "bias": regression.intercept_[0],
    }
    tensors, rows = {name: torch.tensor(array) for name, array in arrays.items()}, np.concatenate(folds)
    return Fit(
        tensors, chosen, trials, labels.important[rows], labels.prompt_ids[rows], labels.read(["margin"])[rows, 0]
    )


def _cross_validate(labels: Labels, names: Sequence[str], folds: list[np.ndarray]) -> Trial:
    design, trials = Design(labels, names), []
    regressions = [LogisticRegression(max_iter=1000, warm_start=True) for _ in folds]
    for state_c in STATE_CS if design.is_state.any() else (1.0,):
        design.penalise(state_c)
        risks = []
        for regression, held_out in zip(regressions, folds, strict=True):
            # Weights of zero hold labels out without a copy of the rest.
            weights = np.ones(len(labels.important))
            weights[held_out] = 0
            regression.fit(design.matrix, labels.important, sample_weight=weights)
            risks.append(regression.predict_proba(design.matrix)[held_out, 1])
        auc = roc_auc_score(labels.important[np.concatenate(folds)], np.concatenate(risks))
        trials.append(Trial(names, state_c, float(auc), np.concatenate(risks)))
        # Past the peak, weaker penalties only overfit, and take the longest.
        if auc < max(trial.auc for trial in trials) - WORTH_MORE_FEATURES:
            break
    return max(trials, key=lambda trial: trial.auc)


def _folds(labels: Labels, seed: int) -> list[np.ndarray]:
    """The rows that each holds out."""
    important = labels.important
    prompts_with = [len(set(labels.prompt_ids[important == kind])) for kind in (True, False)]
    if min(prompts_with) >= 2:
        splitter = StratifiedGroupKFold(min(FOLDS, *prompts_with), shuffle=True, random_state=seed)
        folds: list[np.ndarray] = []
        for fitted, held_out in splitter.split(important, important, labels.prompt_ids):
            if len(held_out) and len(set(important[fitted])) == 2:
                folds.append(held_out)
                rows = np.concatenate(folds)
                if len(rows) >= ENOUGH_HELD_OUT and len(set(important[rows])) == 2:
                    break
        if folds and len(set(important[np.concatenate(folds)])) == 2:
            return folds
    raise ValueError(
        "A judge needs both classes of label from several prompts, but {} prompts have an important mismatch and {} an "
        "unimportant one. Give more prompts, and check what decides the labels: the task's answer must be able both to "
        "change and to stay, and a score threshold must lie among the scores.".format(*prompts_with)
    )
