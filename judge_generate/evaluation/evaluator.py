"""`Evaluator`: measures and calibrates any judge or rule on a pair of models."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from .. import compat
from ..acceptance.rules import Divergence, Exact, Margin, Rule, TopK
from ..compat import CausalLM
from ..decoding.arguments import checked_config, fixed_window, resolve_rule
from ..decoding.generate import resolve_guards
from ..decoding.loop import Decoder
from ..drafters.drafting import Drafting
from ..judge.calibration import Calibration
from ..judge.head import Judge
from ..judge.identity import ModelIdentity
from ..mining.inputs import check_fit, dataset_names, pair_up
from ..runtime.optimize import arithmetic
from ..tasks import NO_TASK, TaskLike
from ..tasks.examples import Examples, Rows, digest_of
from .calibration import calibrate, check_budget
from .comparison import Comparison
from .evaluation import Contender, evaluate
from .outcomes import OutcomeStore
from .report import Report
from .settings import Setting
from .timing import Timer

FREE_RULES = (TopK(2), Margin(1), Divergence(0.5))
Data = Rows | Sequence[Rows]


@dataclass
class Evaluator:
    """A dataset is a `datasets.Dataset` or a list of dicts. With a list of tasks, give a list of datasets.

    Args:
        assistant_model: A draft model, a head or a `Drafting`.
        output_dir: Holds each prompt's outcome, from which every call resumes, and the reports.
        batch_size: Prompts decoded side by side. It changes no text, and timing is always of one request.
        num_assistant_tokens: The window that you will pass to `generate`, if any.
        trained_on: Digests of the prompts that a judge was fitted on, which are refused.
    """

    model: CausalLM
    assistant_model: Any
    processing_class: Any
    task: TaskLike | Sequence[TaskLike | None] | None = None
    _: KW_ONLY
    output_dir: str | PathLike[str]
    max_new_tokens: int = 256
    batch_size: int = 6
    num_assistant_tokens: int | None = None
    allow_unsandboxed_code: bool = False
    disable_tqdm: bool = False
    trained_on: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "batch_size"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"`{name}` must be a positive integer, got {value!r}.")
        fixed_window({"num_assistant_tokens": self.num_assistant_tokens})
        self.tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        self.drafting = Drafting.of(self.assistant_model).eval()
        self.drafting.check_saved(self.model.eval(), self.tokenizer)
        checked_config(self.model, {"do_sample": False})

    def calibrate(
        self,
        judge: Judge | Rule,
        dataset: Data,
        max_quality_drop: float = 0.02,
        *,
        thresholds: Iterable[float] | None = None,
        name: str | None = None,
    ) -> Calibration:
        """The loosest threshold that is shown to lose at most `max_quality_drop` on prompts like these.

        A `Judge` takes the result and its threshold, which is 0 (lossless) if none is certified. Without `thresholds`,
        the first few prompts choose them. `name` is what the card calls the rows.
        """
        check_budget(max_quality_drop)
        if not isinstance(judge, Judge | Rule) or isinstance(judge, Exact):
            raise ValueError(f"Give a loaded Judge to calibrate, or a rule such as Margin(1). Got {judge!r:.80}.")
        setting = self.setting(judge)
        checked = None if thresholds is None else [each.threshold for each in self._settings(judge, thresholds)]
        comparison = self.comparison(dataset)
        result = calibrate(comparison, setting, float(max_quality_drop), checked, **self._conditions(comparison, name))
        if isinstance(judge, Judge):
            judge.config.calibration, judge.threshold = result, result.threshold
        return result

    def evaluate(
        self,
        dataset: Data,
        judges: Any = (),
        *,
        rules: Iterable[Rule] | None = None,
        thresholds: Iterable[float] | Mapping[str, Iterable[float]] | None = None,
        timed_prompts: int = 10,
        name: str | None = None,
    ) -> Report:
        """Quality on every prompt and speed on `timed_prompts` of them, saved as JSON and HTML in `output_dir/reports`.

        `judges` is a `Judge`, a folder or a Hub id, or a list or dict of them. Each runs at its own threshold, or at
        each of `thresholds`, which may be a dict by name too. A `Judge` records its figures, for its card.
        """
        if type(timed_prompts) is not int or timed_prompts < 0:
            raise ValueError(f"`timed_prompts` must be an integer of at least 0, got {timed_prompts!r}.")
        if rules is None:
            rules = [each for each in FREE_RULES if self.drafting.gives.issuperset(each.reads)]
        named, contenders = _named(judges), []
        if not isinstance(thresholds, Mapping):
            shared = list(thresholds) if isinstance(thresholds, Iterable) else thresholds
            thresholds = {} if shared is None else dict.fromkeys(named or ["judge"], shared)
        if unknown := [each for each in thresholds if each not in named]:
            raise ValueError(f"`thresholds` are for the `judges`, and none of them is called {unknown[0]!r}.")
        for family, judge in [*((type(rule).__name__, rule) for rule in rules), *named.items()]:
            judge = Judge.from_pretrained(judge) if isinstance(judge, str | PathLike) else judge
            tried = thresholds.get(family, _still_open(judge))
            settings = [self.setting(judge)] if tried is None else self._settings(judge, tried)
            contenders += [Contender(family, judge, setting) for setting in settings]
        if len({each.name for each in contenders}) < len(contenders):
            raise ValueError("Two of the judges or rules have one name. Give `judges` as a dict, with a name for each.")

        comparison = self.comparison(dataset)
        conditions = self._conditions(comparison, name)
        timer = Timer(self.model, self.drafting, self.tokenizer, self.max_new_tokens, self.num_assistant_tokens)
        report = evaluate(comparison, contenders, timer, timed_prompts, conditions)
        for each in contenders:
            if isinstance(each.judge, Judge):
                each.judge.config.record_quality(report.card_entry(each.name))
        identity = digest_of(list(comparison.prompts), [each.setting.key for each in contenders], conditions)
        stem = re.sub(r"\W+", "-", f"{conditions['rows'][:40]} {identity[:8]}")
        report.path = Path(self.output_dir, "reports", f"{stem}.json")
        if comparison.store.processes.is_main:
            report.save(report.path)
        return report

    def comparison(self, dataset: Data) -> Comparison:
        examples = Examples(*pair_up(self.task, dataset, self.allow_unsandboxed_code), self.tokenizer)
        check_fit(examples, self.model, self.drafting, self.max_new_tokens)
        check_held_out(examples, self.trained_on)
        conditions = {
            "max_new_tokens": self.max_new_tokens,
            "window": self.num_assistant_tokens or self.decoder(()).planner.policy,
            "stop_tokens": sorted(compat.stop_token_ids(self.model.generation_config)),
            "arithmetic": {"target": arithmetic(self.model), "draft": self.drafting.arithmetic},
        }
        store = OutcomeStore(Path(self.output_dir, "outcomes", digest_of(conditions)[:8]))
        store.claim({"target": ModelIdentity.of(self.model), "draft": self.drafting.identity(self.model)}, conditions)
        return Comparison(examples, store, self.decoder, self.max_new_tokens, self.disable_tqdm)

    def setting(self, judge: Any, threshold: float | None = None) -> Setting:
        return Setting.of(*resolve_rule(judge, threshold, self.model, self.drafting))

    def _settings(self, judge: Any, thresholds: Iterable[float]) -> list[Setting]:
        listed = list(dict.fromkeys(thresholds)) if isinstance(thresholds, Iterable) else []
        if not listed or not all(listed):
            raise ValueError(f"`thresholds` must list numbers above 0, which is lossless. Got {thresholds!r:.80}.")
        return [self.setting(judge, threshold) for threshold in listed]

    def _conditions(self, comparison: Comparison, name: str | None) -> dict[str, Any]:
        examples = comparison.examples
        names = dataset_names(examples.datasets) or [task.name for task in examples.tasks if task is not NO_TASK]
        rows = name or " + ".join(dict.fromkeys(names)) or "prompts"
        return {"rows": rows, "max_new_tokens": self.max_new_tokens, "window": self.num_assistant_tokens}

    def decoder(self, rules: Sequence[Rule]) -> Decoder:
        model, config = self.model, self.model.generation_config
        return Decoder(
            model,
            self.drafting.drafter(model, self.batch_size, self.num_assistant_tokens),
            compat.stop_token_ids(config),
            rules,
            self.num_assistant_tokens,
            as_if_alone=True,
            keeps_log_probs=True,
            guards=resolve_guards(None, Exact(), model, config, self.tokenizer),
        )


def check_held_out(examples: Examples, trained_on: Collection[str]) -> None:
    """Whether quality can be measured on them."""
    for task in examples.tasks:
        task.check()
    for example in examples if trained_on else ():
        if example.digest in trained_on or digest_of(example.prompt) in trained_on:
            raise ValueError(f"{example.name} is among the training prompts, which would flatter the judge. Drop them.")


def _still_open(judge: Any) -> list[float] | None:
    """A judge that calibration left lossless would only repeat lossless decoding."""
    if not isinstance(judge, Judge) or judge.threshold or (result := judge.config.calibration) is None:
        return None
    finished = [each for each in result.curve if each["prompts"] == result.prompts]
    return [each["threshold"] for each in finished or result.curve[:1]]


def _named(judges: Any) -> dict[str, Any]:
    if isinstance(judges, Mapping):
        return {str(name): judge for name, judge in judges.items()}
    listed = list(judges) if isinstance(judges, list | tuple) else [judges]
    return {"judge" if len(listed) == 1 else f"judge {number}": each for number, each in enumerate(listed, 1)}
