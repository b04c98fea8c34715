"""`calibrate` and `evaluate`."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..acceptance.rules import Divergence, Margin, Rule, TopK, check_bound
from ..evaluation.calibration import check_budget
from ..evaluation.evaluator import Evaluator, check_held_out
from ..judge.config import check_threshold
from ..judge.files import BUNDLED
from ..judge.head import Judge
from ..mining.inputs import check_examples, pair_up
from ..mining.processes import processes
from ..mining.store import LabelStore
from ..tasks.examples import Examples
from .models import load_pair, read_pair
from .sources import read_sources, source_names

RULES: dict[str, Any] = {"topk": TopK, "margin": Margin, "divergence": Divergence}


def calibrate(options: Namespace) -> None:
    check_budget(options.max_quality_drop)
    source = options.judge or _own_judge(options)
    if source is None:
        raise ValueError(f"{options.output_dir} holds no trained judge. Name a judge or a rule with --judge.")
    judge = _judge_or_rule(source, options, needs_bound=False)
    evaluator, datasets = _evaluator(options, [source])
    result = evaluator.calibrate(
        judge, datasets, options.max_quality_drop, thresholds=options.thresholds, name=_name(options)
    )
    if not processes().is_main:
        return
    print(result)
    if isinstance(judge, Judge):
        is_own = Path(source).is_dir() and not Path(source).resolve().is_relative_to(BUNDLED.resolve())
        folder = Path(source) if is_own else Path(options.output_dir, f"judge-{judge.digest[:8]}")
        judge.save_pretrained(folder)
        print(f"\nThe judge in {folder} now has this result, and the threshold {result.threshold:g}", end="")
        print("." if result.certified else ", which is lossless. To take a risk, pass a `judge_threshold` from above.")


def evaluate(options: Namespace) -> None:
    sources = options.judge or list(filter(None, [_own_judge(options)]))
    found = {source: _judge_or_rule(source, options, needs_bound=True) for source in sources}
    judges = {source: each for source, each in found.items() if isinstance(each, Judge)}
    rules = [each for each in found.values() if isinstance(each, Rule)] or ([] if options.no_free_rules else None)
    if options.thresholds and not judges:
        raise ValueError("--thresholds are for trained judges. Give one with --judge, or leave them out.")
    evaluator, datasets = _evaluator(options, list(judges))
    report = evaluator.evaluate(
        datasets,
        dict(zip(_short_names(list(judges)), judges.values(), strict=True)),
        rules=rules,
        thresholds=options.thresholds,
        timed_prompts=options.timed_prompts,
        name=_name(options),
    )
    if processes().is_main and report.path:
        print(f"{report}\n\nThe report is in {report.path.with_suffix('.html')}, and as JSON beside it.")
        for source, judge in judges.items():
            if not options.judge:
                judge.save_pretrained(source)
                print(f"The card in {source} now has its figures.")


def _own_judge(options: Namespace) -> str | None:
    folder = Path(options.output_dir, "judge")
    return str(folder) if folder.exists() else None


def _judge_or_rule(source: str, options: Namespace, needs_bound: bool) -> Judge | Rule:
    """A rule is written as in Python, or as `margin:1.5`, which no shell minds."""
    match = re.fullmatch(rf"({'|'.join(RULES)})(?:[:(=](.*?)\)?)?", source, re.IGNORECASE)
    if match is None or Path(source).exists():
        for threshold in options.thresholds or ():
            check_threshold(threshold, "--thresholds")
        return Judge.from_pretrained(source)
    for threshold in options.thresholds or ():
        check_bound(threshold, "--thresholds")
    if bool(match[2]) != needs_bound:
        remedy = (
            f"Give its bound, as in {match[1]}:2" if needs_bound else f"Calibration finds it: give {match[1]} alone"
        )
        raise ValueError(f"--judge {source} {'needs a' if needs_bound else 'cannot take a'} bound. {remedy}.")
    try:
        return RULES[match[1].lower()](float(match[2] or 1))
    except ValueError as error:
        raise ValueError(f"--judge {source}: {error}") from error


def _short_names(sources: list[str]) -> list[str]:
    """Reports are shared, so they name no more of a path than tells the judges apart."""
    parts = [Path(each).resolve().parts if Path(each).exists() else (each,) for each in sources]
    for depth in range(1, max(map(len, parts), default=0) + 1):
        if len(set(names := ["/".join(each[-depth:]) for each in parts])) == len(parts):
            return names
    return sources


def _name(options: Namespace) -> str:
    return options.name or " + ".join(source_names(options))


def _evaluator(options: Namespace, judges: list[str]) -> tuple[Evaluator, list[Any]]:
    """Whatever can be checked without the models' weights is checked before they load."""
    processes()  # picks this process's GPU
    if options.thresholds and not all(options.thresholds):
        raise ValueError("--thresholds must be above 0. Lossless decoding is always run.")
    tasks, datasets = read_sources(options)
    tokenizer, configs = read_pair(options)
    examples = Examples(*pair_up(tasks, datasets, options.allow_unsandboxed_code), tokenizer)
    check_examples(examples, configs, options.max_new_tokens)
    runs = [Path(each).resolve().parent for each in judges if Path(each).is_dir()]
    trained_on = {digest for run in runs for digest in LabelStore(run / "labels").prompt_digests()}
    check_held_out(examples, trained_on)
    Path(options.output_dir).mkdir(parents=True, exist_ok=True)

    names = ("output_dir", "max_new_tokens", "batch_size", "num_assistant_tokens", "allow_unsandboxed_code")
    settings = {name: getattr(options, name) for name in names}
    return Evaluator(*load_pair(options), tokenizer, tasks, **settings), datasets
