"""Chooses every threshold, on GSM8K training rows that no judge was fitted on."""

from bisect import bisect_left
from dataclasses import asdict

from judge_generate import Divergence, Margin, TopK
from judge_generate.evaluation.calibration import PILOT_PROMPTS, SHARES_KEPT, thresholds_keeping
from judge_generate.evaluation.costs import count_rounds
from judge_generate.evaluation.summary import summarise

from . import judges
from .bench import WINDOW

ROWS = 128
CANDIDATES = {"AutoJudge": SHARES_KEPT[:4], "SelfJudge": SHARES_KEPT[:3]}  # for the bundled thresholds
MAX_DROP = 0.03
WIDE_BUDGET = 0.1


def training_rows(bench):
    return bench.rows("gsm8k_train")[judges.FIRST_UNFITTED_ROW :][:ROWS]


def contenders(bench):
    trained = {"AutoJudge": judges.load(bench, "gsm8k"), "SelfJudge": judges.load(bench, "general")}
    return {"TopK": TopK(2), "Margin": Margin(1), "Divergence": Divergence(1), **trained}


def replayed_pace(outcomes, threshold):
    """Tokens a round if the lossless texts stayed as they are. Judged runs of this size would be noisier."""
    rounds = 0
    for each in outcomes:
        rejected = {position for position, risk in each.risks if risk is None or risk >= threshold}
        rounds += count_rounds(each.tokens, rejected, WINDOW)
    return sum(each.tokens for each in outcomes) / rounds


def matching(outcomes, pace):
    risks = sorted({risk for each in outcomes for _, risk in each.risks if risk is not None})
    return risks[bisect_left(risks, pace, key=lambda threshold: replayed_pace(outcomes, threshold))]


def within_budget(curve):
    """The loosest whose drop is within the budget, on a line through zero against the number of judged tokens.

    One threshold's own drop is too noisy to go by, and harm adds up along a response. A gain is luck, and must not
    make room for a loss at a looser threshold.
    """
    drop_per_token = sum(max(0, each["drop"]) for each in curve) / sum(each["judged"] for each in curve)
    safe = [each["threshold"] for each in curve if each["judged"] * drop_per_token <= MAX_DROP]
    if not safe:
        raise SystemExit("Even the strictest threshold costs too much. Try stricter ones.")
    return safe[-1]


def choose(bench):
    evaluator = bench.evaluator("gsm8k")
    comparison = evaluator.comparison(training_rows(bench))
    prompts = list(comparison.prompts)
    pilot, others = prompts[:PILOT_PROMPTS], prompts[PILOT_PROMPTS:]
    shadows = {name: evaluator.setting(judge, 0) for name, judge in contenders(bench).items()}
    comparison.run(pilot, list(shadows.values()))
    ladders = {
        name: [shadows[name].at(each) for each in thresholds_keeping(shares, comparison, pilot, shadows[name])]
        for name, shares in CANDIDATES.items()
    }
    comparison.run(others, [*shadows.values(), *(each for ladder in ladders.values() for each in ladder)])

    seen = {name: [each for _, each in comparison.pairs(prompts, shadow)] for name, shadow in shadows.items()}
    # TopK cannot be stricter than this, so the others have to match it.
    pace = replayed_pace(seen["TopK"], 2)
    curves = {
        name: [{"threshold": each.threshold, **summarise(comparison.pairs(others, each))} for each in ladder]
        for name, ladder in ladders.items()
    }
    bundled = {name: within_budget(curve) for name, curve in curves.items()}
    strict_pace = replayed_pace(seen["AutoJudge"], bundled["AutoJudge"])
    bench.save(
        "thresholds",
        {
            "replayed_tokens_per_round": pace,
            "matched": {name: matching(outcomes, pace) for name, outcomes in seen.items()} | {"TopK": 2},
            "bundled": bundled,
            "matched_to_bundled": {name: matching(seen[name], strict_pace) for name in ("Margin", "Divergence")},
            "curves": curves,
        },
    )


def calibrate(bench):
    """With a budget that so few prompts can certify, and then with the usual one."""
    evaluator, rows, results = bench.evaluator("gsm8k"), training_rows(bench)[PILOT_PROMPTS:], []
    ladder = [each["threshold"] for each in bench.load("thresholds")["curves"]["AutoJudge"]]
    for budget in (WIDE_BUDGET, 0.02):
        results.append(evaluator.calibrate(judges.load(bench, "gsm8k"), rows, budget, thresholds=ladder))
        print(results[-1])
    bench.save("calibrations", [asdict(each) for each in results])
