"""Applies a call's logits processors to rows that are at different places."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from ..acceptance.verify import Scores
from .columns import Columns
from .rows import Row

# These read nothing but the scores.
WARPERS = {
    *(hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.TopHLogitsWarper, hf.MinPLogitsWarper),
    *(hf.TypicalLogitsWarper, hf.EpsilonLogitsWarper, hf.EtaLogitsWarper, hf.LogitNormalization),
}
# These read a row's tokens too, but remember nothing and treat all rows alike.
ROW_WISE = {
    *(hf.RepetitionPenaltyLogitsProcessor, hf.NoRepeatNGramLogitsProcessor, hf.InfNanRemoveLogitsProcessor),
    *(hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor, hf.ExponentialDecayLengthPenalty),
    *(hf.SequenceBiasLogitsProcessor, hf.NoBadWordsLogitsProcessor),
    *(hf.SuppressTokensLogitsProcessor, hf.SuppressTokensAtBeginLogitsProcessor),
    *(hf.ForcedBOSTokenLogitsProcessor, hf.ForcedEOSTokenLogitsProcessor),
}


class Processors:
    """Each call stands for exactly one emitted token in each of its rows.

    A processor that we do not know may keep a state for each row of the batch, as grammars do. It gets the very calls
    that plain `generate` would make, so the rows have to advance `in_lockstep`.
    """

    def __init__(self, processors: Sequence[Any], columns: Columns, sample: bool) -> None:
        self.columns = columns
        self.sample = sample
        self.index = {row: index for index, row in enumerate(columns.rows)}
        split = next((i for i, each in enumerate(processors) if type(each) in WARPERS), len(processors))
        self.leading, self.trailing = (hf.LogitsProcessorList(p) for p in (processors[:split], processors[split:]))
        self.draft_warpers = [each for each in self.trailing if type(each) in WARPERS]
        is_known = {*map(type, self.leading)} <= ROW_WISE and len(self.draft_warpers) == len(self.trailing)
        self.in_lockstep = not is_known or len(columns.rows) == 1

    def __call__(self, rows: Sequence[Row], logits: Tensor) -> Scores:
        scores = logits.to(self.columns.sequences.device, torch.float32, copy=True)
        self._record("logits", rows, scores)
        unwarped, final = self._whole_batch(rows, scores) if self.in_lockstep else self._row_by_row(rows, scores)
        self._record("scores", rows, final)
        return Scores(unwarped.to(logits.device), final.to(logits.device))

    def draft_probs(self, logits: Tensor) -> Tensor:
        """What the draft samples from. Any distribution is right; one near the target's is accepted more often."""
        # An overflow in the draft must cost only speed.
        scores = logits.float().nan_to_num(posinf=0.0, neginf=-1e4)
        for warper in self.draft_warpers:
            scores = warper(None, scores)
        return scores.softmax(-1)

    def _whole_batch(self, rows: Sequence[Row], logits: Tensor) -> tuple[Tensor, Tensor]:
        indices = [self.index[row] for row in rows]
        scores: Any = logits.new_zeros(len(self.index), logits.shape[1])
        scores[indices] = logits
        sequences: Any = self.columns.sequences
        scores = self.leading(sequences, scores)
        return scores[indices], self.trailing(sequences, scores)[indices]

    def _row_by_row(self, rows: Sequence[Row], logits: Tensor) -> tuple[Tensor, Tensor]:
        scores: Any = logits
        if self.leading:
            scores = torch.cat([self._one_row(row, each) for row, each in zip(rows, logits.split(1), strict=True)])
        unread: Any = self.columns.sequences
        return scores, self.trailing(unread, scores)

    def _one_row(self, row: Row, scores: Tensor) -> Tensor:
        index = self.index[row]
        released = self.columns.sequences[index : index + 1]
        ahead = row.tokens[row.prompt_length + self.columns.released :]
        sequence = torch.cat([released, released.new_tensor([ahead])], dim=1)
        for processor in self.leading:
            # The repetition penalty knows each row's padding.
            if isinstance(padding := getattr(processor, "prompt_ignore_length", None), Tensor):
                processor = copy.copy(processor)
                processor.prompt_ignore_length = padding[index : index + 1]
            scores = processor(sequence, scores)
        return scores

    def _record(self, name: str, rows: Sequence[Row], vectors: Tensor) -> None:
        if name in self.columns.recordings:
            self.columns.recordings[name].add(rows, vectors)
