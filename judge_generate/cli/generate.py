"""`demo` and `generate`: stream an answer, then time the same request in the other modes."""

from argparse import Namespace

from rich.console import Console
from rich.text import Text
from transformers import AutoTokenizer

from ..evaluation.speed import settings_to_compare, speed_table, time_request, timed_call
from ..judge.head import Judge
from ..tables import one_line, points, with_interval
from ..tasks.examples import encode_prompt
from .models import load_judged
from .stream import JUDGED_STYLE, ColouredStreamer


def answer_and_time(options: Namespace) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not options.prompt.strip():
        raise ValueError("The prompt is empty. Give the text to answer.")
    model, draft, judge = load_judged(options)
    if options.shadow and judge is None:
        raise ValueError("--shadow shows what a judge would keep. Give one with --judge.")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = encode_prompt(tokenizer, options.prompt)
    settings = settings_to_compare(draft, judge)
    if options.shadow:
        settings["shadow"] = settings.pop("judged") | {"judge_shadow": True}
    *others, shown = settings
    time_request(model, prompt[:8], max_new_tokens=4, **settings[shown])  # warms up both models

    console.print(f"\n{options.prompt}\n", style="bold")
    streamer = ColouredStreamer(tokenizer, console)
    answer, stats = timed_call(
        model, prompt, max_new_tokens=options.max_new_tokens, streamer=streamer, **settings[shown]
    )
    if options.trace or options.shadow:
        console.print("", stats.trace(tokenizer), sep="\n")
    if judge is not None and not options.shadow:
        coloured = (f"{answer.judged} of {answer.tokens} tokens", JUDGED_STYLE)
        console.print(Text.assemble("\n", coloured, " differ from the target's choice and were kept by the judge."))
        console.print(_cost(judge))

    timings = {}
    for name in [] if options.no_compare else others:
        with console.status(f"Timing {name} decoding"):
            timings[name] = [time_request(model, prompt, max_new_tokens=options.max_new_tokens, **settings[name])]
    console.print("\n" + speed_table(timings | {shown: [answer]}))


def _cost(judge: Judge) -> str:
    if not judge.threshold:
        return "That is lossless."
    lines = [
        f"Its drop in {_measure(entry['measure'])} on {entry['prompts']} prompts of {one_line(entry['rows'])}, "
        "in points (95%): " + with_interval(entry["drop"], entry["interval"], points)
        for entry in judge.config.measured
    ]
    if judge.config.calibration and judge.config.calibration.certifies(judge.threshold):
        lines.append(f"It is {judge.config.standing}, on {one_line(judge.config.calibration.rows)}.")
    return "\n".join(lines) or "What this threshold costs in quality has not been measured."


def _measure(name: str) -> str:
    """A rewording lowers agreement, though it may be as good."""
    return one_line(name).replace("agreement", "agreement with the lossless answer")
