import pytest
import torch
from oracles import features_of, next_token
from tiny import random_prompt, tiny_model
from trainers import make_trainer, stored_features, text

from judge_generate import JudgeTrainer


def given_trainer(pair, folder, rows, **arguments):
    return make_trainer(pair, folder, None, rows, JudgeTrainer, **arguments)


@pytest.fixture(scope="module")
def mined(pair, tmp_path_factory):
    trainer = make_trainer(pair, tmp_path_factory.mktemp("mined"), features=["target_state", "kl"])
    return trainer.mine(), trainer.train()


def test_mined_labels_in_any_order_give_the_same_judge(pair, mined, tmp_path):
    labels, judge = mined
    trainer = given_trainer(pair, tmp_path, labels.shuffle(seed=0), features=["target_state", "kl"])
    assert trainer.mine().to_list() == labels.to_list()
    torch.testing.assert_close(trainer.train().state_dict(), judge.state_dict(), atol=1e-3, rtol=1e-3)


def test_a_context_a_token_and_a_verdict_are_enough(pair, mined, tmp_path):
    rows = mined[0].remove_columns(["position", "target_token"]).to_list()[::2]
    labels = given_trainer(pair, tmp_path, [row | {"important": str(row["important"]).upper()} for row in rows]).mine()
    for name in ("prompt_id", "context", "important", "target_token"):
        assert list(labels[name]) == list(mined[0][name])[::2]


def test_labels_of_another_target_are_refused(pair, mined, tmp_path):
    with pytest.raises(ValueError, match="made with another model or tokenizer"):
        given_trainer((tiny_model(seed=9), pair[1]), tmp_path, mined[0]).mine()


RESPONSE = [10, 11, 12, 13, 14, 15, 16, 17]


@pytest.mark.parametrize(
    "spans", [[[9, 14], [18, 20]], ["13 14", "16"], "[[9, 13], [19, 20]]", [{"start": 18, "end": 20}, [9, 14]]]
)
def test_spans_label_the_mismatches_in_them_and_before_them(pair, tmp_path, spans):
    prompt = [5, 6]
    response = [next_token(pair[0], prompt), *RESPONSE]
    prefix = text(response[:1]) + " "
    rows = [{"prompt": text([*prompt, response[0]]), "response": text(RESPONSE), "wrong_spans": spans}]
    rows += [{"prompt": text(prompt), "response": prefix + text(RESPONSE), "wrong_spans": []}]
    trainer = given_trainer(pair, tmp_path, rows)
    labels = trainer.mine().to_list()
    marked, right = (
        [(row["draft_token"], row["important"]) for row in labels if row["prompt_id"] == i] for i in (0, 1)
    )
    assert marked == [(10, False), (11, False), (12, False), (13, True), (14, True), (16, True)]
    assert right == [(token, False) for token in RESPONSE]  # the first token is the target's own
    assert all(row["target_token"] == next_token(pair[0], row["context"]) for row in labels)
    expected = [features_of(*pair, row["context"], row["draft_token"]) for row in labels[:6]]
    torch.testing.assert_close(stored_features(trainer, 0), torch.stack(expected), atol=2e-4, rtol=0)


def test_a_judge_from_spans_reads_only_the_target_and_keeps_a_prompts_responses_together(pair, tmp_path):
    rows = [
        {"prompt": text(random_prompt(seed)), "response": text(RESPONSE), "wrong_spans": spans}
        for seed in range(6)
        for spans in (["15 16"], None)
    ]
    trainer = given_trainer(pair, tmp_path, rows)
    judge = trainer.train()
    assert set(judge.config.features) <= {"target_state", "margin", "rank", "entropy"}
    assert len(set(trainer.fit.prompt_ids)) == judge.config.training["prompts"] == 6


LABEL = {"prompt_id": 0, "context": [5, 6], "draft_token": 7, "important": True}
MARKED = {"prompt": "5", "response": "7 8 7", "wrong_spans": ["8"]}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": "5"}], "Given labels need the columns"),
        ([{"prompt_id": 0, "draft_token": 7, "important": True}], "needs the column or field 'context'"),
        ([LABEL | {"important": "maybe"}], "true or false"),
        ([LABEL | {"draft_token": 480}], "outside the target's 48"),
        ([LABEL | {"context": []}], "`context` must hold"),
        ([LABEL, LABEL], "different places in one response"),
        ([LABEL, LABEL | {"context": [9, 9, 9]}], "different places in one response"),
        ([LABEL | {"context": [5] * 3000}], "read at most 2048"),
        ([LABEL, LABEL | {"prompt_id": 1}], "both classes"),
        ([MARKED | {"wrong_spans": ["7"]}], "2 times, not once"),
        ([MARKED | {"wrong_spans": [[2, 9]]}], "not within the 5 characters"),
        ([MARKED | {"response": None}], "`response` must be text"),
    ],
)
def test_bad_input_names_its_cause(pair, tmp_path, rows, cause):
    with pytest.raises(ValueError, match=cause):
        given_trainer(pair, tmp_path, rows).train()
