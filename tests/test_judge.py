import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
from accelerate import cpu_offload
from huggingface_hub import ModelCard
from tiny import judged, perturbed, random_judge, random_prompt, tiny_model

from judge_generate import Judge, optimize
from judge_generate.feature_names import SIGNALS
from judge_generate.features import Mismatches
from judge_generate.judge import head


@pytest.fixture
def folder(pair, tmp_path):
    random_judge(*pair).save_pretrained(tmp_path / "judge")
    return tmp_path / "judge"


def test_a_saved_judge_loads_whole_with_its_latest_threshold(pair, folder):
    judge = random_judge(*pair, strict_tokens=[3])
    judge.threshold = 0.125
    judge.save_pretrained(folder)
    loaded = Judge.from_pretrained(folder)
    features = torch.randn(5, judge.config.width)
    assert loaded.config == judge.config
    assert torch.equal(loaded(features), judge(features))
    assert sorted(path.name for path in folder.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    card = ModelCard.load(folder / "README.md")
    assert "P(important) < 0.125" in card.text and "Not measured" in card.text


def test_saving_overwrites_nothing_that_is_not_a_judges(pair, folder, tmp_path):
    pair[0].save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="no judge's"):
        random_judge(*pair).save_pretrained(tmp_path / "model")
    (folder / "README.md").write_text("mine")
    random_judge(*pair).save_pretrained(folder)
    assert (folder / "README.md").read_text() == "mine"


def test_a_models_name_stays_text_on_the_card(tmp_path):
    model = tiny_model()
    model.name_or_path = "a`\n\n<script>"
    random_judge(model, model).save_pretrained(tmp_path)
    assert "# A judge for `a <script>`\n" in (tmp_path / "README.md").read_text()


def edit_config(**changes):
    return "config.json", lambda content: json.dumps(json.loads(content) | changes).encode()


DAMAGE = {
    "cut short or is not JSON": ("config.json", lambda content: content[:100]),
    "cut short or is not safetensors": ("model.safetensors", lambda content: content[:-9]),
    "not a judge_generate judge": ("config.json", lambda _: b'{"model_type": "llama"}'),
    "not this judge's weights": ("model.safetensors", lambda _: safetensors.torch.save({"w": torch.ones(2)})),
    "must be finite": (
        "model.safetensors",
        lambda content: safetensors.torch.save(safetensors.torch.load(content) | {"bias": torch.tensor(torch.nan)}),
    ),
    "newer than this release": edit_config(format_version=2),
    "unknown format version": edit_config(format_version="1"),
    "damaged.*threshold": edit_config(threshold=7),
    "damaged.*features": edit_config(features=["colour"]),
    "damaged": edit_config(target=None),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_gets_a_clear_error(folder, message):
    name, damage = DAMAGE[message]
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        Judge.from_pretrained(folder)


def test_missing_files_are_named(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors is missing"):
        Judge.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        Judge.from_pretrained(str(folder / "nowhere"))


@pytest.mark.parametrize(
    "change", [torch.nn.Module.half, lambda m: optimize(m.bfloat16()), lambda m: cpu_offload(m, torch.device("cpu"))]
)
def test_the_target_is_known_whatever_its_name_dtype_kernels_or_device(pair, folder, change):
    model = change(copy.deepcopy(pair[0]))
    model.name_or_path = "renamed"
    assert judged(model, pair[1], random_prompt(2), folder, max_new_tokens=20).judge_stats.judged > 0


def test_another_target_is_refused_unless_it_is_a_declared_finetune(pair, folder):
    model, draft = pair
    lenient = Judge.from_pretrained(folder, allow_finetune=True)
    for other in (perturbed(model, 0.002), tiny_model(seed=9)):
        with pytest.raises(ValueError, match="allow_finetune"):
            judged(other, draft, [2], folder, max_new_tokens=2)
        assert judged(other, draft, [2], lenient, max_new_tokens=2).judge_stats.new_tokens == 2
    with pytest.raises(ValueError, match="made for the target"):
        judged(tiny_model(num_hidden_layers=3), draft, [2], lenient, max_new_tokens=2)


def test_another_draft_is_refused_only_where_the_head_reads_its_state(pair):
    other = tiny_model(seed=9)
    with pytest.raises(ValueError, match="made for the draft"):
        random_judge(*pair).check_models(pair[0], other)
    with pytest.warns(UserWarning, match="may not hold"):
        random_judge(*pair, SIGNALS).check_models(pair[0], other)


def test_for_model_picks_by_weights_and_task(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "BUNDLED", tmp_path)
    random_judge(tiny_model(seed=9), pair[1], threshold=0.1, training={"task": "a"}).save_pretrained(tmp_path / "1")
    random_judge(*pair, threshold=0.2, training={"task": "b"}).save_pretrained(tmp_path / "2")
    assert Judge.for_model(pair[0]).threshold == Judge.for_model(pair[0], "b").threshold == 0.2
    with pytest.raises(ValueError, match="No judge is bundled"):
        Judge.for_model(pair[0], "a")
    shutil.rmtree(tmp_path / "2")
    with pytest.raises(ValueError, match="No judge is bundled"):
        Judge.for_model(pair[0])


def test_masked_logits_leave_the_signals_finite():
    logits = torch.tensor([[0.0, 1.0, -torch.inf]])
    assert Mismatches(torch.tensor([0]), logits, logits).features(SIGNALS).isfinite().all()


def test_features_that_are_not_finite_count_as_important(pair):
    judge = random_judge(*pair, ["margin"])
    assert judge(torch.tensor([[torch.inf], [-torch.inf], [torch.nan]])).tolist() == [1, 1, 1]


def test_of_several_bundled_judges_the_safest_or_the_tasks_own_is_given(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("judge_generate.judge.head.BUNDLED", tmp_path)
    figures = dict(quality=0.5, tokens_per_round=2, interval=[0, 1], prompts=9, window=None, measure="score")
    figures |= dict(lossless=dict(figures), scores_too_low=False, threshold=0.5)
    for task, drops in {"gsm8k": {"gsm8k": 0.0, "mmlu": 0.2}, "dolly + gsm8k": {"gsm8k": 0.02, "mmlu": 0.01}}.items():
        quality = [figures | dict(rows=rows, drop=drop) for rows, drop in drops.items()]
        random_judge(*pair, training={"task": task}, quality=quality).save_pretrained(tmp_path / task)
    given = [Judge.for_model(pair[0], task).config.training["task"] for task in (None, "gsm8k", "mmlu", "dolly")]
    assert given == ["dolly + gsm8k", "gsm8k", "dolly + gsm8k", "dolly + gsm8k"]
    with pytest.raises(ValueError, match="No judge is bundled"):
        Judge.for_model(pair[0], "mbpp")
    quality = [figures | dict(rows="mmlu", drop=0.1)]
    random_judge(*pair, training={"task": "mbpp + mmlu"}, quality=quality).save_pretrained(tmp_path / "mix")
    assert Judge.for_model(pair[0], "mmlu").config.training["task"] == "mbpp + mmlu"
