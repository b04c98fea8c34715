"""Files that survive a kill at any moment, and that say which format they are in."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` once it is whole, unless it is deleted again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        if partial.exists():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_atomically(path, (json.dumps(value, indent=indent, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut short or is not JSON ({error}). Restore it, or make it again.") from error


def check_format(path: Path, found_name: Any, found_version: Any, format_name: str, version: int) -> None:
    if found_name != format_name:
        raise ValueError(f"{path} is not a {format_name} file. Check that the path is the one that you meant.")
    if isinstance(found_version, int) and found_version > version:
        raise ValueError(
            f"{path} has format version {found_version}, which is newer than this release reads ({version}). "
            "Upgrade judge_generate."
        )
    if found_version != version:
        raise ValueError(f"{path} has an unknown format version, {found_version!r}. Restore it, or make it again.")


def read_versioned(path: Path, format_name: str, version: int) -> dict[str, Any]:
    """The fields of a JSON file of ours, without `format` and `format_version`."""
    fields = content if isinstance(content := read_json(path), dict) else {}
    check_format(path, fields.pop("format", None), fields.pop("format_version", None), format_name, version)
    return fields


def write_versioned(path: Path, format_name: str, version: int, fields: dict[str, Any]) -> None:
    write_json(path, {"format": format_name, "format_version": version, **fields}, indent=1)
