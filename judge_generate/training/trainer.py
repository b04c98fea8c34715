"""`JudgeTrainer`: fits a judge on given labels and measures what it costs. Its subclasses mine their own."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
from datasets import Dataset

from .. import compat
from ..acceptance.guards import control_tokens
from ..acceptance.judged import JudgeRule
from ..acceptance.rules import Rule
from ..compat import CausalLM
from ..decoding.arguments import check_length
from ..decoding.loop import Decoder
from ..drafters.model import JudgeCandidateGenerator
from ..drafters.pairs import check_pair, own_tokenizer
from ..evaluation.quality import OutcomeStore, compare_thresholds
from ..judge.config import JudgeConfig, check_threshold
from ..judge.head import Judge
from ..judge.identity import ModelIdentity
from ..mining.given import GivenLabelReader, MarkedResponses, given_examples
from ..mining.hub import push_labels
from ..mining.miner import ExampleList
from ..mining.processes import processes
from ..mining.run_folder import exclusive
from ..mining.store import Label, LabelStore, Search
from ..mining.table import MINED_LABELS, label_rows, write_labels
from ..tasks import Task, TaskLike, task_identity
from ..tasks.examples import Examples, Rows, digest_of
from .arguments import JudgeTrainingArguments
from .fit import CANDIDATES, TARGET_ONLY_CANDIDATES, Fit, fit_head
from .inputs import check_examples, dataset_names, each_of, pair_up
from .labels import gather_labels

SELFJUDGE_ARGUMENTS = ("threshold_prompts", "unimportant_share", "score_threshold")


class JudgeTrainer:
    """A dataset is a `datasets.Dataset` or a list of dicts. With a list of tasks, give a list of datasets.

    Bad input is refused here, before any long work.
    """

    has_scores: ClassVar[bool] = False

    def __init__(
        self,
        model: CausalLM,
        assistant_model: CausalLM,
        processing_class: Any,
        task: TaskLike | Sequence[TaskLike | None] | None = None,
        *,
        args: JudgeTrainingArguments,
        train_dataset: Rows | Sequence[Rows],
        eval_dataset: Rows | Sequence[Rows] | None = None,
    ) -> None:
        processing_class = getattr(processing_class, "tokenizer", processing_class)  # a processor holds one
        assistant_tokenizer = own_tokenizer(getattr(assistant_model, "name_or_path", ""))
        check_pair(model, assistant_model, processing_class, assistant_tokenizer)
        self.model = model.eval()
        self.assistant_model = assistant_model.eval()
        self.processing_class = processing_class
        self.task = task
        self.args = args
        self.output_dir = Path(args.output_dir)
        self.models = {"target": ModelIdentity.of(model), "draft": ModelIdentity.of(assistant_model)}
        self.tasks, datasets = pair_up(task, train_dataset, args)
        self.dataset_names = list(args.dataset_names) or dataset_names(datasets)
        self.train_examples = self._checked(self.read_examples(self.tasks, datasets, processing_class, args))
        self.eval_examples = None if eval_dataset is None else self._prompts(eval_dataset)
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
            self._fit_judge().save_pretrained(self.output_dir / "judge")
        self.processes.wait()
        self.judge = Judge.from_pretrained(self.output_dir / "judge")
        return self.judge

    def statuses(self) -> dict[str, int]:
        """How many prompts have been mined, and how many skipped for each reason."""
        return dict(Counter(search.status for search in self._searches()))

    def no_mismatches(self) -> ValueError:
        return ValueError(
            f"No mismatches were found (prompts: {self.statuses()}). Check that the draft differs from the target, and "
            "that a task finds its answer within `max_new_tokens`."
        )

    def compare_thresholds(
        self, thresholds: Sequence[float], dataset: Rows | Sequence[Rows] | None = None, name: str = "eval"
    ) -> list[dict[str, Any]]:
        """Each threshold's cost on whole responses to `dataset` (default: `eval_dataset`), strictest first.

        Outcomes are kept under `output_dir/name`, from where the comparison resumes.
        """
        examples = self.eval_examples if dataset is None else self._prompts(dataset)
        if self.judge is None or examples is None:
            raise ValueError("Call `train()` first, and give a `dataset` here or an `eval_dataset` to the trainer.")
        trained_on = {hash(tuple(each.prompt)) for each in each_of(self.train_examples)}
        if any(hash(tuple(each.prompt)) in trained_on for each in examples):
            raise ValueError("Some of these prompts are in `train_dataset`, which would flatter the judge. Drop them.")
        for task in examples.tasks:
            task.check()
        thresholds = sorted(check_threshold(threshold, "thresholds") for threshold in thresholds)
        head = hashlib.sha256(safetensors.torch.save(self.judge.state_dict())).hexdigest()[:16]
        settings = {**self._task_settings(), "judge": head, "thresholds": thresholds}
        store = OutcomeStore(self.output_dir / name / digest_of(settings)[:8])
        store.claim(self.models, settings)
        decoder = self._decoder(JudgeRule(self.judge))
        summaries = compare_thresholds(
            decoder, store, examples, thresholds, self.args.max_new_tokens, self.args.disable_tqdm
        )
        return [{"rows": name, "max_new_tokens": self.args.max_new_tokens, **summary} for summary in summaries]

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
        return {"method": "spans" if isinstance(self.train_examples, MarkedResponses) else "given labels"}

    def _mine(self) -> None:
        has_spans = isinstance(self.train_examples, MarkedResponses)
        reader = GivenLabelReader(self._decoder(slots=1), self._open_store(), only_mismatches=has_spans)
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
        return TARGET_ONLY_CANDIDATES if isinstance(self.train_examples, MarkedResponses) else CANDIDATES

    def _fit_judge(self) -> Judge:
        labels = gather_labels(self._store(), self.train_examples, self._decided)
        fit = self.fit = fit_head(labels, self._candidate_features(), self.args.seed, self.args.disable_tqdm)
        threshold = fit.threshold_at_recall(self.args.recall)
        training = {
            **self._mining_settings(),
            "task": " + ".join(dict.fromkeys(task.name for task in self.tasks)),
            "datasets": self.dataset_names,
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

    def _store(self, name: str = "labels") -> LabelStore:
        return LabelStore(self.output_dir / name)

    def _open_store(self, name: str = "labels", settings: dict[str, Any] | None = None) -> LabelStore:
        store = self._store(name)
        stop_tokens = sorted(compat.stop_token_ids(self.model.generation_config))
        store.claim(self.models, {**(settings or self._mining_settings()), "stop_tokens": stop_tokens})
        return store

    def _searches(self) -> Iterator[Search]:
        return filter(None, self._store().searches(len(self.train_examples)))

    def _task_settings(self) -> dict[str, Any]:
        return {"task": " + ".join(map(task_identity, self.tasks)), "max_new_tokens": self.args.max_new_tokens}

    def _prompts(self, dataset: Rows | Sequence[Rows]) -> Examples:
        examples = Examples(*pair_up(self.task, dataset, self.args), self.processing_class)
        self._checked(examples)
        return examples

    def _checked(self, examples: ExampleList) -> ExampleList:
        configs = [compat.text_config(each) for each in (self.model, self.assistant_model)]
        check_length(self.model, check_examples(examples, configs, self.args.max_new_tokens))
        return examples

    def _decoder(self, rule: Rule | None = None, slots: int | None = None) -> Decoder:
        drafter = JudgeCandidateGenerator(self.assistant_model, slots or self.args.batch_size)
        stop_tokens = compat.stop_token_ids(self.model.generation_config)
        # Only a judge's text depends on the window.
        return Decoder(self.model, drafter, stop_tokens, rule, as_if_alone=rule is not None)
