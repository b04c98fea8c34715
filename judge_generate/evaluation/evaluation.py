"""Runs plain decoding, lossless speculation and the contenders on the same prompts, and gathers their figures."""

import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..acceptance.rules import Exact
from ..judge.head import Judge
from ..judge.identity import ModelIdentity
from ..tasks.examples import digest_of
from .comparison import Comparison
from .costs import Costs
from .report import LOSSLESS_NAME, PLAIN_NAME, Report
from .settings import LOSSLESS, Setting
from .speed import Timing, tokens_per_second
from .summary import measure, scores_too_low, summarise
from .timing import Timer, TimingLog, speed_figures


class Contender(NamedTuple):
    family: str  # its other thresholds share it
    judge: Any
    setting: Setting

    @property
    def name(self) -> str:
        threshold = f"{self.setting.threshold:g}"
        return f"{self.family} at {threshold}" if isinstance(self.judge, Judge) else f"{self.family}({threshold})"


def evaluate(
    comparison: Comparison,
    contenders: Sequence[Contender],
    timer: Timer,
    timed_prompts: int,
    conditions: dict[str, Any],
) -> Report:
    prompts = list(comparison.prompts)
    comparison.run(prompts, [each.setting for each in contenders])
    pairs = comparison.pairs(prompts, LOSSLESS)
    lossless = {**summarise(pairs), "threshold": 0.0, "interval": None}
    rows = {
        PLAIN_NAME: {**lossless, "family": PLAIN_NAME, "tokens_per_round": 1.0},
        LOSSLESS_NAME: {**lossless, "family": LOSSLESS_NAME},
    }
    for each in contenders:
        figures = summarise(comparison.pairs(prompts, each.setting))
        rows[each.name] = {**figures, "threshold": each.setting.threshold, "family": each.family}

    # Other processes wait, since their work would slow this one's.
    timed = sorted(prompts)[:timed_prompts] if comparison.store.processes.is_main else []
    if timed:
        timings = _time(comparison, timed, contenders, timer)
        fixed = [name for name in timings if name not in rows]
        best = max((timings[name] for name in (PLAIN_NAME, LOSSLESS_NAME, *fixed)), key=tokens_per_second)
        for name in fixed:
            tokens, rounds = (sum(getattr(each, field) for each in timings[name]) for field in ("tokens", "rounds"))
            rows[name] = {**lossless, "family": name, "tokens_per_round": tokens / rounds}
        baselines = {"plain": timings[PLAIN_NAME], "best_lossless": best}
        rows = {name: {**rows[name], "speed": speed_figures(timings[name], baselines)} for name in timings}
    comparison.store.processes.wait()

    models = ModelIdentity.of(timer.model), timer.drafting.identity(timer.model)
    target, draft = (each.for_sharing(None).name for each in models)
    return Report(
        target=target,
        draft=draft,
        prompts=len(prompts),
        measure=measure(pairs),
        scores_too_low=scores_too_low(pairs),
        timed_prompts=len(timed),
        machine=timer.machine,
        settings=rows,
        **conditions,
    )


def _time(
    comparison: Comparison, timed: list[str], contenders: Sequence[Contender], timer: Timer
) -> dict[str, list[Timing]]:
    identity = digest_of(timed, [(each.name, each.setting.key) for each in contenders], timer.machine, platform.node())
    log = TimingLog(comparison.store.folder / "timings" / f"{identity}.json")
    tokens = [comparison.examples[comparison.prompts[each]].prompt for each in timed]
    has_own_shape = timer.drafting.tree or timer.drafting.kind == "lookup"
    if log.best_window is None and not has_own_shape:
        outcomes = [each for each, _ in comparison.pairs(list(comparison.prompts), LOSSLESS)]
        accepted, rejected = sum(each.accepted for each in outcomes), sum(each.mismatches for each in outcomes)
        costs = Costs.measure(timer.model, timer.drafting, tokens[0])
        log.best_window = costs.best_window(accepted / max(1, accepted + rejected))

    settings = {PLAIN_NAME: {}, LOSSLESS_NAME: timer.speculating(Exact())}
    if log.best_window not in (None, timer.window):
        settings[f"{LOSSLESS_NAME}, window {log.best_window}"] = timer.speculating(Exact(), window=log.best_window)
    settings |= {each.name: timer.speculating(each.judge, each.setting.threshold) for each in contenders}
    return timer.time(tokens, settings, log, comparison.disable_tqdm)
