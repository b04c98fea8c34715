"""The folder in which a long run keeps its results, so that it can resume."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..judge.identity import ModelIdentity
from ..storage import read_json, read_versioned, write_json, write_versioned
from ..tasks.task import Example

FORMAT, FORMAT_VERSION = "judge_generate run", 1


class RunFolder:
    """A JSON record for each prompt. It refuses to mix the records of different models, settings or prompts."""

    def __init__(self, folder: Path, models: dict[str, ModelIdentity], settings: dict[str, Any]) -> None:
        self.folder = folder
        manifest = folder / "run.json"
        if not manifest.exists():
            identities = {role: asdict(identity) for role, identity in models.items()}
            write_versioned(manifest, FORMAT, FORMAT_VERSION, {"settings": settings, "models": identities})
        stored = read_versioned(manifest, FORMAT, FORMAT_VERSION)
        changed = [name for name, value in settings.items() if stored["settings"].get(name) != value]
        changed += [role for role in models if not models[role].is_same_model(ModelIdentity(**stored["models"][role]))]
        if changed:
            raise self._mismatch(" and ".join(changed))

    def read(self, example: Example) -> dict[str, Any] | None:
        if not self._path(example).exists():
            return None
        record = read_json(self._path(example))
        if record.pop("prompt_digest") != _digest(example):
            raise self._mismatch(f"prompt in row {example.id}")
        return record

    def write(self, example: Example, record: dict[str, Any]) -> None:
        write_json(self._path(example), {"prompt_digest": _digest(example), **record})

    def _path(self, example: Example) -> Path:
        return self.folder / "prompts" / f"{example.id:06d}.json"

    def _mismatch(self, what: str) -> ValueError:
        return ValueError(f"{self.folder} holds a run with a different {what}. Undo that, or use a new `output_dir`.")


def _digest(example: Example) -> str:
    return hashlib.sha256(repr(example.prompt).encode()).hexdigest()[:16]


def progress_bar(activity: str, total: int, done: int, disable: bool) -> tqdm:
    # Prompts finish in bursts, so only the overall rate gives a steady estimate of the time left.
    return tqdm(desc=activity, unit="prompt", total=total, initial=done, disable=disable, smoothing=0)
