"""Whole responses to test rows: every rule on GSM8K, then the judges and the best free rule on other benchmarks."""

import random
from typing import NamedTuple

import numpy as np

from judge_generate import Divergence, Margin, Report, TopK
from judge_generate.evaluation.intervals import bootstrap, mean_interval
from judge_generate.evaluation.summary import drops

from . import judges
from .bench import MBPP_TEST_IDS
from .thresholds import contenders

FREE_RULES = {"TopK": TopK, "Margin": Margin, "Divergence": Divergence}
GSM8K_PROMPTS, TIMED_PROMPTS = 300, 8
TEST_ARTICLES = 100


class Benchmark(NamedTuple):
    task: str
    prompts: int
    batch_size: int = 12  # long prompts need a smaller one, for their caches


OTHERS = {
    "mmlu": Benchmark("mmlu", 96),
    "mbpp": Benchmark("mbpp", 48),
    "dolly": Benchmark("open_ended", 32),
    "cnn_dailymail": Benchmark("cnn_dailymail", 20, 6),
    "math500": Benchmark("math500", 32),
    "livecodebench": Benchmark("livecodebench", 10, 8),
}


def sample(bench, name):
    """Of rows that no judge was fitted on. A larger sample takes in the smaller one."""
    rows = bench.rows(name)
    if name == "mbpp":
        rows = [row for row in rows if row["task_id"] in MBPP_TEST_IDS]
    elif name == "dolly":
        rows = [row for row in rows[judges.FIRST_UNFITTED_DOLLY_ROW :] if len(row["context"]) <= 2000]
    elif name == "cnn_dailymail":
        rows = rows[:TEST_ARTICLES]
    elif name == "livecodebench":
        rows = [row for row in rows if row["difficulty"] == "easy"]
    random.Random(0).shuffle(rows)
    return rows[: OTHERS[name].prompts]


def evaluate(bench, evaluator, rows, name, rules, thresholds, timed_prompts=0):
    trained = {family: contenders(bench)[family] for family in thresholds}
    rules = [FREE_RULES[family](threshold) for family, threshold in rules.items()]
    report = evaluator.evaluate(
        rows, trained, rules=rules, thresholds=thresholds, timed_prompts=timed_prompts, name=name
    )
    if bench.is_main:
        print(report, flush=True)


def report_on(bench, name):
    reports = map(Report.load, sorted(bench.folder.rglob("reports/*.json")))
    return max((each for each in reports if each.rows == name), key=lambda each: each.prompts, default=None)


def gsm8k(bench, timed_prompts=0):
    """Each judge runs at the threshold that matches the free rules, and at the one that it is bundled with."""
    evaluator, rows = bench.evaluator("gsm8k"), bench.rows("gsm8k_test")[:GSM8K_PROMPTS]
    matched, bundled = (bench.load("thresholds")[each] for each in ("matched", "bundled"))
    thresholds = {name: [threshold, matched[name]] for name, threshold in bundled.items()}
    evaluate(bench, evaluator, rows, "gsm8k", {name: matched[name] for name in FREE_RULES}, thresholds, timed_prompts)

    comparison = evaluator.comparison(rows)
    comparison.store.refresh()
    lost = {
        name: np.array(drops(comparison.pairs(list(comparison.prompts), evaluator.setting(judge, matched[name]))))
        for name, judge in contenders(bench).items()
    }
    best_rule = min(FREE_RULES, key=lambda name: lost[name].mean())

    def against_the_best_rule(name):
        def ratio(draw):
            return lost[name][draw].mean() / min(lost[each][draw].mean() for each in FREE_RULES)

        saved = lost[best_rule] - lost[name]
        return {
            "ratio_of_drops": ratio(slice(None)),
            "ratio_interval": bootstrap(ratio, len(saved), 5000),
            "drop_saved": saved.mean(),
            "saved_interval": mean_interval(saved.tolist()),
        }

    found = {name: against_the_best_rule(name) for name in lost if name not in FREE_RULES}
    bench.save("gsm8k", {"best_free_rule": best_rule, **found})


def others(bench):
    """The judges as they are bundled, and the best free rule at the same tokens a round."""
    chosen, best_rule = bench.load("thresholds"), bench.load("gsm8k")["best_free_rule"]
    rules = {best_rule: (chosen["matched"] | chosen["matched_to_bundled"])[best_rule]}
    thresholds = {name: [threshold] for name, threshold in chosen["bundled"].items()}
    for name, benchmark in OTHERS.items():
        # Outcomes are not shared between kernels, so another kind of machine would decode it all again.
        if (report := report_on(bench, name)) and report.prompts >= benchmark.prompts:
            continue
        evaluator = bench.evaluator(benchmark.task, batch_size=benchmark.batch_size)
        evaluate(bench, evaluator, sample(bench, name), name, rules, thresholds)


def speed(bench):
    """Run it in one process, with nothing else on the machine."""
    gsm8k(bench, TIMED_PROMPTS)
