"""Makes the judge that ships for SmolLM2-1.7B-Instruct: mine, fit, choose a threshold, test, bundle.

Every stage resumes from --output-dir. See docs/smollm2-judges.md.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from benchmark_rows import DATA_HELP, load_rows
from datasets import Dataset
from transformers import AutoTokenizer

from judge_generate import AutoJudgeTrainer, JudgeTrainingArguments, optimize
from judge_generate.cli.models import DEMO_DRAFT, DEMO_TARGET, load_model
from judge_generate.features import SIGNALS
from judge_generate.judge.files import BUNDLED

NAME = "smollm2-1.7b-gsm8k"
FIRST_THRESHOLD_ROW = 1500  # mining reads the training rows before it
CANDIDATE_RECALLS = (0.98, 0.95, 0.9)
MAX_DROP = 0.03


def choose_threshold(results):
    """The loosest whose drop is within the budget, on a line through zero against the number of judged tokens.

    One threshold's own drop is too noisy to go by, and harm adds up along a response.
    """
    judged = [result["judged"]["judged"] for result in results]
    drop_per_token = sum(result["drop"] for result in results) / sum(judged)
    safe = [result for result, count in zip(results, judged, strict=True) if count * drop_per_token <= MAX_DROP]
    if not safe:
        raise SystemExit("Even the strictest threshold costs too much. Try stricter ones.")
    return safe[-1]["threshold"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--output-dir", type=Path, default=Path(__file__).parents[1] / "runs" / NAME)
    parser.add_argument("--mining-rows", type=int, default=299)
    parser.add_argument("--threshold-rows", type=int, default=80)
    parser.add_argument("--test-rows", type=int, default=100)
    options = parser.parse_args()

    train = load_rows("gsm8k_train", options.data)
    # Only short, right responses are mined. Rows with short solutions waste the least time on the others.
    short = Dataset.from_list(sorted(train.take(FIRST_THRESHOLD_ROW), key=lambda row: len(row["answer"])))
    trainer = AutoJudgeTrainer(
        model=optimize(load_model(DEMO_TARGET)),
        assistant_model=optimize(load_model(DEMO_DRAFT), role="draft"),
        processing_class=AutoTokenizer.from_pretrained(DEMO_TARGET),
        task="gsm8k",
        args=JudgeTrainingArguments(
            options.output_dir,
            max_new_tokens=200,
            batch_size=12,
            skip_wrong_answers=True,
            skip_longer_than=100,
            features=["target_state", *SIGNALS],
            dataset_names=["openai/gsm8k"],
        ),
        train_dataset=short.take(options.mining_rows),
    )
    judge = trainer.train()

    # From here on, rows are taken as they come, and responses have the default length.
    trainer.args = replace(trainer.args, max_new_tokens=256, batch_size=4)
    candidates = [round(trainer.fit.threshold_at_recall(recall), 3) for recall in CANDIDATE_RECALLS]
    unfitted = train.skip(FIRST_THRESHOLD_ROW).take(options.threshold_rows)
    results = trainer.compare_thresholds(candidates, unfitted, "gsm8k-train-unfitted")
    print(*results, sep="\n", flush=True)
    judge.threshold = choose_threshold(results)

    test = load_rows("gsm8k_test", options.data).take(options.test_rows)
    judge.config.quality = results + trainer.compare_thresholds([judge.threshold], test, "gsm8k-test")
    judge.config.training["held_out"] = trainer.fit.report(judge.threshold)
    judge.save_pretrained(os.path.relpath(BUNDLED / NAME))  # the card shows this path
    print(judge.config.quality[-1])


if __name__ == "__main__":
    main()
