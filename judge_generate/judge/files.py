"""Finds and reads a judge's files, in a folder or on the Hub."""

from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from safetensors import SafetensorError
from torch import Tensor

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
BUNDLED = Path(__file__).parent / "bundled"


def locate(source: str | PathLike[str], filename: str, subfolder: str | None, what: str, **hub_options: Any) -> Path:
    if Path(source).exists() or not isinstance(source, str):
        if hub_options.get("revision") is not None:
            raise ValueError(f"{source} is a folder, which has no `revision`. Leave that out, or give a Hub id.")
        path = Path(source, subfolder or "", filename)
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. Give the folder that holds a {what}'s {CONFIG} and {WEIGHTS}.")
        return path
    try:
        return Path(hf_hub_download(source, filename, subfolder=subfolder, **hub_options))
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
        raise FileNotFoundError(
            f"{source!r} is not a folder, and the Hub gave no {filename} for it. Check the name and the revision, "
            f"and log in if the {what} is private. Offline, it must have been loaded before. "
            f"The Hub client said: {error}"
        ) from error


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not safetensors ({error}). Fetch or save it again.") from error
