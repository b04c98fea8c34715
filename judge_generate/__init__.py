"""Speculative decoding that keeps harmless differences. Importing it adds `judge=` to `generate`.

Each name loads on first use. So decoding needs neither scikit-learn nor datasets, and `--help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .decoding.hook import install, uninstall

if TYPE_CHECKING:
    from .acceptance.guards import Guards as Guards
    from .acceptance.rules import Divergence as Divergence
    from .acceptance.rules import Exact as Exact
    from .acceptance.rules import Margin as Margin
    from .acceptance.rules import Rule as Rule
    from .acceptance.rules import TopK as TopK
    from .decoding.generate import generate as generate
    from .decoding.rows import JudgeStats as JudgeStats
    from .decoding.trace import Trace as Trace
    from .drafters.budget import Tree as Tree
    from .drafters.drafting import Drafting as Drafting
    from .drafters.eagle_head import EagleHead as EagleHead
    from .drafters.medusa import MedusaHead as MedusaHead
    from .drafters.model import JudgeCandidateGenerator as JudgeCandidateGenerator
    from .evaluation.evaluator import Evaluator as Evaluator
    from .evaluation.report import Report as Report
    from .features import Mismatches as Mismatches
    from .integrations.tensorrt_llm import RelaxedAcceptance as RelaxedAcceptance
    from .judge.calibration import Calibration as Calibration
    from .judge.config import JudgeConfig as JudgeConfig
    from .judge.head import Judge as Judge
    from .runtime.optimize import optimize as optimize
    from .tasks import Task as Task
    from .training.arguments import JudgeTrainingArguments as JudgeTrainingArguments
    from .training.autojudge import AutoJudgeTrainer as AutoJudgeTrainer
    from .training.selfjudge import SelfJudgeTrainer as SelfJudgeTrainer
    from .training.trainer import JudgeTrainer as JudgeTrainer

_EXPORTS = {
    "acceptance.guards": ["Guards"],
    "acceptance.rules": ["Divergence", "Exact", "Margin", "Rule", "TopK"],
    "decoding.generate": ["generate"],
    "decoding.rows": ["JudgeStats"],
    "decoding.trace": ["Trace"],
    "drafters.budget": ["Tree"],
    "drafters.drafting": ["Drafting"],
    "drafters.eagle_head": ["EagleHead"],
    "drafters.medusa": ["MedusaHead"],
    "drafters.model": ["JudgeCandidateGenerator"],
    "evaluation.evaluator": ["Evaluator"],
    "evaluation.report": ["Report"],
    "features": ["Mismatches"],
    "integrations.tensorrt_llm": ["RelaxedAcceptance"],
    "judge.calibration": ["Calibration"],
    "judge.config": ["JudgeConfig"],
    "judge.head": ["Judge"],
    "runtime.optimize": ["optimize"],
    "tasks": ["Task"],
    "training.arguments": ["JudgeTrainingArguments"],
    "training.autojudge": ["AutoJudgeTrainer"],
    "training.selfjudge": ["SelfJudgeTrainer"],
    "training.trainer": ["JudgeTrainer"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = ["install", "uninstall"]
__all__ += _MODULES

install()

if not TYPE_CHECKING:  # a type checker would take any name to exist

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f".{_MODULES[name]}", __name__), name)
        except ModuleNotFoundError as error:
            raise ImportError(f"{name} needs {error.name}. Install judge_generate with its `train` extra.") from error

    def __dir__() -> list[str]:
        return __all__
