"""The batch as plain `generate` shows it: a padded rectangle that grows by one column at a time.

Rows advance at their own pace, so a column is released when the slowest row reaches it. A row that a stopping
criterion then ends loses what it had written ahead.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from .rows import Row


class Recording:
    """Gathers one vector a token from rows at different places, into one `[rows, vocabulary]` tensor a column."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.waiting: dict[Row, deque[Tensor]] = {row: deque() for row in rows}
        self.columns: tuple[Tensor, ...] = ()

    def add(self, rows: Sequence[Row], vectors: Tensor) -> None:
        for row, vector in zip(rows, vectors, strict=True):
            self.waiting[row].append(vector.clone())

    def release(self, present: Sequence[Row]) -> None:
        found = {row: self.waiting[row].popleft() for row in present}
        zeros = torch.zeros_like(found[present[0]])
        self.columns += (torch.stack([found.get(row, zeros) for row in self.waiting]),)


class Columns:
    """With `pad_token` None, a stopped row goes on until all have stopped, as it does in plain `generate`."""

    def __init__(
        self,
        input_ids: Tensor,
        rows: Sequence[Row],
        pad_token: int | None,
        criteria: StoppingCriteriaList,
        streamer: Any,
        recorded: Sequence[str],
    ) -> None:
        self.sequences = input_ids
        self.rows = rows
        self.pad_token = pad_token
        self.criteria = criteria
        self.streamer = streamer
        self.recordings = {name: Recording(rows) for name in recorded}
        self.stopped: set[Row] = set()
        self.released = 0

    def recorded(self, name: str) -> Any:
        return self.recordings[name].columns if name in self.recordings else None

    def release(self) -> None:
        while True:
            present = {row: self._end(row) for row in self.rows if len(row.tokens) > self._end(row)}
            if not present or not all(row in present or row.finished for row in self.rows):
                return
            column = torch.tensor([row.tokens[present[row]] if row in present else self.pad_token for row in self.rows])
            self.sequences = torch.cat([self.sequences, column.to(self.sequences.device)[:, None]], dim=1)
            self.released += 1
            for recording in self.recordings.values():
                recording.release(list(present))
            if self.criteria:
                self._stop_rows()
            if self.streamer is not None:
                judged = any(index in row.judged for row, index in present.items())
                (getattr(self.streamer, "put_judged", self.streamer.put) if judged else self.streamer.put)(column)

    def _end(self, row: Row) -> int:
        return row.prompt_length + self.released

    def _stop_rows(self) -> None:
        stops = self.criteria(self.sequences, self.recorded("scores")).tolist()
        self.stopped.update(row for row, stop in zip(self.rows, stops, strict=True) if stop)
        if self.pad_token is not None or len(self.stopped) == len(self.rows):
            for row in self.stopped:
                if len(row.tokens) > self._end(row):
                    row.cut(self._end(row))
                row.finished = True
