import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from judge_generate.training import fit as fit_module
from judge_generate.training.fit import fit_head
from judge_generate.training.labels import Labels

CANDIDATES = [["margin"], ["target_state"], ["target_state", "draft_state"]]


def synthetic(decisive, count=600, width=12):
    random = np.random.default_rng(0)
    features = {name: random.normal(3, 2, (count, width)) for name in ("target_state", "draft_state")}
    features["margin"] = random.normal(3, 2, (count, 1))
    important = features[decisive][:, 0] + random.normal(size=count) > 3.5
    return labels_of(features, important, np.arange(count) // 10)


def labels_of(features, important, prompt_ids):
    def read(names):
        return np.concatenate([features[name] for name in names], axis=1, dtype=np.float32)

    return Labels(important, prompt_ids, {name: each.shape[1] for name, each in features.items()}, read)


@pytest.mark.parametrize(("decisive", "chosen"), [(names[-1], names) for names in CANDIDATES])
def test_the_cheapest_features_that_predict_the_labels_are_chosen(decisive, chosen):
    fit = fit_head(synthetic(decisive), CANDIDATES, seed=0, disable_tqdm=True)
    report = fit.report(fit.threshold_at_recall(0.9))
    assert fit.chosen.features == chosen
    assert report["head"]["auc_interval"][0] > 0.85
    assert 0.9 <= report["head"]["recall"] < 0.91
    assert report["head"]["kept_at_90_recall"] == report["kept"]
    assert (report["margin"]["auc"] > 0.6) == (decisive == "margin")


def test_the_head_is_scikit_learns_standardised_regression():
    labels = synthetic("target_state")
    fit = fit_head(labels, [["target_state"]], seed=0, disable_tqdm=True)
    matrix = labels.read(["target_state"])
    expected = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / fit.chosen.state_c)).fit(
        matrix, labels.important
    )
    mean, scale, weight, bias = (fit.tensors[name].numpy() for name in ("mean", "scale", "weight", "bias"))
    np.testing.assert_allclose((matrix - mean) / scale @ weight + bias, expected.decision_function(matrix), atol=0.03)


def test_knowing_the_prompt_earns_no_auc():
    random = np.random.default_rng(0)
    prompt_ids = np.arange(1200) // 10
    features = {"target_state": random.normal(size=(120, 200))[prompt_ids], "margin": random.normal(size=(1200, 1))}
    labels = labels_of(features, (random.random(120) < 0.5)[prompt_ids], prompt_ids)
    assert fit_head(labels, [["target_state"]], seed=0, disable_tqdm=True).chosen.auc < 0.65


def test_fitting_holds_about_one_copy_of_the_features(monkeypatch):
    monkeypatch.setattr(fit_module, "ROWS_AT_ONCE", 200)
    monkeypatch.setattr(fit_module, "ENOUGH_HELD_OUT", 500)
    labels = synthetic("target_state", count=5000, width=400)
    tracemalloc.start()
    fit = fit_head(labels, CANDIDATES, seed=0, disable_tqdm=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 5000 * 800 * 4
    assert len(fit.important) == pytest.approx(1000, abs=50)
