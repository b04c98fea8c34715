"""Shares labels as a dataset on the Hub."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import DatasetCardData, HfApi

from ..judge.card import SOURCES, code_span
from ..judge.hub import open_repository
from ..tasks.examples import Rows, indexable
from .given import LabelRows
from .run_folder import RunFolder
from .table import FORMAT_VERSION, label_rows, write_labels

DATA, CARD = "judge-labels.parquet", "README.md"


def push_labels(
    labels: Rows, repo_id: str, run: RunFolder | None, *, private: bool = True, token: str | bool | None = None
) -> str:
    """Upload rows such as `mine()` returns, and return the dataset's address. They hold the prompts, as tokens."""
    rows = indexable(labels)
    examples = LabelRows([rows], tokenizer=None)
    groups = (label_rows(each, each.response, each.labels) for each in map(examples.__getitem__, range(len(examples))))
    api = HfApi(token=token)
    with TemporaryDirectory() as folder:
        count = write_labels(Path(folder, DATA), groups, with_scores="score" in rows[0])
        url, files = open_repository(api, repo_id, "dataset", private)
        if others := sorted(set(files) - {DATA, CARD, ".gitattributes"}):
            raise ValueError(f"{url.repo_id} already holds other files, such as {others[0]}. Choose another name.")
        if CARD not in files:
            Path(folder, CARD).write_text(_card(run), encoding="utf-8")
        api.upload_folder(
            repo_id=url.repo_id, repo_type="dataset", folder_path=folder, commit_message=f"Upload {count} labels"
        )
    return str(url)


def _card(run: RunFolder | None) -> str:
    origin = ""
    if run is not None:
        models, settings = run.manifest()
        target, draft = (code_span(models[role].for_sharing(None).name) for role in ("target", "draft"))
        origin = f"Mismatches of {draft} with {target}, {SOURCES.get(settings['method'], 'labelled beforehand')}.\n\n"
    metadata = DatasetCardData(
        tags=["judge_generate", "speculative-decoding"],
        configs=[{"config_name": "default", "data_files": [{"split": "train", "path": DATA}]}],
    )
    return (
        f"---\n{metadata.to_yaml()}\n---\n\n# Labels for a judge\n\n{origin}"
        "Each row says whether it is `important` that a draft wrote `draft_token` where the target would have written "
        "`target_token`, after the token ids in `context`. They are in judge_generate's label format, version "
        f"{FORMAT_VERSION}.\n\nTo fit a judge, give the `train` split to `JudgeTrainer` as `train_dataset`, with the "
        "target that they were made for.\n"
    )
