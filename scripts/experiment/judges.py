"""Mines the labels of three judges, and fits them."""

from benchmark_rows import ON_THE_HUB

from judge_generate import AutoJudgeTrainer, Judge, JudgeTrainingArguments, SelfJudgeTrainer
from judge_generate.feature_names import SIGNALS

from .bench import MBPP_TEST_IDS

FIRST_UNFITTED_ROW = 1500  # of GSM8K's training rows
FIRST_UNFITTED_DOLLY_ROW = 600
FIRST_TRAINING_ARTICLE = 115
OTHER_ROWS = 32  # of each dataset but Dolly, for the general judge
FEATURES = ["target_state", *SIGNALS]


def folder(bench, name):
    return bench.runs / f"smollm2-1.7b-{name}"


def load(bench, name):
    return Judge.from_pretrained(folder(bench, name) / "judge")


def short_sums(bench):
    """Only short responses are mined. Rows with short solutions waste the least time on the others."""
    return sorted(bench.rows("gsm8k_train")[:FIRST_UNFITTED_ROW], key=lambda row: len(row["answer"]))[:299]


def maths_arguments(output_dir, **changes):
    settings = {"max_new_tokens": 200, "batch_size": 12, "skip_wrong_answers": True, "skip_longer_than": 100}
    settings |= {"features": FEATURES, "dataset_names": ["openai/gsm8k"]}
    return JudgeTrainingArguments(output_dir, **settings | changes)


def maths_trainer(bench):
    args = maths_arguments(folder(bench, "gsm8k"))
    return AutoJudgeTrainer(*bench.models(), "gsm8k", args=args, train_dataset=short_sums(bench))


def training_programs(bench):
    return [row for row in bench.rows("mbpp") if row["task_id"] not in MBPP_TEST_IDS]


def code_trainer(bench):
    settings = {"max_new_tokens": 128, "batch_size": 12, "skip_wrong_answers": True}
    args = JudgeTrainingArguments(folder(bench, "mbpp"), dataset_names=[ON_THE_HUB["mbpp"][0]], **settings)
    rows = training_programs(bench)[OTHER_ROWS : OTHER_ROWS + 64]
    return AutoJudgeTrainer(*bench.models(), "mbpp", args=args, train_dataset=rows)


def general_trainer(bench):
    """Three open-ended prompts to each summary, code and maths one. Short prompts cost the least to read."""
    dolly = bench.rows("dolly")[:FIRST_UNFITTED_DOLLY_ROW]
    dolly = [row for row in dolly if len(row["instruction"] + row["context"]) <= 600]
    articles = sorted(bench.rows("cnn_dailymail")[FIRST_TRAINING_ARTICLE:], key=lambda row: len(row["article"]))
    datasets = [dolly[first:153:3] for first in range(3)]
    datasets += [each[:OTHER_ROWS] for each in (articles, training_programs(bench), bench.rows("gsm8k_train"))]
    names = [ON_THE_HUB[name][0] for name in ("dolly", "cnn_dailymail", "mbpp", "gsm8k_train")]
    # On this pair the score barely predicts changed answers, so they would set a poor threshold.
    args = JudgeTrainingArguments(folder(bench, "general"), 192, threshold_prompts=0, dataset_names=names)
    tasks = ["open_ended"] * 3 + ["cnn_dailymail", "mbpp", "gsm8k"]
    return SelfJudgeTrainer(*bench.models(), tasks, args=args, train_dataset=datasets)


def train(bench):
    for name, trainer in (("gsm8k", maths_trainer), ("general", general_trainer), ("mbpp", code_trainer)):
        # Outcomes belong to exact weights, and a new fit may differ in its last digits.
        if not (folder(bench, name) / "judge").exists():
            trainer(bench).train()
