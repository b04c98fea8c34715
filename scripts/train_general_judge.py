"""Trains a SelfJudge judge for SmolLM2-1.7B-Instruct on mixed prompts. It resumes. See docs/smollm2-judges.md."""

import argparse
from pathlib import Path

from benchmark_rows import DATA_HELP, ON_THE_HUB, load_rows
from transformers import AutoTokenizer

from judge_generate import JudgeTrainingArguments, SelfJudgeTrainer, optimize
from judge_generate.cli.models import DEMO_DRAFT, DEMO_TARGET, load_model

SOURCES = ("dolly", "cnn_dailymail", "mbpp", "gsm8k_train")
DOLLY_ROWS = 600  # later ones are left for evaluation
MBPP_TEST_IDS = range(11, 511)
FIRST_TRAINING_ARTICLE = 115


def mix(folder, dolly_rows, other_rows):
    """Three open-ended prompts to each summary, code and maths one. Short prompts cost the least to read."""
    dolly, articles, mbpp, gsm8k = (load_rows(name, folder) for name in SOURCES)
    dolly = [row for row in dolly.take(DOLLY_ROWS) if len(row["instruction"] + row["context"]) <= 600]
    articles = sorted(articles.skip(FIRST_TRAINING_ARTICLE), key=lambda row: len(row["article"]))
    mbpp = [row for row in mbpp if row["task_id"] not in MBPP_TEST_IDS]
    datasets = [dolly[first:dolly_rows:3] for first in range(3)]
    datasets += [each[:other_rows] for each in (articles, mbpp, list(gsm8k))]
    return ["open_ended"] * 3 + ["cnn_dailymail", "mbpp", "gsm8k"], datasets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/smollm2-1.7b-general"))
    parser.add_argument("--dolly-rows", type=int, default=153)
    parser.add_argument("--other-rows", type=int, default=32, help="of each other dataset")
    options = parser.parse_args()

    tasks, datasets = mix(options.data, options.dolly_rows, options.other_rows)
    names = [ON_THE_HUB[name][0] for name in SOURCES]
    trainer = SelfJudgeTrainer(
        model=optimize(load_model(DEMO_TARGET)),
        assistant_model=optimize(load_model(DEMO_DRAFT), role="draft"),
        processing_class=AutoTokenizer.from_pretrained(DEMO_TARGET),
        task=tasks,
        # On this pair the score barely predicts changed answers, so they would set a poor threshold.
        args=JudgeTrainingArguments(options.output_dir, max_new_tokens=192, threshold_prompts=0, dataset_names=names),
        train_dataset=datasets,
    )
    print(trainer.train().config.training)


if __name__ == "__main__":
    main()
