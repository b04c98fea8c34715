import logging

import pytest
import torch
from datasets import Dataset
from oracles import autojudge, features_of
from tiny import EOS, greedy, judged, random_judge, tiny_pair
from trainers import LENGTH, PROMPTS, answer, answer_of_tokens, labels_of, make_trainer, rows_of, stored_features

from judge_generate import Judge, Task, optimize
from judge_generate.drafters import recall


@pytest.mark.parametrize(
    ("architecture", "batch_size", "optimized"),
    [
        ("llama", 1, False),
        ("llama", 3, True),
        ("gemma3_text", 5, False),
        ("gpt2", 3, False),
        ("bloom", 3, False),
        ("lfm2", 2, False),
    ],
)
def test_mining_equals_the_papers_search_label_for_label(tmp_path, architecture, batch_size, optimized):
    pair = tiny_pair(architecture, eos_token_id=EOS)
    if optimized:
        pair = optimize(pair[0].bfloat16()), optimize(pair[1], role="draft")
    trainer = make_trainer(pair, tmp_path, rows=Dataset.from_list(rows_of(PROMPTS)), batch_size=batch_size)
    labels = trainer.mine()
    assert labels.column_names == ["prompt_id", "position", "target_token", "draft_token", "important", "context"]
    assert set(labels["important"]) == {True, False}
    for prompt_id, prompt in enumerate(PROMPTS):
        expected, features = autojudge(*pair, prompt, LENGTH, answer_of_tokens, EOS)
        assert labels_of(labels, prompt_id) == expected
        if features:
            torch.testing.assert_close(stored_features(trainer, prompt_id), torch.stack(features), atol=2e-4, rtol=0)


def test_decoding_sees_the_features_that_mining_stored(pair, tmp_path):
    # With one answer for every response, mining keeps each mismatch, just as a judge at threshold 1 does.
    trainer = make_trainer(pair, tmp_path, task=len_is_positive, rows=rows_of(PROMPTS[3:4]), max_new_tokens=30)
    labels = trainer.mine()
    judge, seen = random_judge(*pair, threshold=1), []
    judge.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    output = judged(*pair, PROMPTS[3], judge, max_new_tokens=31, num_assistant_tokens=30)
    assert len(labels) > 2
    assert output.judge_stats.judged_positions == tuple(labels["position"])
    torch.testing.assert_close(torch.cat(seen), stored_features(trainer, 0), atol=1e-4, rtol=0)
    prefix = output.sequences[0, : len(PROMPTS[3]) + labels[0]["position"]].tolist()
    torch.testing.assert_close(seen[0][0], features_of(*pair, prefix, labels[0]["draft_token"]), atol=1e-4, rtol=0)


def len_is_positive(response):
    return len(response) > 0


def test_continuations_are_drafted_from_earlier_responses(tmp_path, monkeypatch):
    model, draft = tiny_pair(initializer_range=0.05)  # its next token depends mostly on the last one
    passes = []
    model.register_forward_hook(lambda *_: passes.append(None))

    def mine(name):
        passes.clear()
        return make_trainer((model, draft), tmp_path / name, max_new_tokens=30, batch_size=1).mine().to_list(), len(
            passes
        )

    labels, drafted = mine("drafted")
    monkeypatch.setattr(recall, "MAX_COPIED", 0)
    plain_labels, plain = mine("plain")
    assert labels == plain_labels
    assert drafted < 0.7 * plain


def test_responses_without_an_answer_are_counted_and_not_mined(pair, tmp_path, caplog):
    even = [answer_of_tokens(greedy(pair[0], prompt, len(prompt) + LENGTH)) == 0 for prompt in PROMPTS]
    trainer = make_trainer(pair, tmp_path, lambda response: None if answer(response) else 0)
    with caplog.at_level(logging.WARNING):
        labels = trainer.mine()
    assert all(even[prompt_id] for prompt_id in labels["prompt_id"])
    assert trainer.statuses() == {"mined": sum(even), "no_answer": 8 - sum(even)}
    assert f"no answer in {8 - sum(even)} of 8" in caplog.text


def test_a_mix_gives_each_row_its_own_tasks_labels(pair, tmp_path):
    tasks, datasets = [answer, len_is_positive], [rows_of(PROMPTS[:2]), Dataset.from_list(rows_of(PROMPTS[2:5]))]
    labels = make_trainer(pair, tmp_path, tasks, datasets).mine()
    for prompt_id, index in enumerate([0, 2, 1, 3, 4]):
        answer_of = answer_of_tokens if index < 2 else bool
        assert labels_of(labels, prompt_id) == autojudge(*pair, PROMPTS[index], LENGTH, answer_of, None)[0]


def test_prompts_with_a_wrong_answer_can_be_skipped(pair, tmp_path):
    right = [answer_of_tokens(greedy(pair[0], prompt, len(prompt) + LENGTH)) == 0 for prompt in PROMPTS]
    rows = [row | {"solution": "0"} for row in rows_of(PROMPTS)]
    task = Task("parity", answer, reference_column="solution")
    everything = make_trainer(pair, tmp_path / "all", task, rows).mine()
    kept = make_trainer(pair, tmp_path / "right", task, rows, skip_wrong_answers=True).mine()
    assert 0 < len(kept) < len(everything)
    assert kept.to_list() == [row for row in everything if right[row["prompt_id"]]]


def test_long_responses_can_be_skipped_without_changing_other_labels(tmp_path):
    pair = tiny_pair(eos_token_id=[EOS, 7, 9])
    lengths = [len(greedy(pair[0], prompt, len(prompt) + LENGTH)) - len(prompt) for prompt in PROMPTS]
    limit = sorted(lengths)[2]
    everything = make_trainer(pair, tmp_path / "all").mine()
    kept = make_trainer(pair, tmp_path / "short", skip_longer_than=limit).mine()
    assert 0 < len(kept) < len(everything)
    assert kept.to_list() == [row for row in everything if lengths[row["prompt_id"]] <= limit]


def test_training_saves_a_judge(pair, tmp_path):
    trainer = make_trainer(pair, tmp_path)
    judge = trainer.train()
    assert judge is trainer.judge
    assert Judge.from_pretrained(tmp_path / "judge").config == judge.config
    assert judge.config.training["held_out"]["head"]["recall"] >= 0.9
    assert "the margin alone" in (tmp_path / "judge" / "README.md").read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(rows=[]), "no rows"),
        (dict(rows=[{"text": "3"}]), r"Row 0 needs text.*\['text'\]"),
        (dict(rows=[{"prompt": "3"}, {"prompt": " "}]), "Row 1 needs text"),
        (dict(rows=["3"]), "must be dicts"),
        (dict(task="gsm9k"), "gsm8k"),
        (dict(max_new_tokens=5000), "read at most 2048"),
        (dict(batch_size=0), "batch_size"),
        (dict(features=["colour"]), "features"),
        (dict(skip_wrong_answers=True), "reference answer"),
        (dict(task=lambda response: 1 / 0), "raised ZeroDivisionError"),
        (dict(task=lambda response: None), "No mismatches.*no_answer"),
        (dict(task=len_is_positive), "both classes"),
        (dict(task=lambda response, row: 1), "must take one argument"),
        (dict(task=None), "needs a `task`"),
        (dict(task=Task("empty")), "needs an `answer` function"),
        (dict(task=[answer, answer]), "one dataset for each task"),
        (dict(rows={"train": []}), "give one split"),
        (dict(task="mmlu", rows=[{"question": "3"}]), "Row 0 needs the column or field 'choices'"),
        (dict(score_threshold=-2), "no effect on AutoJudge"),
        (dict(task="open_ended", skip_wrong_answers=True), "neither right nor wrong"),
    ],
)
def test_bad_input_names_its_cause(pair, tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        make_trainer(pair, tmp_path, **change).train()
