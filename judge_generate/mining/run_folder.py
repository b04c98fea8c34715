"""The folder in which a long run keeps its results, so that it can resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ..judge.identity import ModelIdentity
from ..storage import read_versioned, write_versioned
from ..tasks.examples import Example
from .processes import Processes, processes

FORMAT, FORMAT_VERSION = "judge_generate run", 1
MANIFEST = "run.json"


class RunFolder:
    """It refuses to mix the results of different models, settings or prompts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes = processes()

    def claim(self, models: dict[str, ModelIdentity], settings: dict[str, Any]) -> None:
        """Start a run, or check that the one here is the same. Every process must call it."""
        folder = self.folder
        manifest = folder / MANIFEST
        # A run that failed before its first result has nothing to protect, and its settings are probably being mended.
        if self.processes.is_main and not any(folder.glob("*/*")):
            identities = {role: asdict(identity) for role, identity in models.items()}
            write_versioned(manifest, FORMAT, FORMAT_VERSION, {"settings": settings, "models": identities})
        self.processes.wait()
        if not manifest.exists():
            raise ValueError(
                f"{manifest} is missing. Restore it, or use a new `output_dir`. Processes on several machines need one "
                "that they all share."
            )
        stored_models, stored_settings = self.manifest()
        changed = [name for name, value in settings.items() if stored_settings.get(name) != value]
        changed += [role for role in models if not models[role].is_same_model(stored_models[role])]
        if changed:
            raise self._mismatch(" and ".join(changed))
        self.processes.wait()  # so that none starts long work if another has refused

    def manifest(self) -> tuple[dict[str, ModelIdentity], dict[str, Any]]:
        """The run's models by role, and its settings."""
        stored = read_versioned(self.folder / MANIFEST, FORMAT, FORMAT_VERSION)
        return {role: ModelIdentity(**fields) for role, fields in stored["models"].items()}, stored["settings"]

    def check_digest(self, example: Example, digest: str) -> None:
        if digest != example.digest:
            raise self._mismatch(f"prompt or reference in {example.name.lower()}")

    def _mismatch(self, what: str) -> ValueError:
        return ValueError(f"{self.folder} holds a run with a different {what}. Undo that, or use a new `output_dir`.")


@contextmanager
def exclusive(folder: Path, processes: Processes) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / f".{processes.index}.lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or stop it.") from None
    with lock:
        yield


def progress_bar(activity: str, total: int, done: int, disable: bool) -> tqdm:
    layout = "{l_bar}{bar}| {n:.1f}/{total} prompts [{elapsed}<{remaining}{postfix}]"
    # Prompts finish in bursts, so only the overall rate gives a steady estimate of the time left.
    return tqdm(desc=activity, total=total, initial=done, disable=disable, smoothing=0, miniters=0, bar_format=layout)
