"""Fits a student to the target's probabilities on its own responses."""

import random
import time
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from tqdm.auto import tqdm
from transformers import get_cosine_schedule_with_warmup

from .. import compat
from ..compat import CausalLM
from ..judge.identity import weight_of
from ..storage import replacing
from .responses import Text

TEXTS_A_STEP = 2
SECONDS_BETWEEN_SAVES = 300


class Lessons:
    """The target's probabilities, over the tokens that occur. The target itself need not stay in memory."""

    def __init__(self, model: CausalLM, paths: Sequence[Path], device: torch.device | str) -> None:
        self.paths = paths
        occurring = {token for path in paths for token in Text.read(path).tokens.tolist()}
        self.vocabulary = torch.tensor(sorted(occurring), device=device)
        self.output = weight_of(model.get_output_embeddings()).detach()[sorted(occurring)].to(device, torch.float32)

    def probabilities(self, states: Tensor) -> Tensor:
        return linear(states, self.output).softmax(-1)


def draft_loss(draft: CausalLM, lessons: Lessons, text: Text) -> Tensor:
    last = compat.text_config(draft).vocab_size - 1  # the target's may be padded further
    output = draft(
        text.tokens[None, :-1].clamp(max=last), use_cache=False, logits_to_keep=len(text.tokens) - text.start
    )
    log_probs = output.logits[0, text.start - len(text.tokens) :].log_softmax(-1)[:, lessons.vocabulary.clamp(max=last)]
    return -(lessons.probabilities(text.states[text.start - 1 :]) * log_probs).sum(-1).mean()


def teach(
    student: nn.Module,
    loss_of: Callable[[Text], Tensor],
    lessons: Lessons,
    epochs: int,
    learning_rate: float,
    checkpoint: Path,
) -> None:
    """In place. It goes on from `checkpoint`, which must be of the same run."""
    paths = lessons.paths
    order = [path for epoch in range(epochs) for path in random.Random(epoch).sample(paths, len(paths))]
    steps = list(batched(order, TEXTS_A_STEP))  # noqa: B911
    optimizer = torch.optim.AdamW(student.parameters(), learning_rate, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(steps) // 20, len(steps))
    parts = student, optimizer, schedule
    if checkpoint.exists():
        for part, state in zip(parts, torch.load(checkpoint, "cpu", weights_only=True), strict=True):
            part.load_state_dict(state)

    done, saved_at = schedule.last_epoch, time.monotonic()
    for step in (bar := tqdm(steps[done:], desc="Teaching", total=len(steps), initial=done, unit="step")):
        for path in step:
            loss = loss_of(Text.read(path, lessons.output.device))
            torch.autograd.backward(loss)
        if not nn.utils.clip_grad_norm_(student.parameters(), 1.0).isfinite():
            raise ValueError("Teaching has diverged. Lower the learning rate.")
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
        if time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
            with replacing(checkpoint) as partial:
                torch.save([part.state_dict() for part in parts], partial)
            saved_at = time.monotonic()
