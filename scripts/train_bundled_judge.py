"""Makes the judge that ships for SmolLM2-1.7B-Instruct: mine, fit, choose a threshold, test, bundle.

Every stage resumes from --output-dir. See docs/bundled-judge.md.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from gsm8k_rows import DATA_HELP, load_gsm8k
from transformers import AutoTokenizer

from judge_generate import AutoJudgeTrainer, JudgeTrainingArguments, optimize
from judge_generate.cli.generate import DEMO_DRAFT, DEMO_TARGET, load_model

NAME = "smollm2-1.7b-gsm8k"
FIRST_THRESHOLD_ROW = 1500  # mining reads the training rows before it


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--output-dir", type=Path, default=Path(__file__).parents[1] / "runs" / NAME)
    parser.add_argument("--mining-rows", type=int, default=450)
    options = parser.parse_args()

    train = load_gsm8k("train", options.data)
    # Only short, right responses are mined. Rows with short solutions waste the least time on the others.
    short = Dataset.from_list(sorted(train.take(FIRST_THRESHOLD_ROW), key=lambda row: len(row["answer"])))
    trainer = AutoJudgeTrainer(
        model=optimize(load_model(DEMO_TARGET)),
        assistant_model=optimize(load_model(DEMO_DRAFT), role="draft"),
        processing_class=AutoTokenizer.from_pretrained(DEMO_TARGET),
        task="gsm8k",
        args=JudgeTrainingArguments(
            options.output_dir, max_new_tokens=200, batch_size=12, skip_wrong_answers=True, skip_longer_than=100
        ),
        train_dataset=short.take(options.mining_rows),
    )
    print(trainer.train().config.training)


if __name__ == "__main__":
    main()
