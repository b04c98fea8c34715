"""`demo` and `generate`: stream an answer, then time the same request in the other modes."""

from argparse import Namespace

from rich.console import Console
from rich.text import Text
from transformers import AutoTokenizer

from ..compat import CausalLM
from ..decoding.arguments import resolve_rule
from ..drafters.drafting import Drafting
from ..evaluation.speed import settings_to_compare, speed_table, time_request, timed_call
from ..judge.config import check_threshold
from ..judge.head import Judge
from ..runtime.optimize import optimize
from ..tables import one_line, points, with_interval
from ..tasks.examples import encode_prompt
from .models import load_drafting, load_model
from .stream import JUDGED_STYLE, ColouredStreamer

DEMO_PROMPT = (
    "A bakery makes 14 trays of rolls, with 12 rolls on each tray. It sells 95 rolls in the morning and 48 in the "
    "afternoon. How many rolls are left at the end of the day?"
)


def answer_and_time(options: Namespace) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not options.prompt.strip():
        raise ValueError("The prompt is empty. Give the text to answer.")
    if options.judge_threshold is not None:
        check_threshold(options.judge_threshold, "--judge-threshold")
    judge = Judge.from_pretrained(options.judge) if options.judge else None
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model, draft = load_model(options.model, device_map=options.device_map), load_drafting(options)
    draft.check(model)
    judge = judge or _bundled_judge(model, draft, options, console)
    if judge is not None:
        resolve_rule(judge, None, model, draft)
        if options.judge_threshold is not None:
            judge.threshold = options.judge_threshold
    elif options.shadow:
        raise ValueError("--shadow shows what a judge would keep. Give one with --judge.")

    with console.status("Optimizing the model for this machine"):
        model = optimize(model)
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


def _bundled_judge(model: CausalLM, drafting: Drafting, options: Namespace, console: Console) -> Judge | None:
    try:
        judge = Judge.for_model(model)
        drafting.check_reads(judge.config.features)
        return judge
    except ValueError:
        if options.judge_threshold:
            raise
        console.print("No judge is bundled for this model and drafter, so decoding is lossless. Give one with --judge.")
        return None


def _cost(judge: Judge) -> str:
    if not judge.threshold:
        return "That is lossless."
    lines = [
        f"Its drop on {entry['prompts']} prompts of {one_line(entry['rows'])}, in points (95%): "
        + with_interval(entry["drop"], entry["interval"], points)
        for entry in judge.config.measured
    ]
    if judge.config.calibration and judge.config.calibration.certifies(judge.threshold):
        lines.append(f"It is {judge.config.standing}, on {one_line(judge.config.calibration.rows)}.")
    return "\n".join(lines) or "What this threshold costs in quality has not been measured."
