"""The label store: a small file of labels for each prompt, with the features apart."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import safetensors.torch
from torch import Tensor

from ..storage import write_atomically
from ..tasks.task import Example
from .run_folder import RunFolder


class Label(NamedTuple):
    position: int  # index in the response
    target_token: int
    draft_token: int
    important: bool


@dataclass
class Search:
    """How far one prompt has got. Every label's context is a prefix of `response`."""

    response: list[int]
    status: Literal["searching", "mined", "no_answer", "wrong_answer", "too_long"] = "searching"
    labels: list[Label] = field(default_factory=list)


class LabelStore(RunFolder):
    def load(self, example: Example) -> Search | None:
        record = self.read(example)
        if record is None:
            return None
        return Search(record["response"], record["status"], [Label(*label) for label in record["labels"]])

    def save(self, example: Example, search: Search) -> None:
        self.write(example, asdict(search))

    def is_done(self, example: Example) -> bool:
        search = self.load(example)
        if search is None or search.status == "searching":
            return False
        return not search.labels or self._features_path(example).exists()

    def searches(self, examples: Iterable[Example]) -> dict[int, Search]:
        return {example.id: search for example in examples if (search := self.load(example))}

    def save_features(self, example: Example, features: dict[str, Tensor]) -> None:
        write_atomically(self._features_path(example), safetensors.torch.save(features))

    def load_features(self, example: Example) -> dict[str, Tensor]:
        """Every feature by name, each `[labels, width]`."""
        return safetensors.torch.load(self._features_path(example).read_bytes())

    def _features_path(self, example: Example) -> Path:
        return self.folder / "features" / f"{example.id:06d}.safetensors"
