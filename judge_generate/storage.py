"""Files that survive a kill at any moment, and that say which format they are in."""

import json
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    partial.replace(path)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_atomically(path, (json.dumps(value, indent=indent, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut short or is not JSON ({error}). Restore it, or make it again.") from error


def read_versioned(path: Path, format_name: str, version: int) -> dict[str, Any]:
    """The fields of a JSON file of ours, without `format` and `format_version`."""
    fields = read_json(path)
    if not isinstance(fields, dict) or fields.pop("format", None) != format_name:
        raise ValueError(f"{path} is not a {format_name} file. Check that the path is the one that you meant.")
    found = fields.pop("format_version", None)
    if isinstance(found, int) and found > version:
        raise ValueError(
            f"{path} has format version {found}, which is newer than this release reads ({version}). "
            "Upgrade judge_generate."
        )
    if found != version:
        raise ValueError(f"{path} has an unknown format version, {found!r}. Restore it, or make it again.")
    return fields


def write_versioned(path: Path, format_name: str, version: int, fields: dict[str, Any]) -> None:
    write_json(path, {"format": format_name, "format_version": version, **fields}, indent=1)
