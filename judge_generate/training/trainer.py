"""`AutoJudgeTrainer`: mines its own labels, fits a judge, and measures what it costs."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from datasets import Dataset

from .. import compat
from ..acceptance.guards import control_tokens
from ..acceptance.judged import JudgeRule
from ..acceptance.rules import Rule
from ..compat import CausalLM
from ..decoding.arguments import check_length
from ..decoding.loop import Decoder
from ..drafters.model import JudgeCandidateGenerator
from ..drafters.pairs import check_pair
from ..evaluation.quality import compare_thresholds
from ..features import STATES
from ..judge.config import JudgeConfig, check_threshold
from ..judge.head import Judge
from ..judge.identity import ModelIdentity
from ..mining.autojudge import AutoJudgeMiner
from ..mining.run_folder import RunFolder
from ..mining.store import Label, LabelStore
from ..tasks import Task, resolve_task
from ..tasks.task import Example, read_examples
from .arguments import JudgeTrainingArguments
from .fit import Fit, Labels, fit_head

logger = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, Any]]


class AutoJudgeTrainer:
    """A dataset is a `datasets.Dataset` or a list of dicts. Bad input is refused here, before any long work."""

    def __init__(
        self,
        model: CausalLM,
        assistant_model: CausalLM,
        processing_class: Any,
        task: str | Task | Callable[[str], Any],
        args: JudgeTrainingArguments,
        train_dataset: Rows,
        eval_dataset: Rows | None = None,
    ) -> None:
        check_pair(model, assistant_model)
        self.model = model.eval()
        self.assistant_model = assistant_model.eval()
        self.processing_class = processing_class
        self.task = resolve_task(task)
        self.args = args
        self.output_dir = Path(args.output_dir)
        self.models = {"target": ModelIdentity.of(model), "draft": ModelIdentity.of(assistant_model)}
        self.train_examples = self._read(train_dataset)
        self.eval_examples = None if eval_dataset is None else self._read(eval_dataset)
        if args.skip_wrong_answers and any(example.reference is None for example in self.train_examples):
            raise ValueError(
                "`skip_wrong_answers` needs a reference answer in every row, in the task's `reference_column` "
                f"({self.task.reference_column!r})."
            )
        self.judge: Judge | None = None
        self.fit: Fit | None = None

    def mine(self) -> Dataset:
        """One row for each mismatch. Goes on from whatever `output_dir` already holds."""
        store, args = self._store(), self.args
        miner = AutoJudgeMiner(self._decoder(window=0), store, self._answer_of, args.max_new_tokens, **self._skips())
        miner.mine(self.train_examples, args.disable_tqdm)
        searches = store.searches(self.train_examples)
        if unanswered := sum(search.status == "no_answer" for search in searches.values()):
            logger.warning(
                "The task found no answer in %d of %d responses, which were not mined.", unanswered, len(searches)
            )
        rows = [(prompt_id, *label) for prompt_id, search in searches.items() for label in search.labels]
        return Dataset.from_dict(
            {name: [row[i] for row in rows] for i, name in enumerate(("prompt_id", *Label._fields))}
        )

    def train(self) -> Judge:
        """Mine, fit, and save to `output_dir/judge`. The threshold is set by recall, which does not bound the harm."""
        labels = self.mine()
        if not len(labels):
            statuses = Counter(search.status for search in self._store().searches(self.train_examples).values())
            raise ValueError(
                f"No mismatches were found (prompts: {dict(statuses)}). Check that the draft differs from the target, "
                "and that the task finds an answer within `max_new_tokens`."
            )
        self.fit = fit_head(self._with_features(labels), self.args.seed)
        threshold = self.fit.threshold_at_recall(self.args.recall)
        training = {
            **self._mining_settings(),
            "prompts": len(set(labels["prompt_id"])),
            "labels": len(labels),
            "important": sum(labels["important"]),
            "state_c": self.fit.state_c,
            "held_out": self.fit.report(threshold),
        }
        config = JudgeConfig(
            self.models["target"],
            self.models["draft"],
            list(self.args.features),
            threshold,
            sorted(control_tokens(self.processing_class)),
            training,
        )
        self.judge = Judge(config, self.fit.tensors)
        self.judge.save_pretrained(self.output_dir / "judge")
        return self.judge

    def compare_thresholds(
        self, thresholds: Sequence[float], dataset: Rows | None = None, name: str = "eval"
    ) -> list[dict[str, Any]]:
        """Each threshold's cost on whole responses to `dataset` (default: `eval_dataset`), strictest first.

        Outcomes are kept in `output_dir/name`, from where the comparison resumes.
        """
        examples = self.eval_examples if dataset is None else self._read(dataset)
        if self.judge is None or examples is None:
            raise ValueError("Call `train()` first, and give a `dataset` here or an `eval_dataset` to the trainer.")
        if {tuple(each.prompt) for each in examples} & {tuple(each.prompt) for each in self.train_examples}:
            raise ValueError("Some of these prompts are in `train_dataset`, which would flatter the judge. Drop them.")
        thresholds = sorted(check_threshold(threshold, "thresholds") for threshold in thresholds)
        head = hashlib.sha256(safetensors.torch.save(self.judge.state_dict())).hexdigest()[:16]
        settings = {**self._task_settings(), "judge": head, "thresholds": thresholds}
        folder = RunFolder(self.output_dir / name, self.models, settings)
        decoder = self._decoder(rule=JudgeRule(self.judge))
        summaries = compare_thresholds(
            decoder, folder, examples, thresholds, self._answer_of, self.args.max_new_tokens, self.args.disable_tqdm
        )
        return [{"rows": name, "max_new_tokens": self.args.max_new_tokens, **summary} for summary in summaries]

    def _read(self, dataset: Rows) -> list[Example]:
        examples = read_examples(dataset, self.task, self.processing_class)
        longest = max(examples, key=lambda example: len(example.prompt))
        needed = len(longest.prompt) + self.args.max_new_tokens
        context = min(map(compat.context_length, (self.model, self.assistant_model)))
        if needed > context:
            raise ValueError(
                f"Row {longest.id} needs {needed} tokens with its response, but the models read at most {context}. "
                "Shorten or drop it, or lower `max_new_tokens`."
            )
        check_length(self.model, needed)
        return examples

    def _decoder(self, rule: Rule | None = None, window: int | None = None) -> Decoder:
        drafter = JudgeCandidateGenerator(self.assistant_model, self.args.batch_size)
        stop_tokens = compat.stop_token_ids(self.model.generation_config)
        return Decoder(self.model, drafter, stop_tokens, rule, window, as_if_alone=True)

    def _answer_of(self, response: list[int]) -> Any:
        text = self.processing_class.decode(response, skip_special_tokens=True)
        try:
            return self.task.answer(text)
        except Exception as error:
            raise ValueError(
                f"The task {self.task.name!r} raised {error!r} on the response {text!r:.300}. Make it return None "
                "where it finds no answer."
            ) from error

    def _task_settings(self) -> dict[str, Any]:
        return {"task": self.task.name, "max_new_tokens": self.args.max_new_tokens}

    def _skips(self) -> dict[str, Any]:
        return {"skip_wrong_answers": self.args.skip_wrong_answers, "skip_longer_than": self.args.skip_longer_than}

    def _mining_settings(self) -> dict[str, Any]:
        return {"method": "autojudge", **self._task_settings(), **self._skips()}

    def _store(self) -> LabelStore:
        return LabelStore(self.output_dir / "labels", self.models, self._mining_settings())

    def _with_features(self, labels: Dataset) -> Labels:
        store, names = self._store(), self.args.features
        prompt_ids = list(labels["prompt_id"])
        features, margins = [], []
        for prompt_id in dict.fromkeys(prompt_ids):
            stored = store.load_features(self.train_examples[prompt_id])
            features.append(torch.cat([stored[name] for name in names], dim=1))
            margins.append(stored["margin"][:, 0])
        return Labels(
            features=torch.cat(features).numpy(),
            is_state=np.repeat([name in STATES for name in names], [stored[name].shape[1] for name in names]),
            important=np.array(list(labels["important"])),
            prompt_ids=np.array(prompt_ids),
            margins=torch.cat(margins).numpy(),
        )
