"""The rule that asks a trained judge."""

import copy

from torch import Tensor

from ..features import Mismatches
from ..judge.head import Judge
from .rules import Rule


class JudgeRule(Rule):
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.threshold = judge.threshold
        self.reads = judge.config.features
        self.strict_tokens = judge.config.strict_tokens

    def risk(self, mismatches: Mismatches) -> Tensor:
        if self.judge.bias.device != mismatches.tokens.device:
            self.judge = copy.deepcopy(self.judge).to(mismatches.tokens.device)  # the caller's stays where it is
        return self.judge(mismatches.features(self.judge.config.features))
