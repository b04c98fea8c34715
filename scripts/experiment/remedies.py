"""The two remedies that only whole responses can show, on training rows: a budget of risk, and a larger draft."""

from bisect import bisect_left
from itertools import accumulate

import numpy as np

from judge_generate import Rule
from judge_generate.acceptance.judged import JudgeRule
from judge_generate.evaluation.calibration import thresholds_keeping
from judge_generate.evaluation.costs import count_rounds
from judge_generate.evaluation.summary import summarise

from .bench import LARGER_DRAFT, WINDOW
from .thresholds import contenders, replayed_pace, training_rows

ROWS = 64
SHARE_WITH_A_BUDGET = 0.7  # of the mismatches lie under the threshold. The budget takes back the surplus.


class Budgeted(Rule):
    """A judge whose kept risks may sum to `budget` in a response. `spending` has a decoder heed that."""

    def __init__(self, judge, threshold, budget):
        self.inner, self.threshold, self.budget = JudgeRule(judge), threshold, budget
        self.reads = self.inner.reads

    def risk(self, mismatches):
        return self.inner.risk(mismatches)


def spending(decoder, budget):
    unlimited = decoder._allowance

    def allowance(row):
        left = budget - sum(row.rulings[index].risk(row.rule) for index in row.judged)
        return unlimited(row)._replace(threshold=min(row.threshold, left))

    decoder._allowance = allowance
    return decoder


def matching_budget(outcomes, threshold, pace):
    def pace_with(budget):
        rounds = 0
        for each in outcomes:
            asked = [(position, risk) for position, risk in each.risks if risk is not None and risk < threshold]
            sums = accumulate(risk for _, risk in asked)
            kept = {position for (position, _), spent in zip(asked, sums, strict=True) if spent <= budget}
            rounds += count_rounds(each.tokens, {position for position, _ in each.risks} - kept, WINDOW)
        return sum(each.tokens for each in outcomes) / rounds

    budgets = np.arange(0.1, 50, 0.1).round(1).tolist()
    return budgets[bisect_left(budgets, pace, key=pace_with)]


def run(comparison, settings):
    prompts = list(comparison.prompts)
    comparison.run(prompts, list(settings.values()))
    return {
        name: {"threshold": each.threshold, **summarise(comparison.pairs(prompts, each))}
        for name, each in settings.items()
    }


def measure(bench):
    chosen, rules, rows = bench.load("thresholds"), contenders(bench), training_rows(bench)[:ROWS]
    evaluator = bench.evaluator("gsm8k")
    comparison, shadow = evaluator.comparison(rows), evaluator.setting(rules["AutoJudge"], 0)
    prompts = list(comparison.prompts)
    results = run(comparison, {"AutoJudge": shadow.at(chosen["matched"]["AutoJudge"])})

    comparison.run(prompts, [shadow])
    [threshold] = thresholds_keeping([SHARE_WITH_A_BUDGET], comparison, prompts, shadow)
    outcomes = [each for _, each in comparison.pairs(prompts, shadow)]
    budget = matching_budget(outcomes, threshold, replayed_pace(outcomes, chosen["matched"]["AutoJudge"]))
    comparison.make_decoder = lambda rules: spending(evaluator.decoder(rules), budget)
    budgeted = evaluator.setting(Budgeted(rules["AutoJudge"], threshold, budget))
    results |= run(comparison, {f"AutoJudge, with a budget of {budget}": budgeted})

    evaluator = bench.evaluator("gsm8k", LARGER_DRAFT, "larger-draft")
    settings = {
        f"{name}, 360M draft": evaluator.setting(rules[name], chosen["matched"][name])
        for name in ("AutoJudge", "Margin")
    }
    bench.save("remedies", results | run(evaluator.comparison(rows), settings))
