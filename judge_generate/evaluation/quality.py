"""Decodes whole responses at several thresholds, and compares each with the lossless one."""

from collections.abc import Callable, Sequence
from typing import Any

from tqdm.auto import tqdm

from ..decoding.loop import Decoder, Job
from ..decoding.rows import Row
from ..mining.run_folder import RunFolder, progress_bar
from ..tasks.task import Example
from .intervals import paired_drop

Outcome = dict[str, int]


def compare_thresholds(
    decoder: Decoder,
    folder: RunFolder,
    examples: Sequence[Example],
    thresholds: Sequence[float],
    answer_of: Callable[[list[int]], Any],
    max_new_tokens: int,
    disable_tqdm: bool = False,
) -> list[dict[str, Any]]:
    """A summary for each of `thresholds`, which must rise. Without a reference, "right" is the lossless answer."""

    def job(row: Row, example: Example, progress: tqdm) -> Job:
        outcomes: list[Outcome] = []
        reference = example.reference
        yield
        if reference is None:
            reference = answer_of(row.response)
        for row.threshold in (0.0, *thresholds):
            # Two thresholds give the same text until the looser one keeps something that the stricter one refused.
            fork = next((each for each in row.rounds if each.refused_risk < row.threshold), None)
            if fork:
                decoder.rewind(row, row.tokens[: fork.start])
                yield
            stats = row.stats
            right = bool(answer_of(row.response) == reference)
            outcomes.append(
                {"right": right, "tokens": stats.new_tokens, "rounds": stats.rounds, "judged": stats.judged}
            )
        folder.write(example, {"outcomes": outcomes})
        progress.update()

    remaining = [example for example in examples if folder.read(example) is None]
    rows = ((Row(each.prompt, len(each.prompt) + max_new_tokens), each) for each in remaining)
    with progress_bar("Comparing", len(examples), len(examples) - len(remaining), disable_tqdm) as bar:
        decoder.run((row, job(row, example, bar)) for row, example in rows)

    lossless, *judged = zip(*(record["outcomes"] for each in examples if (record := folder.read(each))), strict=True)
    return [_summarise(threshold, lossless, outcomes) for threshold, outcomes in zip(thresholds, judged, strict=True)]


def _summarise(threshold: float, lossless: Sequence[Outcome], judged: Sequence[Outcome]) -> dict[str, Any]:
    drop, interval = paired_drop(*([bool(each["right"]) for each in outcomes] for outcomes in (lossless, judged)))
    return {
        "threshold": threshold,
        "prompts": len(judged),
        "drop": drop,
        "interval": list(interval),
        "lossless": _totals(lossless),
        "judged": _totals(judged),
    }


def _totals(outcomes: Sequence[Outcome]) -> dict[str, float]:
    totals = {name: sum(each[name] for each in outcomes) for name in outcomes[0]}
    return {**totals, "tokens_per_round": totals["tokens"] / totals["rounds"]}
