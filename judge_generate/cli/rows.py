"""Reads rows from a Hub dataset or a file, through `datasets`."""

import csv
import glob
import hashlib
import json
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset, load_dataset
from datasets.exceptions import DatasetGenerationError

from ..mining.table import check_labels_version
from ..tasks.examples import MAX_CHARACTERS, digest_of

BUILDERS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet", ".arrow": "arrow"}
TABLES, TEXTS = (".csv", ".tsv"), (".txt", ".text")
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
MAX_TITLE_ROWS = 30
VERBATIM_COLUMN = "response"  # spans count its characters


def read_rows(
    source: str,
    wanted: Collection[str],
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
) -> Dataset:
    """`wanted` has the lower-case names of columns, of which the rows need one. A text file has a prompt a line."""
    path = Path(source)
    try:
        if path.is_file():
            if subset or split:
                raise ValueError("--subset and --split are for Hub datasets, not files")
            rows = _read_file(path, wanted, encoding)
        elif path.suffix.lower() in (*BUILDERS, *TABLES, *TEXTS):
            raise ValueError("there is no such file")
        else:
            rows = load_dataset(source, subset, split=split or "train")
    except Exception as error:  # the readers share no kind of error
        cause = error.__cause__ if isinstance(error, DatasetGenerationError) and error.__cause__ else error
        if isinstance(cause, UnicodeError):
            remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
            raise ValueError(f"{source} is not in {getattr(cause, 'encoding', 'Unicode')}. {remedy}.") from error
        raise ValueError(f"Cannot read {source}: {str(cause).rstrip('.'):.500}.") from error
    names = {name: plain_name(name) for name in rows.column_names}
    if len(set(names.values())) < len(names):
        raise ValueError(f"{source} has columns that differ only in case or spaces: {list(names)}. Rename one.")
    return rows.rename_columns({name: plain for name, plain in names.items() if name != plain})


def plain_name(name: str) -> str:
    return "_".join(name.lower().split())


def _read_file(path: Path, wanted: Collection[str], encoding: str | None) -> Dataset:
    suffix = path.suffix.lower()
    if suffix not in (*BUILDERS, *TABLES, *TEXTS):
        raise ValueError("save it as .jsonl, .json, .csv, .tsv, .parquet or .txt")
    with path.open("rb") as file:
        start = file.read(4096)
    if not start.strip(b"\xef\xbb\xbf \t\r\n[]"):
        raise ValueError("it has no rows")
    encoding = encoding or json.detect_encoding(start)
    if suffix in BUILDERS:
        if suffix == ".parquet":
            check_labels_version(path)
        options = {"encoding": encoding} if BUILDERS[suffix] == "json" else {}
        if options:
            deque(_lines(path, encoding), maxlen=0)  # the JSON reader hides a wrong encoding among its other errors
        return load_dataset(BUILDERS[suffix], data_files=glob.escape(str(path.resolve())), split="train", **options)

    header = _find_header(path, encoding, wanted, is_text=suffix in TEXTS)

    def rows() -> Iterator[dict[str, Any]]:
        return _table_rows(path, encoding, *header) if header else _lines(path, encoding)

    if next(rows(), None) is None:
        raise ValueError("it has no rows")
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return Dataset.from_generator(rows, fingerprint=digest_of(content, encoding, header))


def _lines(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    with path.open(encoding=encoding) as file:
        yield from ({"prompt": line.strip()} for line in file if line.strip())


def _find_header(path: Path, encoding: str, wanted: Collection[str], is_text: bool) -> tuple[str, int] | None:
    """The separator, and the number of rows above the first that names a wanted column."""
    csv.field_size_limit(MAX_CHARACTERS)
    found = []
    # A spreadsheet saves text with tabs, and a comma in a line of prose separates nothing.
    for separator in "\t" if is_text else SEPARATORS:
        with path.open(encoding=encoding) as file, suppress(csv.Error):
            for number, cells in enumerate(islice(csv.reader(file, delimiter=separator), MAX_TITLE_ROWS)):
                if any(plain_name(cell) in wanted for cell in cells):
                    found.append((number, -len(cells), separator if len(cells) > 1 else NO_SEPARATOR))
                    break
    if found:
        number, _, separator = min(found)
        return separator, number
    if is_text:
        return None
    first = next(_lines(path, encoding), {"prompt": ""})["prompt"]
    raise ValueError(f"it needs a header row with one of the columns {list(wanted)}, but starts with {first!r:.100}")


def _table_rows(path: Path, encoding: str, separator: str, title_rows: int) -> Iterator[dict[str, Any]]:
    with path.open(encoding=encoding) as file:
        titles = csv.reader(file, delimiter=separator)
        header = [plain_name(cell) for cell in next(islice(titles, title_rows, None))]
        names = list(filter(None, header))
        if len(set(names)) < len(names):
            raise ValueError(f"its header names a column twice: {names}")
        reader = csv.reader(file, delimiter=separator, strict=True)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error("it has more cells than the header")
                if any(cell.strip() for cell in cells) and list(map(plain_name, cells)) != header:
                    row = dict(zip(header, cells, strict=False))
                    yield {name: _cell(name, row.get(name, "")) for name in names}
        except csv.Error as error:
            line = titles.line_num + reader.line_num
            raise ValueError(f"line {line} is not well quoted ({error}). Put quotes around its text") from error


def _cell(name: str, text: str) -> str:
    return text if name == VERBATIM_COLUMN else text.strip()
