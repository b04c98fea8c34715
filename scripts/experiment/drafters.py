"""One target-only judge on every kind of drafter. The heads and the distilled draft are those of `distil.py`."""

import shutil
from tempfile import TemporaryDirectory

from judge_generate import AutoJudgeTrainer, Drafting, EagleHead, Evaluator, MedusaHead, Tree, optimize
from judge_generate.cli.demo import DEMO_DRAFT
from judge_generate.evaluation.calibration import thresholds_keeping
from judge_generate.feature_names import TARGET_FEATURES

from . import benchmarks, judges
from .bench import LARGER_DRAFT, optimized
from .thresholds import training_rows

JUDGE = "target-only"
LOOSE_SHARE = 0.5  # of the small draft's mismatches; it shows what a larger gain would cost
THRESHOLD_ROWS, PROMPTS, TIMED_PROMPTS = 24, 40, 4
COPIED = 7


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


def cases(heads):
    """By name, the rows and what makes the drafter."""

    def head(kind, name):
        return optimize(kind.from_pretrained(heads / name), role="draft")

    def draft(name=DEMO_DRAFT, **options):
        return Drafting(optimized(str(name), "draft"), **options)

    found = {
        "135M": ("gsm8k", draft),
        "135M distilled": ("gsm8k", lambda: draft(heads / "draft")),
        "360M": ("gsm8k", lambda: draft(LARGER_DRAFT)),
        "EAGLE": ("gsm8k", lambda: head(EagleHead, "eagle")),
        "EAGLE tree of 24": ("gsm8k", lambda: Drafting(head(EagleHead, "eagle"), tree=Tree(24, 5, 4))),
        "Medusa": ("gsm8k", lambda: head(MedusaHead, "medusa")),
    }
    for rows in ("cnn_dailymail", "mbpp"):
        found[f"look-up on {rows}"] = rows, lambda: Drafting(prompt_lookup_num_tokens=COPIED)
        found[f"135M and look-up on {rows}"] = rows, lambda: draft(prompt_lookup_num_tokens=COPIED)
        found[f"135M on {rows}"] = rows, draft
    return found


def measure(bench):
    """Run it in one process, with nothing else on the machine."""
    train(bench)
    judge, thresholds = judges.load(bench, JUDGE), bench.load("drafter-thresholds")
    for name, (rows, make_drafter) in cases(bench.runs / "heads").items():
        if benchmarks.report_on(bench, name):
            continue
        if rows == "gsm8k":
            task, batch_size, sample = rows, 12, bench.rows("gsm8k_test")[:PROMPTS]
        else:
            (task, _, batch_size), sample = benchmarks.OTHERS[rows], benchmarks.sample(bench, rows)[: PROMPTS // 2]
        model, _, tokenizer = bench.models()
        folder = bench.folder / "drafters" / name.replace(" ", "-")
        evaluator = Evaluator(model, make_drafter(), tokenizer, task, output_dir=folder, batch_size=batch_size)
        options = {"rules": [], "thresholds": thresholds, "timed_prompts": TIMED_PROMPTS, "name": name}
        print(evaluator.evaluate(sample, judge, **options), flush=True)
