"""Decodes the same prompts under several settings, and shares whatever text they have in common."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real

from tqdm.auto import tqdm

from ..acceptance.rules import Rule
from ..decoding.loop import Decoder, Job
from ..decoding.rows import Row
from ..mining.run_folder import exclusive, progress_bar
from ..tasks import task_identity
from ..tasks.examples import Example, Examples, digest_of
from .outcomes import Outcome, OutcomeStore
from .settings import LOSSLESS, Setting

logger = logging.getLogger(__name__)

Pair = tuple[Outcome, Outcome]  # one prompt's: lossless, and under a setting
REPEATED_RUN = 4


class Comparison:
    """`prompts` maps each distinct prompt's digest to its row, in the rows' order."""

    def __init__(
        self,
        examples: Examples,
        store: OutcomeStore,
        make_decoder: Callable[[Sequence[Rule]], Decoder],
        max_new_tokens: int,
        disable_tqdm: bool,
    ) -> None:
        self.examples = examples
        self.store = store
        self.make_decoder = make_decoder
        self.max_new_tokens = max_new_tokens
        self.disable_tqdm = disable_tqdm
        identities = {id(task): task_identity(task) for task in examples.tasks}
        self.prompts: dict[str, int] = {}
        for example in examples:
            self.prompts.setdefault(digest_of(example.digest, identities[id(example.task)]), example.id)
        if repeats := len(examples) - len(self.prompts):
            logger.warning("%d rows repeat an earlier one. They would give the same text, so they count once.", repeats)

    def pairs(self, prompts: Sequence[str], setting: Setting) -> list[Pair]:
        """Of those that have been decoded."""
        found = ((self.store.get(prompt, LOSSLESS), self.store.get(prompt, setting)) for prompt in prompts)
        return [(lossless, outcome) for lossless, outcome in found if lossless and outcome]

    def run(
        self,
        prompts: Sequence[str],
        settings: Sequence[Setting],
        still_wanted: Callable[[], Sequence[Setting]] | None = None,
    ) -> None:
        """Decode what the store lacks. `still_wanted` is asked before each prompt, and may leave settings out."""
        store, processes = self.store, self.store.processes
        rules = {each.identity: each.rule for each in settings if each.identity != LOSSLESS.identity}
        decoder = self.make_decoder(list(rules.values()))

        def missing(prompt: str, wanted: Sequence[Setting]) -> list[Setting]:
            return [each for each in dict.fromkeys([LOSSLESS, *wanted]) if not store.get(prompt, each)]

        def jobs(bar: tqdm) -> Iterator[tuple[Row, Job]]:
            for prompt in remaining:
                example = self.examples[self.prompts[prompt]]
                row = Row(example.prompt, len(example.prompt) + self.max_new_tokens)
                wanted = still_wanted() if still_wanted else [LOSSLESS, *settings]
                if not (wanted and (pending := missing(prompt, wanted))):
                    bar.update()
                    continue
                indices = {each: list(rules).index(each.identity) if each.identity in rules else 0 for each in pending}
                yield row, self._job(decoder, row, example, prompt, indices, bar)

        # Files are often sorted by subject or difficulty. In the digests' order, any first part is a fair sample.
        own = [prompt for index, prompt in enumerate(sorted(prompts)) if processes.owns(index)]
        with exclusive(store.folder, processes):
            store.refresh()
            remaining = [prompt for prompt in own if missing(prompt, settings)]
            is_hidden = self.disable_tqdm or not (processes.is_main and remaining)
            with progress_bar("Comparing", len(own), len(own) - len(remaining), is_hidden) as bar:
                decoder.run(jobs(bar))
            processes.wait()
            store.refresh()
            processes.wait()  # so that all have read the same outcomes before any adds to them

    def _job(
        self, decoder: Decoder, row: Row, example: Example, prompt: str, rule_of: dict[Setting, int], bar: tqdm
    ) -> Job:
        """Two settings give the same text until their first differing decision.

        Going on with the one that parts last walks the tree of texts depth first, so no token is decoded twice.
        """

        def parting(setting: Setting) -> int:
            """The start of the first round that would go otherwise."""
            for start, each in row.asked:
                if (each.risk(rule_of[setting]) < setting.threshold) != (each.risk(row.rule) < row.threshold):
                    return start
            return len(row.tokens)

        pending, outcome = list(rule_of), None
        while pending:
            setting = max(pending, key=parting)  # at first all tie, and lossless is ahead
            pending.remove(setting)
            shared = parting(setting)
            row.rule, row.threshold = rule_of[setting], setting.threshold
            if outcome is None or shared < len(row.tokens):
                decoder.rewind(row, row.tokens[:shared])
                yield
                lossless = self.store.get(prompt, LOSSLESS)
                outcome = _outcome(example, row, lossless.response if lossless and lossless.response else row.response)
            self.store.add(prompt, setting, _with_details(outcome, setting, row))
            bar.update(min(1 / len(rule_of), bar.total - bar.n))


def _outcome(example: Example, row: Row, lossless: list[int]) -> Outcome:
    response, stats = row.response, row.stats
    score = example.score(response)
    if not (score is None or (isinstance(score, Real) and 0 <= float(score) <= 1)):
        raise ValueError(
            f"{example.name}: the task {example.task.name!r} gave the score {score!r:.60}. Scale its scores to lie "
            "between 0 and 1."
        )
    # Two responses without an answer need not say the same.
    agrees = response == lossless or (
        (answer := example.answer(lossless)) is not None and example.keeps_answer(answer, response)
    )
    runs = [tuple(response[start : start + REPEATED_RUN]) for start in range(len(response) - REPEATED_RUN + 1)]
    return Outcome(
        None if score is None else float(score),
        bool(agrees),
        stats.new_tokens,
        stats.rounds,
        stats.accepted,
        len(row.rulings),
        stats.judged,
        log_likelihood=round(sum(row.log_probs) / len(response), 4),
        repetition=round(1 - len(set(runs)) / len(runs), 4) if runs else 0.0,
    )


def _with_details(outcome: Outcome, setting: Setting, row: Row) -> Outcome:
    if setting == LOSSLESS:
        return outcome._replace(response=row.response)
    if setting.threshold:
        return outcome
    risks = {index - row.prompt_length: ruling.risk(row.rule) for index, ruling in row.rulings.items()}
    return outcome._replace(
        risks=[(at, float(f"{risk:.4g}") if risk < math.inf else None) for at, risk in risks.items()]
    )
