"""Finds a response's mismatches, and reads their features and SelfJudge scores against one shared prefix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..feature_names import FEATURES, TARGET_FEATURES
from ..features import Mismatches
from ..runtime.forks import walk
from ..runtime.runner import Runner

Features = dict[str, Tensor]  # every feature by name, each [mismatches, width]


class Reading(NamedTuple):
    features: Features
    scores: list[float]
    choices: list[int]  # the target's own token at each mismatch


def read_mismatches(
    runners: Sequence[Runner], slot: int, text: list[int], swaps: Mapping[int, int], suffix_length: int = 0
) -> Reading:
    """`swaps` gives the draft's token at rising positions of `text`. Without a draft model's runner, only the
    target's features are read.

    The score is that of SelfJudge (arXiv 2510.02329): how much the swap changes the target's log-likelihood of the
    token itself and of the `suffix_length` tokens after it, or of as many as there are.
    """
    target, *draft = runners
    names = FEATURES if draft else TARGET_FEATURES
    start, text = min(swaps), text[: max(swaps) + 1 + suffix_length]
    swapped = {at: [token, *text[at + 1 : at + 1 + suffix_length]] for at, token in swaps.items()}
    # The last token of a suffix is predicted, but never read.
    forks = {at: tokens[:-1] or tokens for at, tokens in swapped.items()}
    tokens = {at: [token] for at, token in swaps.items()}
    draft_steps = (step for each in draft for step in walk(each, slot, text[: max(swaps) + 1], start, tokens))
    drafted = ((step.logits[None], cast(Tensor, step.fork.states)[:1]) for step in draft_steps if step.fork)

    features, choices, original, alternative = [], [], [], []
    for at, logits, fork in walk(target, slot, text, start, forks):
        original.append(_log_likelihood(logits[None], text[at : at + 1]))
        if fork is None:
            continue
        draft_logits, draft_state = next(drafted, (None, None))
        mismatch = Mismatches(
            tokens=torch.tensor([swaps[at]], device=logits.device),
            target_logits=logits[None],
            draft_logits=None if draft_logits is None else draft_logits.to(logits.device),
            target_state=cast(Tensor, fork.states)[:1],
            draft_state=draft_state,
        )
        features.append({name: mismatch.features([name]) for name in names})
        choices.append(logits.argmax())
        alternative.append(_log_likelihood(torch.cat([logits[None], fork.logits]), swapped[at]))

    kept = torch.stack(original).tolist()
    scores = [
        changed - sum(kept[at - start : at - start + len(swapped[at])])
        for at, changed in zip(swaps, torch.stack(alternative).tolist(), strict=True)
    ]
    joined = {name: torch.cat([each[name] for each in features]).cpu() for name in names}
    return Reading(joined, scores, torch.stack(choices).tolist())


def _log_likelihood(logits: Tensor, tokens: list[int]) -> Tensor:
    log_probs = logits[: len(tokens)].float().log_softmax(-1)
    return log_probs.gather(1, torch.tensor(tokens, device=logits.device)[:, None]).sum()
