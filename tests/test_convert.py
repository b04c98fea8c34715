"""The files are made here, in the layouts that the papers' scripts write."""

import os
import pickle

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from trainers import make_trainer

from judge_generate import Judge, JudgeTrainer, Mismatches
from judge_generate.cli.main import main
from judge_generate.pickles import as_array, load_inert


def fitted(width):
    random = np.random.default_rng(0)
    states = random.normal(1, 3, (200, width)).astype(np.float32)
    scaler = StandardScaler().fit(states)
    model = LogisticRegression(alpha=100).fit(scaler.transform(states), states[:, 0] > states[:, -1])
    return model, scaler, torch.tensor(states), model.predict_proba(scaler.transform(states))[:, 1]


@pytest.fixture
def convert_head(saved_pair, tmp_path):
    def convert(content, *options):
        (tmp_path / "head.pkl").write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        models = ["--model", saved_pair[0], "--draft", saved_pair[1]]
        main(["convert", str(tmp_path / "head.pkl"), str(tmp_path / "judge"), *models, *options])
        return Judge.from_pretrained(tmp_path / "judge")

    return convert


@pytest.mark.parametrize(("layout", "threshold"), [("both", 0), ("vllm", 0), ("selfjudge", 0.125)])
def test_a_converted_head_gives_the_published_ones_probabilities(convert_head, pair, layout, threshold):
    model, scaler, states, expected = fitted(64 if layout == "both" else 32)
    plain = dict(mean=scaler.mean_, scale=scaler.scale_, weights=model.coef_[0], bias=model.intercept_)
    named = dict(youden_threshold=np.float32(0.5), min_recall_threshold=np.float64(0.125))
    judge = convert_head(
        {
            "both": dict(model=model, scaler=scaler, thresholds=[0.1, 0.2]),
            "vllm": dict(plain, thr=0.25, thresholds=np.linspace(0, 1, 3)),
            "selfjudge": dict(named, model=model, scaler=scaler),
        }[layout]
    )
    judge.check_models(*pair)
    mismatches = Mismatches(None, None, None, target_state=states[:, -32:], draft_state=states[:, :32])
    np.testing.assert_allclose(judge(mismatches.features(judge.config.features)), expected, atol=1e-5)
    assert judge.threshold == threshold


@given(
    arrays.arrays(st.sampled_from(["<f2", ">f4", "<f8", "<i8", "?"]), arrays.array_shapes(), elements=st.booleans()),
    st.integers(2, 5),
    st.booleans(),
)
def test_arrays_are_read_from_every_pickle_protocol(array, protocol, transposed):
    array = array.T if transposed else array
    np.testing.assert_array_equal(as_array(load_inert(pickle.dumps(array, protocol))), array)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_file_is_run(convert_head, tmp_path, capsys):
    payload = MakesFolder(tmp_path / "ran")
    with pytest.raises(SystemExit):
        convert_head({"model": payload, "scaler": payload})
    torch.save([{"changed_token_indices": payload}], tmp_path / "labels.pt")
    with pytest.raises(SystemExit):
        main(["convert", str(tmp_path / "labels.pt"), str(tmp_path / "labels.parquet")])
    assert capsys.readouterr().err.count("Nothing in it was run") == 2
    assert not (tmp_path / "ran").exists()
    pickle.loads((tmp_path / "head.pkl").read_bytes())  # the payload does work
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"not a pickle", "is not a head"),
        (dict(model=MLPClassifier(), scaler=StandardScaler()), "holds a MLPClassifier"),
        (dict(zip(("model", "scaler"), fitted(40), strict=False)), "reads 40 features"),
    ],
)
def test_a_bad_head_names_its_cause(convert_head, capsys, content, cause):
    with pytest.raises(SystemExit):
        convert_head(content)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("wrap", [list, lambda records: {"data": records, "last_batch_end": 8}])
def test_converted_labels_fit_the_same_judge(pair, tmp_path, capsys, wrap):
    trainer = make_trainer(pair, tmp_path / "mined", features=["target_state"])
    labels, records = trainer.mine().to_list(), []
    for prompt_id in range(8):
        rows = [row for row in labels if row["prompt_id"] == prompt_id]
        changed = [(len(row["context"]), row["important"], row["target_token"], row["draft_token"]) for row in rows]
        response = torch.tensor([[*(rows[-1]["context"] if rows else []), 3, 4]])
        records.append({"changed_token_indices": changed, "current_response": response, "hiddens": [torch.ones(128)]})
    torch.save(wrap(records), tmp_path / "labels.pt")
    command = ["convert", str(tmp_path / "labels.pt"), str(tmp_path / "labels.parquet")]
    main(command)
    converted = Dataset.from_parquet(str(tmp_path / "labels.parquet"))
    assert converted.to_list() == [row | {"position": None} for row in labels]
    judge = make_trainer(pair, tmp_path / "given", None, converted, JudgeTrainer, features=["target_state"]).train()
    torch.testing.assert_close(judge.state_dict(), trainer.train().state_dict(), atol=1e-3, rtol=1e-3)
    with pytest.raises(SystemExit):
        main(command)
    assert "exists. Choose another name" in capsys.readouterr().err
