"""Decodes whole responses at several thresholds, and compares each with the lossless one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..decoding.loop import Decoder, Job
from ..decoding.rows import Row
from ..mining.run_folder import RunFolder, progress_bar
from ..storage import read_json, write_json
from ..tasks.examples import Example, Examples
from .intervals import paired_drop

Outcome = dict[str, int]


class OutcomeStore(RunFolder):
    def read(self, example: Example) -> list[Outcome] | None:
        if not self._path(example).exists():
            return None
        record = read_json(self._path(example))
        self.check_digest(example, record["prompt_digest"])
        return record["outcomes"]

    def write(self, example: Example, outcomes: list[Outcome]) -> None:
        write_json(self._path(example), {"prompt_digest": example.digest, "outcomes": outcomes})

    def _path(self, example: Example) -> Path:
        return self.folder / "prompts" / f"{example.id:06d}.json"


def compare_thresholds(
    decoder: Decoder,
    store: OutcomeStore,
    examples: Examples,
    thresholds: Sequence[float],
    max_new_tokens: int,
    disable_tqdm: bool = False,
) -> list[dict[str, Any]]:
    """A summary for each of `thresholds`, which must rise. Without a right answer, the lossless one counts."""

    def job(example: Example, row: Row, progress: tqdm) -> Job:
        outcomes: list[Outcome] = []
        yield
        lossless_answer = example.answer(row.response)
        for row.threshold in (0.0, *thresholds):
            # Two thresholds give the same text until the looser one keeps something that the stricter one refused.
            fork = next((each for each in row.rounds if each.refused_risk < row.threshold), None)
            if fork:
                decoder.rewind(row, row.tokens[: fork.start])
                yield
            score = example.score(row.response) if example.task.has_right_answers else None
            right = example.keeps_answer(lossless_answer, row.response) if score is None else score == 1
            stats = row.stats
            outcomes.append(
                {"right": bool(right), "tokens": stats.new_tokens, "rounds": stats.rounds, "judged": stats.judged}
            )
        store.write(example, outcomes)
        progress.update()

    processes = store.processes
    own = [index for index in range(len(examples)) if processes.owns(index)]
    remaining = [index for index in own if store.read(examples[index]) is None]
    waiting = (examples[index] for index in remaining)
    rows = ((each, Row(each.prompt, len(each.prompt) + max_new_tokens)) for each in waiting)
    with progress_bar("Comparing", len(own), len(own) - len(remaining), disable_tqdm or not processes.is_main) as bar:
        decoder.run((row, job(example, row, bar)) for example, row in rows)
    processes.wait()

    lossless, *judged = zip(*filter(None, map(store.read, examples)), strict=True)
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
