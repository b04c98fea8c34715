import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tiny import random_judge

from judge_generate import Judge
from judge_generate.evaluation.intervals import paired_drop
from judge_generate.features import SIGNALS
from judge_generate.training.fit import Labels, fit_head


def test_the_head_is_a_standardised_logistic_regression(pair):
    random = np.random.default_rng(0)
    features = random.normal(3, 2, (400, 5))
    important = features[:, 1] + random.normal(size=400) > 4
    fit = fit_head(Labels(features, np.ones(5, bool), important, np.arange(400) // 10, features[:, 0]), seed=0)
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=fit.state_c, tol=1e-8)).fit(features, important)
    judge = Judge(random_judge(*pair, SIGNALS).config, fit.tensors)
    np.testing.assert_allclose(judge(torch.tensor(features)), oracle.predict_proba(features)[:, 1], atol=5e-3)

    report = fit.report(fit.threshold_at_recall(0.9))
    assert report["head"]["auc_interval"][0] > 0.85 and report["margin"]["auc"] < 0.6
    assert 0.9 <= report["head"]["recall"] < 0.91
    assert report["kept"] == report["head"]["kept_at_90_recall"] > report["margin"]["kept_at_90_recall"]


def test_held_out_scores_learn_nothing_from_a_labels_own_prompt():
    # The features give away the prompt, and the prompt decides the label: a split by label would score 1.
    random = np.random.default_rng(0)
    prompt_ids = np.arange(400) // 8
    features = random.normal(size=(50, 100))[prompt_ids]
    fit = fit_head(Labels(features, np.ones(100, bool), prompt_ids % 2 == 0, prompt_ids, features[:, 0]), seed=0)
    assert fit.report(0.5)["head"]["auc"] < 0.75


@pytest.mark.parametrize(("lost", "gained", "prompts"), [(0.1, 0.07, 100), (0.02, 0, 40), (0.3, 0.05, 60)])
def test_the_paired_interval_covers_the_true_drop(lost, gained, prompts):
    draws = np.random.default_rng(0).choice(3, (1000, prompts), p=[lost, gained, 1 - lost - gained])
    intervals = [paired_drop((draw != 1).tolist(), (draw != 0).tolist())[1] for draw in draws]
    assert np.mean([low <= lost - gained <= high for low, high in intervals]) >= 0.93


def test_the_paired_interval_of_a_worked_example():
    drop, interval = paired_drop([True] * 10 + [False] * 88, [False] * 10 + [True] * 4 + [False] * 84)
    assert drop == 6 / 98
    assert interval == pytest.approx((0.06 - 0.0775, 0.06 + 0.0775), abs=1e-4)
