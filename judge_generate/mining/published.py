"""Reads the labels that AutoJudge's own scripts save."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .table import write_labels


def convert_labels(source: Path, destination: Path) -> int:
    """Returns the number of labels. Their `position` stays empty, as the source does not say where a prompt ends."""
    try:
        # Mapped, since the hidden states, which are not needed, can run to gigabytes.
        content = torch.load(source, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(source))
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{source} is damaged, or holds more than tensors and plain values. Nothing in it was run."
        ) from error
    try:
        return write_labels(destination, _groups(content["data"] if isinstance(content, dict) else content), False)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{source} is not a list of AutoJudge's records, with `changed_token_indices` and `current_response` "
            f"({error!r})."
        ) from error


def _groups(records: list[Any]) -> Iterator[list[dict[str, Any]]]:
    # Merged files are lists of lists, and a prompt that failed leaves something other than a dict.
    flat = [each for entry in records for each in (entry if isinstance(entry, list) else [entry])]
    if not any(isinstance(record, dict) and record["changed_token_indices"] for record in flat):
        raise ValueError("it has no labels")
    for prompt_id, record in enumerate(flat):
        if isinstance(record, dict):
            [text] = record["current_response"].tolist()
            yield [_row(prompt_id, text, *label) for label in record["changed_token_indices"]]


def _row(prompt_id: int, text: list[int], index: int, important: bool, target: int, draft: int) -> dict[str, Any]:
    if not 0 < index <= len(text):
        raise ValueError(f"a label of record {prompt_id} lies outside its response")
    tokens = {"target_token": int(target), "draft_token": int(draft), "context": text[:index]}
    return {"prompt_id": prompt_id, "important": bool(important), **tokens}
