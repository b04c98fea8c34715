"""`JudgeTrainer`: fits a judge on given labels and measures what it costs. Its subclasses mine their own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from datasets import Dataset

from .. import compat
from ..acceptance.guards import control_tokens
from ..compat import CausalLM
from ..decoding.loop import Decoder
from ..drafters.drafting import Drafting
from ..evaluation.evaluator import Data, Evaluator
from ..evaluation.report import Report
from ..feature_names import DRAFT_FEATURES
from ..judge.calibration import Calibration
from ..judge.config import JudgeConfig
from ..judge.head import Judge
from ..judge.identity import ModelIdentity
from ..mining.given import GivenLabelReader, MarkedResponses, given_examples
from ..mining.hub import push_labels
from ..mining.inputs import check_fit, dataset_names, each_of, pair_up
from ..mining.miner import ExampleList
from ..mining.processes import processes
from ..mining.run_folder import exclusive
from ..mining.store import Label, LabelStore, Search
from ..mining.table import MINED_LABELS, label_rows, write_labels
from ..tasks import Task, TaskLike, task_identity
from ..tasks.examples import Examples, Rows, digest_of
from .arguments import JudgeTrainingArguments
from .fit import CANDIDATES, TARGET_ONLY_CANDIDATES, Fit, fit_head
from .labels import gather_labels

SELFJUDGE_ARGUMENTS = ("threshold_prompts", "unimportant_share", "score_threshold")


class JudgeTrainer:
    """A dataset is a `datasets.Dataset` or a list of dicts. With a list of tasks, give a list of datasets.

    `assistant_model` is a draft model, a head or a `Drafting`. Bad input is refused here, before any long work.
    """

    has_scores: ClassVar[bool] = False

    def __init__(
        self,
        model: CausalLM,
        assistant_model: Any,
        processing_class: Any,
        task: TaskLike | Sequence[TaskLike | None] | None = None,
        *,
        args: JudgeTrainingArguments,
        train_dataset: Data,
        eval_dataset: Data | None = None,
    ) -> None:
        processing_class = getattr(processing_class, "tokenizer", processing_class)  # a processor holds one
        drafting = self.drafting = Drafting.of(assistant_model).eval()
        drafting.check_saved(model, processing_class)
        if drafting.kind != "model" and not DRAFT_FEATURES.isdisjoint(args.features or ()):
            raise ValueError(f"A judge for {drafting.name} reads only the target. Leave the draft's `features` out.")
        self.model = model.eval()
        self.processing_class = processing_class
        self.task = task
        self.args = args
        self.output_dir = Path(args.output_dir)
        self.models = {"target": ModelIdentity.of(model), "draft": drafting.identity(model)}
        self.tasks, datasets = pair_up(task, train_dataset, args.allow_unsandboxed_code)
        self.dataset_names = list(args.dataset_names) or dataset_names(datasets)
        self.train_examples = self.read_examples(self.tasks, datasets, processing_class, args)
        check_fit(self.train_examples, model, drafting, args.max_new_tokens)
        self.has_spans = isinstance(self.train_examples, MarkedResponses)
        self.eval_dataset = None
        if eval_dataset is not None:
            held_out = Examples(*pair_up(task, eval_dataset, args.allow_unsandboxed_code), processing_class)
            check_fit(held_out, model, drafting, args.max_new_tokens)
            self.eval_dataset = held_out.datasets
        self.processes = processes()
        self.judge: Judge | None = None
        self.fit: Fit | None = None

    @classmethod
    def read_examples(
        cls, tasks: Sequence[Task], datasets: Sequence[Rows], tokenizer: Any, args: JudgeTrainingArguments
    ) -> ExampleList:
        """The training rows. This makes the checks that need no model."""
        args.refuse(("skip_wrong_answers", "skip_longer_than", *SELFJUDGE_ARGUMENTS), "on given labels")
        return given_examples(tasks, datasets, tokenizer)

    def mine(self) -> Dataset:
        """One row for each mismatch. Goes on from whatever `output_dir` already holds."""
        path = self.output_dir / MINED_LABELS
        with exclusive(self.output_dir, self.processes):
            self._mine()
            if self.processes.is_main:
                groups = (
                    label_rows(self.train_examples[search.prompt_id], search.response, self._decided(search.labels))
                    for search in self._searches()
                )
                write_labels(path, groups, self.has_scores)
            self.processes.wait()
            return Dataset.from_file(str(path))

    def train(self) -> Judge:
        """Mine, fit, and save to `output_dir/judge`. The threshold is set by recall, which does not bound the harm."""
        if not len(self.mine()):
            raise self.no_mismatches()
        if self.processes.is_main:
            self._keeping_measurements(self._fit_judge()).save_pretrained(self.output_dir / "judge")
        self.processes.wait()
        self.judge = Judge.from_pretrained(self.output_dir / "judge")
        return self.judge

    def statuses(self) -> dict[str, int]:
        """How many prompts have been mined, and how many skipped for each reason."""
        return dict(self._store().statuses(len(self.train_examples)))

    def no_mismatches(self) -> ValueError:
        return ValueError(
            f"No mismatches were found (prompts: {self.statuses()}). Check that the draft differs from the target, and "
            "that a task finds its answer within `max_new_tokens`."
        )

    def calibrate(
        self,
        max_quality_drop: float = 0.02,
        dataset: Data | None = None,
        *,
        num_assistant_tokens: int | None = None,
        **options: Any,
    ) -> Calibration:
        """`Evaluator.calibrate` on `dataset` (default: `eval_dataset`). The judge is saved with the result."""
        evaluator, judge, dataset = self._measuring(dataset, num_assistant_tokens)
        result = evaluator.calibrate(judge, dataset, max_quality_drop, **options)
        self._save(judge)
        return result

    def evaluate(
        self,
        dataset: Data | None = None,
        *,
        other_judges: Mapping[str, Any] | None = None,
        num_assistant_tokens: int | None = None,
        **options: Any,
    ) -> Report:
        """`Evaluator.evaluate` on `dataset` (default: `eval_dataset`). The judge is saved with its figures."""
        evaluator, judge, dataset = self._measuring(dataset, num_assistant_tokens)
        if "judge" in (other_judges := other_judges or {}):
            raise ValueError("The trainer's own judge is called 'judge'. Give the `other_judges` other names.")
        report = evaluator.evaluate(dataset, {"judge": judge, **other_judges}, **options)
        self._save(judge)
        return report

    def push_to_hub(self, repo_id: str, **options: Any) -> str | None:
        """Upload the judge with `Judge.push_to_hub`, from the main process. No prompt or label goes with it."""
        if self.judge is None:
            raise ValueError("There is no judge to push yet. Call `train()` first.")
        options = {"card": self.output_dir / "judge" / "README.md"} | options
        return self.judge.push_to_hub(repo_id, **options) if self.processes.is_main else None

    def push_labels_to_hub(self, repo_id: str, *, private: bool = True, token: str | bool | None = None) -> str | None:
        """Upload what `mine()` returns as a dataset. It holds the prompts, as tokens."""
        labels = self.mine()
        return (
            push_labels(labels, repo_id, self._store(), private=private, token=token)
            if self.processes.is_main
            else None
        )

    def _mining_settings(self) -> dict[str, Any]:
        """Whatever the stored labels depend on, besides models and prompts."""
        return {"method": "spans" if self.has_spans else "given labels"}

    def _mine(self) -> None:
        reader = GivenLabelReader(self._decoder(slots=1), self._open_store(), only_mismatches=self.has_spans)
        reader.mine(self.train_examples, self.args.disable_tqdm)

    def _decided(self, labels: list[Label]) -> list[Label]:
        """With `important` set."""
        return labels

    def _training_notes(self) -> dict[str, Any]:
        return {}

    def _candidate_features(self) -> Sequence[Sequence[str]]:
        if self.args.features is not None:
            return [self.args.features]
        # No draft wrote the tokens of marked responses, so its view of them is unlike what it gives in decoding.
        return TARGET_ONLY_CANDIDATES if self.has_spans or self.drafting.kind != "model" else CANDIDATES

    def _fit_judge(self) -> Judge:
        labels = gather_labels(self._store(), self.train_examples, self._decided)
        fit = self.fit = fit_head(labels, self._candidate_features(), self.args.seed, self.args.disable_tqdm)
        threshold = fit.threshold_at_recall(self.args.recall)
        training = {
            **self._mining_settings(),
            "task": " + ".join(dict.fromkeys(task.name for task in self.tasks)),
            "datasets": self.dataset_names,
            "drafting": self.drafting.options,
            "statuses": self.statuses(),
            "prompts": len(set(labels.prompt_ids)),
            "labels": len(labels.important),
            "important": int(labels.important.sum()),
            "state_c": fit.chosen.state_c,
            "candidates": [{"features": list(each.features), "auc": each.auc} for each in fit.trials],
            "held_out": fit.report(threshold),
            **self._training_notes(),
        }
        strict_tokens = sorted(control_tokens(self.processing_class))
        models, features = self.models, list(fit.chosen.features)
        config = JudgeConfig(models["target"], models["draft"], features, threshold, strict_tokens, training)
        return Judge(config, fit.tensors)

    def _keeping_measurements(self, judge: Judge) -> Judge:
        """A script that is run again fits the same head, which must not lose its calibrated threshold."""
        with suppress(FileNotFoundError, ValueError):
            saved = Judge.from_pretrained(self.output_dir / "judge")
            if saved.digest == judge.digest and (saved.config.calibration or saved.config.quality):
                judge.config.calibration, judge.config.quality = saved.config.calibration, saved.config.quality
                judge.threshold = saved.threshold if saved.config.calibration else judge.threshold
        return judge

    def _store(self, name: str = "labels") -> LabelStore:
        return LabelStore(self.output_dir / name)

    def _open_store(self, name: str = "labels", settings: dict[str, Any] | None = None) -> LabelStore:
        store = self._store(name)
        stop_tokens = sorted(compat.stop_token_ids(self.model.generation_config))
        lookup = self.drafting.options if self.drafting.kind == "lookup" else {}  # no model tells these apart
        store.claim(self.models, {**(settings or self._mining_settings()), **lookup, "stop_tokens": stop_tokens})
        return store

    def _searches(self) -> Iterator[Search]:
        return filter(None, self._store().searches(len(self.train_examples)))

    def _task_settings(self) -> dict[str, Any]:
        return {"task": " + ".join(map(task_identity, self.tasks)), "max_new_tokens": self.args.max_new_tokens}

    def _save(self, judge: Judge) -> None:
        if self.processes.is_main:
            judge.save_pretrained(self.output_dir / "judge")
        self.processes.wait()

    def _measuring(self, dataset: Data | None, window: int | None) -> tuple[Evaluator, Judge, Data]:
        if self.judge is None and (self.output_dir / "judge").exists():
            self.judge = Judge.from_pretrained(self.output_dir / "judge")
        if self.judge is None:
            raise ValueError("There is no judge to measure yet. Call `train()` first.")
        if (dataset := self.eval_dataset if dataset is None else dataset) is None:
            raise ValueError("Give held-out prompts: a `dataset` here, or an `eval_dataset` to the trainer.")
        shared = ("output_dir", "max_new_tokens", "batch_size", "allow_unsandboxed_code", "disable_tqdm")
        evaluator = Evaluator(
            self.model,
            self.drafting,
            self.processing_class,
            self.task,
            num_assistant_tokens=window,
            trained_on={digest_of(each.prompt) for each in each_of(self.train_examples)},
            **{name: getattr(self.args, name) for name in shared},
        )
        return evaluator, self.judge, dataset

    def _decoder(self, slots: int | None = None) -> Decoder:
        drafter = self.drafting.drafter(self.model, slots or self.args.batch_size)
        return Decoder(self.model, drafter, compat.stop_token_ids(self.model.generation_config))
