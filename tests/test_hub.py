import re

import datasets
import pytest
import torch
from hub_server import TOKEN, Repository, files_in
from huggingface_hub import ModelCard, constants
from tiny import judged, random_judge
from trainers import make_trainer
from transformers import AutoModelForCausalLM

from judge_generate import Exact, Judge, JudgeTrainer, SelfJudgeTrainer
from judge_generate.cli.main import main


@pytest.fixture(scope="module")
def trainer(saved_pair, tmp_path_factory):
    models = [AutoModelForCausalLM.from_pretrained(name) for name in saved_pair]
    trainer = make_trainer(
        models, tmp_path_factory.mktemp("run"), None, kind=SelfJudgeTrainer, dataset_names="org/data"
    )
    trainer.train()
    return trainer


def test_a_pushed_judge_works_through_custom_generate_at_the_revision_that_was_asked_for(hub, pair):
    model, draft = pair
    judge, prompt = random_judge(*pair), [5, 6, 7]
    judge.push_to_hub("org/my-judge.v1", token=TOKEN, private=True)
    first, looser = hub.repositories["models", "org/my-judge.v1"].sha(), random_judge(*pair, threshold=1)
    looser.push_to_hub("org/my-judge.v1", token=TOKEN)

    def through_the_hub(**extra):
        call = dict(custom_generate="org/my-judge.v1", trust_remote_code=True, token=TOKEN, max_new_tokens=24)
        return model.generate(torch.tensor([prompt]), assistant_model=draft, **call, **extra).tolist()

    found = [through_the_hub(), through_the_hub(revision=first), through_the_hub(judge_threshold=0)]
    expected = [judged(*pair, prompt, each, max_new_tokens=24).sequences.tolist() for each in (looser, judge, Exact())]
    assert found == expected and len({repr(each) for each in found}) == 3


def test_a_pushed_judge_loads_and_the_snippet_on_its_card_runs(hub, trainer, saved_pair, capsys):
    for name, folder in zip(("org/target", "org/draft"), saved_pair, strict=True):
        hub.repositories.setdefault(("models", name), Repository()).commit(files_in(folder))
    url = trainer.push_to_hub("judge", token=TOKEN, target_id="org/target", draft_id="org/draft")
    assert url == f"{hub.url}/someone/judge"
    files = hub.repositories["models", "someone/judge"].files
    assert set(files) == {"config.json", "model.safetensors", "README.md", "custom_generate/generate.py"}
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.datasets) == (["org/target", "org/draft"], ["org/data"])
    auc = trainer.judge.config.training["held_out"]["head"]["auc"]
    for expected in ("SelfJudge", f"{auc:.3f}", "the margin alone", "Not measured", "## Limits"):
        assert expected in card.text

    names = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    assert len(capsys.readouterr().out.split()) > 48
    torch.testing.assert_close(names["judge"].cpu().state_dict(), trainer.judge.state_dict())
    assert names["judge"].threshold == trainer.judge.threshold


def test_no_local_path_is_uploaded(hub, trainer, tmp_path_factory):
    trainer.push_to_hub("org/judge", token=TOKEN)
    files = hub.repositories["models", "org/judge"].files
    assert not any(tmp_path_factory.getbasetemp().name.encode() in content for content in files.values())
    assert ModelCard(files["README.md"].decode()).data.base_model is None


def test_revision_subfolder_token_and_offline_mode_are_honoured(hub, pair, tmp_path, monkeypatch):
    random_judge(*pair, threshold=0.1).push_to_hub("org/judge", token=TOKEN, private=True)
    repository = hub.repositories["models", "org/judge"]
    first = repository.sha()
    random_judge(*pair, threshold=0.2).push_to_hub("org/judge", token=TOKEN)
    random_judge(*pair, threshold=0.3).save_pretrained(tmp_path / "other")
    repository.commit(files_in(tmp_path / "other", "other/"))

    def threshold(**options):
        return Judge.from_pretrained("org/judge", **options).threshold

    for options in (dict(), dict(token=TOKEN, revision="v9"), dict(token=TOKEN, local_files_only=True)):
        with pytest.raises(FileNotFoundError, match="the Hub gave no"):
            threshold(**options)
    asked = [dict(revision=first), dict(), dict(subfolder="other")]
    assert [threshold(token=TOKEN, **options) for options in asked] == [0.1, 0.2, 0.3]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    requests = hub.requests
    assert [threshold(**options) for options in asked] == [0.1, 0.2, 0.3]
    with pytest.raises(FileNotFoundError, match="Offline"):
        threshold(subfolder="never-loaded")
    assert hub.requests == requests
    with pytest.raises(ValueError, match="has no `revision`"):
        Judge.from_pretrained(tmp_path / "other", revision=first)


def test_a_push_overwrites_neither_a_model_nor_an_edited_card(hub, pair, saved_pair):
    judge = random_judge(*pair)
    model = hub.repositories["models", "org/model"] = Repository()
    before = model.commit(files_in(saved_pair[0]))
    with pytest.raises(ValueError, match="no judge's"):
        judge.push_to_hub("org/model", token=TOKEN)
    assert model.sha() == before

    repository = hub.repositories["models", "org/judge"] = Repository()
    for card, stays in [(b"---\nlicense: mit\n---\n", False), (b"---\nlicense: mit\n---\nMy own words", True)]:
        repository.commit({"README.md": card})
        judge.push_to_hub("org/judge", token=TOKEN)
        assert (repository.files["README.md"] == card) == stays


def test_labels_go_to_a_private_dataset_from_which_a_judge_can_be_fitted(hub, trainer, pair, tmp_path):
    trainer.push_labels_to_hub("org/labels", token=TOKEN)
    repository = hub.repositories["datasets", "org/labels"]
    assert repository.private
    assert b"with `./target`, model-labelled by SelfJudge" in repository.files["README.md"]
    loaded = datasets.load_dataset("org/labels", split="train", token=TOKEN)
    assert loaded.to_list() == trainer.mine().to_list()
    judge = make_trainer(pair, tmp_path / "run", None, loaded, JudgeTrainer).train()
    torch.testing.assert_close(judge.state_dict(), trainer.judge.state_dict(), atol=1e-3, rtol=1e-3)


def test_labels_go_neither_into_a_public_dataset_unasked_nor_over_other_data(hub, trainer):
    repository = hub.repositories["datasets", "org/public"] = Repository()
    with pytest.raises(ValueError, match="exists and is public"):
        trainer.push_labels_to_hub("org/public", token=TOKEN)
    repository.commit({"data/train.parquet": b"someone's rows"})
    with pytest.raises(ValueError, match="already holds other files"):
        trainer.push_labels_to_hub("org/public", token=TOKEN, private=False)
    assert repository.files == {"data/train.parquet": b"someone's rows"}


def test_the_command_pushes_a_judge_and_labels_and_trains_from_the_hub(hub, trainer, saved_pair, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="1"):
        main(["push", str(trainer.output_dir), "org/judge"])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    main(["push", str(trainer.output_dir), "org/judge"])
    assert Judge.from_pretrained("org/judge").threshold == trainer.judge.threshold
    main(["push", str(trainer.output_dir), "org/mined", "--labels", "--public"])
    assert not hub.repositories["datasets", "org/mined"].private
    main(["train", "org/mined", "-o", str(tmp_path / "run"), "--model", saved_pair[0], "--draft", saved_pair[1]])
    training = Judge.from_pretrained(tmp_path / "run" / "judge").config.training
    assert (training["labels"], training["datasets"]) == (len(trainer.mine()), ["org/mined"])
