"""Public datasets for the scripts: from the Hub, or from a folder of JSONL files with the same columns."""

from pathlib import Path

from datasets import Dataset, load_dataset

from judge_generate.tasks import resolve_task
from judge_generate.tasks.examples import Examples

DATA_HELP = "a folder with files such as gsm8k_train.jsonl (default: the datasets on the Hub)"
ON_THE_HUB = {
    "gsm8k_train": ("openai/gsm8k", "main", "train"),
    "gsm8k_test": ("openai/gsm8k", "main", "test"),
    "math500": ("HuggingFaceH4/MATH-500", None, "test"),
    "mmlu": ("cais/mmlu", "all", "test"),
    "dolly": ("databricks/databricks-dolly-15k", None, "train"),
    "mbpp": ("google-research-datasets/mbpp", "sanitized", "prompt+test+validation+train"),
    "cnn_dailymail": ("abisee/cnn_dailymail", "3.0.0", "test[:100]+validation[:15]+train[:100]"),
}
# For each kind of text: its task, its rows, and from where on no bundled judge was fitted on them.
TEXTS = {
    "maths": ("gsm8k", "gsm8k_test", 0),
    "code": ("mbpp", "mbpp", 7),
    "summary": ("cnn_dailymail", "cnn_dailymail", 0),
    "chat": ("open_ended", "dolly", 1000),
}


def load_rows(name: str, folder: Path | None) -> Dataset:
    if folder is None:
        path, subset, split = ON_THE_HUB[name]
        return load_dataset(path, subset, split=split)
    return Dataset.from_json(str(folder / f"{name}.jsonl"))


def load_prompts(text: str, tokenizer, folder: Path | None, count: int) -> list[list[int]]:
    task, name, first = TEXTS[text]
    rows = list(load_rows(name, folder).select(range(first, first + count)))
    return [example.prompt for example in Examples([resolve_task(task)], [rows], tokenizer)]
