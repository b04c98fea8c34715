"""Speculative decoding that keeps harmless differences. Importing it adds `judge=` to `generate`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .acceptance.guards import Guards
from .acceptance.rules import Divergence, Exact, Margin, Rule, TopK
from .decoding.generate import generate
from .decoding.hook import install, uninstall
from .decoding.rows import JudgeStats
from .decoding.trace import Trace
from .drafters.budget import Tree
from .drafters.drafting import Drafting
from .drafters.eagle_head import EagleHead
from .drafters.medusa import MedusaHead
from .drafters.model import JudgeCandidateGenerator
from .features import Mismatches
from .judge.calibration import Calibration
from .judge.config import JudgeConfig
from .judge.head import Judge
from .runtime.optimize import optimize
from .tasks import Task
from .training.arguments import JudgeTrainingArguments

if TYPE_CHECKING:
    from .evaluation.evaluator import Evaluator
    from .evaluation.report import Report
    from .training.autojudge import AutoJudgeTrainer
    from .training.selfjudge import SelfJudgeTrainer
    from .training.trainer import JudgeTrainer

_LAZY_MODULES = {
    "AutoJudgeTrainer": ".training.autojudge",
    "Evaluator": ".evaluation.evaluator",
    "JudgeTrainer": ".training.trainer",
    "Report": ".evaluation.report",
    "SelfJudgeTrainer": ".training.selfjudge",
}

__all__ = [
    "AutoJudgeTrainer",
    "Calibration",
    "Divergence",
    "Drafting",
    "EagleHead",
    "Evaluator",
    "Exact",
    "Guards",
    "Judge",
    "JudgeCandidateGenerator",
    "JudgeConfig",
    "JudgeStats",
    "JudgeTrainer",
    "JudgeTrainingArguments",
    "Margin",
    "MedusaHead",
    "Mismatches",
    "Report",
    "Rule",
    "SelfJudgeTrainer",
    "Task",
    "TopK",
    "Trace",
    "Tree",
    "generate",
    "install",
    "optimize",
    "uninstall",
]

install()


def __getattr__(name: str) -> Any:
    """These load on first use, so that decoding needs neither scikit-learn nor datasets."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(_LAZY_MODULES[name], __name__), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs {error.name}. Install judge_generate with its `train` extra.") from error
