"""GSM8K for the scripts: from the Hub, or from a folder of JSONL files with the same columns."""

from pathlib import Path

from datasets import Dataset, load_dataset

DATA_HELP = "a folder with gsm8k_train.jsonl and gsm8k_test.jsonl (default: openai/gsm8k on the Hub)"


def load_gsm8k(split: str, folder: Path | None) -> Dataset:
    if folder is None:
        return load_dataset("openai/gsm8k", "main", split=split)
    return Dataset.from_json(str(folder / f"gsm8k_{split}.jsonl"))
