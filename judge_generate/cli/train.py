"""`mine`, `train` and `push`."""

import pkgutil
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoConfig, AutoTokenizer

from ..drafters.pairs import check_tokenizers, own_tokenizer
from ..judge.card import training_section
from ..judge.files import CARD, CONFIG
from ..judge.head import Judge
from ..mining.hub import push_labels
from ..mining.processes import processes
from ..mining.run_folder import RunFolder
from ..mining.table import MINED_LABELS
from ..runtime.optimize import optimize
from ..tasks import TaskLike, resolve_task
from ..training.arguments import JudgeTrainingArguments
from ..training.autojudge import AutoJudgeTrainer
from ..training.inputs import check_examples, pair_up
from ..training.selfjudge import SelfJudgeTrainer
from ..training.trainer import JudgeTrainer
from .models import load_model
from .rows import plain_name, read_rows

TRAINERS = {"selfjudge": SelfJudgeTrainer, "autojudge": AutoJudgeTrainer, "given": JudgeTrainer}
GIVEN_COLUMNS = ("draft_token", "wrong_spans")


def mine(options: Namespace) -> None:
    trainer = _trainer(options)
    labels = trainer.mine()
    if not len(labels):
        raise trainer.no_mismatches()
    if processes().is_main:
        print(f"{len(labels)} labels, {sum(labels['important'])} of them important. Prompts: {trainer.statuses()}.")
        print(f"They are in {trainer.output_dir / MINED_LABELS}. `train` with the same options fits a judge on them.")


def train(options: Namespace) -> None:
    trainer = _trainer(options)
    judge = trainer.train()
    if processes().is_main:
        print(*training_section(judge.config.training)[1:], sep="\n\n")
        print(f"\nPrompts: {trainer.statuses()}. The judge reads {', '.join(judge.config.features)}.")
        print(f"It is in {trainer.output_dir / 'judge'}. What it costs in quality has not been measured.")


def push(options: Namespace) -> None:
    source = Path(options.source)
    if source.is_dir() and not options.labels:
        folder = source if (source / CONFIG).exists() else source / "judge"
        names = {"target_id": options.target_id, "draft_id": options.draft_id}
        judge = Judge.from_pretrained(folder)
        print(judge.push_to_hub(options.repo_id, private=options.private, card=folder / CARD, **names))
        return
    if options.target_id or options.draft_id:
        raise ValueError("--target-id and --draft-id are for a judge, not for labels.")
    rows = read_rows(str(source / MINED_LABELS) if source.is_dir() else options.source, ["draft_token"])
    run = RunFolder(source / "labels") if source.is_dir() else None
    print(push_labels(rows, options.repo_id, run, private=options.private is not False))


def _trainer(options: Namespace) -> JudgeTrainer:
    """Whatever can be checked without the models' weights is checked before they load."""
    processes()  # picks this process's GPU
    given = {each.name: getattr(options, each.name, None) for each in fields(JudgeTrainingArguments)}
    given["dataset_names"] = [Path(name).name if Path(name).exists() else name for name in options.data]
    args = JudgeTrainingArguments(**{name: value for name, value in given.items() if value is not None})
    task = [_task(name) for name in _for_each_source(options, "task")]
    sources = zip(options.data, task, *(_for_each_source(options, name) for name in ("subset", "split")), strict=True)
    datasets = [_dataset(options, *source) for source in sources]

    is_given = any(column in GIVEN_COLUMNS for column in datasets[0].column_names)
    has_answers = all(resolve_task(each).has_right_answers for each in task)
    kind = TRAINERS[options.method or ("given" if is_given else "autojudge" if has_answers else "selfjudge")]
    names = options.model, options.assistant_model
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if assistant_tokenizer := own_tokenizer(options.assistant_model, local_files_only=False):
        check_tokenizers(tokenizer, assistant_tokenizer)
    configs = [AutoConfig.from_pretrained(name).get_text_config(decoder=True) for name in names]
    check_examples(kind.read_examples(*pair_up(task, datasets, args), tokenizer, args), configs, args.max_new_tokens)
    Path(args.output_dir).mkdir(parents=True, exist_ok=True)

    model = optimize(load_model(options.model, device_map=options.device_map))
    draft = optimize(load_model(options.assistant_model), role="draft")
    return kind(model, draft, tokenizer, task, args=args, train_dataset=datasets)


def _for_each_source(options: Namespace, name: str) -> list[Any]:
    values = [value or None for value in getattr(options, name) or [None]]
    if len(values) not in (1, len(options.data)):
        raise ValueError(f"Give --{name} once, or once for each dataset. An empty value stands for none.")
    return values * len(options.data) if len(values) == 1 else values


def _task(name: str | None) -> TaskLike | None:
    if name is None or ":" not in name:
        return name
    sys.path.append("")  # an installed command does not look in the working folder
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--task {name} is no function or Task that can be imported ({error}).") from error


def _dataset(options: Namespace, source: str, task: Any, subset: str | None, split: str | None) -> Dataset:
    chosen, task = plain_name(options.prompt_column or ""), resolve_task(task)
    own = task.prompt_column
    wanted = [chosen] if chosen else [*map(plain_name, task.prompt_columns), "draft_token"]
    rows = read_rows(source, wanted, subset, split, options.encoding)
    if chosen and chosen not in rows.column_names:
        raise ValueError(f"{source} has no column {chosen!r}. Its columns are {rows.column_names}.")
    # A task of the user's own may spell its columns as the file does.
    spellings = {plain_name(name): name for name in (own, task.reference_column) if name and name != plain_name(name)}
    rows = rows.rename_columns({old: new for old, new in spellings.items() if old in rows.column_names})
    if chosen and chosen != plain_name(own):
        rows = rows.remove_columns([own] if own in rows.column_names else []).rename_column(chosen, own)
    return rows.take(min(options.max_rows, len(rows))) if options.max_rows else rows
