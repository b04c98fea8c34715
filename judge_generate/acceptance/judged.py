"""The rule that asks a trained judge."""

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
        return self.judge(mismatches.features(self.judge.config.features))
