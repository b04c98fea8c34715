"""One target-only judge on every kind of drafter. The heads and the distilled draft are those of `distil.py`."""

import shutil
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np
import torch
from benchmark_rows import TEXTS, load_prompts

from judge_generate import AutoJudgeTrainer, Drafting, EagleHead, Evaluator, Exact, MedusaHead, Tree, optimize
from judge_generate.cli.demo import DEMO_DRAFT
from judge_generate.evaluation.calibration import thresholds_keeping
from judge_generate.evaluation.intervals import bootstrap
from judge_generate.evaluation.settings import LOSSLESS
from judge_generate.evaluation.speed import gain, speed_table, times
from judge_generate.evaluation.timing import Timer, TimingLog
from judge_generate.feature_names import TARGET_FEATURES
from judge_generate.runtime.choose import draft_runner
from judge_generate.runtime.forks import disagreements

from . import benchmarks, judges
from .bench import LARGER_DRAFT, optimized
from .thresholds import training_rows

JUDGE = "target-only"
LOOSE_SHARE = 0.5  # of the small draft's mismatches; it shows what a larger gain would cost
THRESHOLD_ROWS = 12
COPIED = 7
TIMED_TOKENS = 128
TIMED_PROMPTS = {"maths": 5, "code": 8, "summary": 6}
# By text and drafter, the test prompts on which the judge's quality is measured.
JUDGED = {"maths": {"EAGLE": 24, "Medusa": 24}, "code": {"Look-up": 48}, "summary": {"Look-up": 12}}


def train(bench):
    """The maths judge's labels, without the draft's signals."""
    if (folder := judges.folder(bench, JUDGE) / "judge").exists():
        return
    with TemporaryDirectory() as run:
        shutil.copytree(judges.folder(bench, "gsm8k") / "labels", f"{run}/labels")
        args = judges.maths_arguments(run, features=list(TARGET_FEATURES))
        judge = AutoJudgeTrainer(*bench.models(), "gsm8k", args=args, train_dataset=judges.short_sums(bench)).train()

    chosen, evaluator = bench.load("thresholds"), bench.evaluator("gsm8k")
    [bundled] = [each for each in chosen["curves"]["AutoJudge"] if each["threshold"] == chosen["bundled"]["AutoJudge"]]
    comparison, shares = (
        evaluator.comparison(training_rows(bench)[:THRESHOLD_ROWS]),
        [bundled["share_kept"], LOOSE_SHARE],
    )
    found = thresholds_keeping(shares, comparison, list(comparison.prompts), evaluator.setting(judge))
    bench.save("drafter-thresholds", found)
    judge.threshold = found[0]
    judge.save_pretrained(folder)


@cache
def head(kind, folder):
    return optimize(kind.from_pretrained(folder), role="draft")


def drafters(bench, text):
    """By name, the drafter and its window."""
    small, heads = optimized(DEMO_DRAFT, "draft"), bench.runs / "heads"
    if text != "maths":
        return {
            "135M": (small, None),
            "Look-up": (Drafting(prompt_lookup_num_tokens=COPIED), None),
            "135M and look-up": (Drafting(small, prompt_lookup_num_tokens=COPIED), None),
        }
    eagle, medusa = head(EagleHead, heads / "eagle"), head(MedusaHead, heads / "medusa")
    return {
        "135M": (small, None),
        "135M, chain of 5": (small, 5),
        "135M distilled": (optimized(str(heads / "draft"), "draft"), None),
        "360M": (optimized(LARGER_DRAFT, "draft"), None),
        "EAGLE": (eagle, None),
        "EAGLE, chain of 3": (eagle, 3),
        "EAGLE, tree of 23": (Drafting(eagle, tree=Tree(23, 5, 4)), None),
        "Medusa": (medusa, None),
        "Medusa, chain of 3": (medusa, 3),
    }


def speed(bench, text):
    """All settings take turns. Run it in one process, with nothing else on the machine."""
    (model, _, tokenizer), judge, settings = bench.models(), judges.load(bench, JUDGE), {"Plain": {}}
    for name, (drafter, window) in drafters(bench, text).items():
        timer = Timer(model, Drafting.of(drafter), tokenizer, TIMED_TOKENS, window)
        settings[name] = timer.speculating(Exact())
        if name in JUDGED[text]:
            for threshold in bench.load("drafter-thresholds"):
                settings[f"{name}, judged at {threshold:.3f}"] = timer.speculating(judge, threshold)
    prompts = load_prompts(text, tokenizer, bench.data, TIMED_PROMPTS[text])
    timings = timer.time(prompts, settings, TimingLog(bench.folder / "drafters" / f"{text}-timings.json"), False)
    print(speed_table(timings))
    for name, runs in timings.items():
        for baseline in sorted({"Plain", "135M", name.split(",")[0]} - {name}):
            print(f"{name} / {baseline}: {times(gain(runs, timings[baseline]))}", flush=True)


def evaluator_and_rows(bench, text, name):
    task, rows = TEXTS[text][:2]
    sample = bench.rows(rows) if text == "maths" else benchmarks.sample(bench, rows)
    (model, _, tokenizer), (drafter, _) = bench.models(), drafters(bench, text)[name]
    folder = bench.folder / "drafters" / name.replace(" ", "-")
    return Evaluator(model, drafter, tokenizer, task, output_dir=folder), sample[: JUDGED[text][name]]


def quality(bench, text, name):
    if benchmarks.report_on(bench, title := f"{TEXTS[text][1]}, drafted by {name}"):
        return
    evaluator, rows = evaluator_and_rows(bench, text, name)
    options = {"rules": [], "thresholds": bench.load("drafter-thresholds"), "timed_prompts": 0, "name": title}
    print(evaluator.evaluate(rows, judges.load(bench, JUDGE), **options), flush=True)


@torch.no_grad()
def agreement(bench):
    """How often each draft model would write the target's next token. It resolves smaller gains than timing does."""
    evaluator, rows = evaluator_and_rows(bench, "maths", "EAGLE")
    comparison = evaluator.comparison(rows)
    comparison.run(list(comparison.prompts), [])
    texts = [
        (comparison.examples[row].prompt, comparison.store.get(digest, LOSSLESS).response)
        for digest, row in comparison.prompts.items()
    ]
    lengths = np.array([len(response) for _, response in texts])

    def misses(name):
        draft = drafters(bench, "maths")[name][0]
        found = (disagreements(draft_runner(draft, 1), 0, prompt + rest, len(prompt)) for prompt, rest in texts)
        return np.array([len(list(each)) for each in found])

    def figures(missed):
        def gained(draw):
            return (small - missed)[draw].sum() / lengths[draw].sum()

        return {"agreement": 1 - missed.sum() / lengths.sum(), "gain_interval": bootstrap(gained, len(texts))}

    small = misses("135M")
    found = {"135M": figures(small)} | {name: figures(misses(name)) for name in ("135M distilled", "360M")}
    bench.save("draft-agreement", {"prompts": len(texts), "tokens": int(lengths.sum()), **found})


def measure(bench):
    train(bench)
    for text, names in JUDGED.items():
        speed(bench, text)
        for name in names:
            quality(bench, text, name)
    agreement(bench)
