"""Labels as users see them: a row for each, which holds its own context, so that rows can be filtered and shared."""

import filecmp
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage import replacing
from ..tasks.examples import Example
from .store import LABEL_FIELDS, Label, check_schema_format

FORMAT, FORMAT_VERSION = "judge_generate labels", 1
MINED_LABELS = "labels.arrow"  # in `output_dir`; Arrow, so that `datasets` can map it into memory

SCHEMA = pa.schema(
    [("prompt_id", pa.int64()), *LABEL_FIELDS, ("context", pa.list_(pa.int32()))],
    metadata={"format": FORMAT, "format_version": str(FORMAT_VERSION)},
)


def label_rows(example: Example, response: list[int], labels: list[Label]) -> list[dict[str, Any]]:
    return [
        {"prompt_id": example.prompt_id, **label._asdict(), "context": example.prompt + response[: label.position]}
        for label in labels
    ]


def write_labels(path: Path, groups: Iterable[Sequence[Mapping[str, Any]]], with_scores: bool) -> int:
    """Write a Parquet or an Arrow file, by its suffix, one group of rows at a time. Returns the number of rows."""
    schema = SCHEMA if with_scores else SCHEMA.remove(SCHEMA.get_field_index("score"))
    open_writer = pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_stream
    count = 0
    with replacing(path) as partial:
        with open_writer(str(partial), schema) as writer:
            for rows in filter(None, groups):
                writer.write_table(pa.Table.from_pylist(rows, schema))
                count += len(rows)
        # `train()` mines again, and Windows cannot replace a file that an earlier result still maps.
        if path.exists() and filecmp.cmp(partial, path, shallow=False):
            partial.unlink()
    return count


def check_labels_version(path: Path) -> None:
    """Other Parquet files pass."""
    schema = pq.read_schema(path)
    if (schema.metadata or {}).get(b"format") == FORMAT.encode():
        check_schema_format(path, schema, FORMAT, FORMAT_VERSION)
