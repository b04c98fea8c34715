"""Times batches and sampling beside plain `generate`, stock and optimized, and then one long response."""

import argparse
import json
import time
from pathlib import Path
from unittest.mock import patch

import torch
from benchmark_rows import DATA_HELP, load_rows
from transformers import AutoTokenizer

from judge_generate import Exact, optimize
from judge_generate.cli.main import positive_integer
from judge_generate.cli.models import DEMO_DRAFT, DEMO_TARGET, load_model
from judge_generate.decoding.loop import Decoder
from judge_generate.evaluation.speed import settings_to_compare, speed_table, time_request
from judge_generate.runtime.runner import Runner
from judge_generate.tasks.examples import encode_prompt

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05}
LONG_PROMPT = "Write a long story about a lighthouse keeper."


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--batch-sizes", type=positive_integer, nargs="+", default=[1, 4, 16])
    parser.add_argument("--batches", type=positive_integer, default=2, help="of each size; stock runs the first only")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=48)
    parser.add_argument("--output", type=Path, help="write every request's timing to this JSON file")
    return parser.parse_args()


def long_response(model, draft, prompt):
    """Milliseconds a round, in all and outside the models' passes, early and late in 1,100 tokens."""
    rounds, in_passes = [], []
    step, feed = Decoder._step, Runner.feed

    def timed_feed(*args, **kwargs):
        start = time.perf_counter()
        result = feed(*args, **kwargs)
        in_passes.append(time.perf_counter() - start)
        return result

    def timed_step(decoder):
        in_passes.clear()
        written, start = len(decoder.rows[0].response), time.perf_counter()
        step(decoder)
        seconds = time.perf_counter() - start
        rounds.append((written, 1000 * seconds, 1000 * (seconds - sum(in_passes))))

    with patch.object(Decoder, "_step", timed_step), patch.object(Runner, "feed", timed_feed):
        lengths = {"min_new_tokens": 1100, "max_new_tokens": 1100, "num_assistant_tokens": 5}
        time_request(model, prompt, assistant_model=draft, judge=Exact(), **lengths)
    for around in (100, 1000):
        near = torch.tensor([each[1:] for each in rounds if abs(each[0] - around) < 80])
        total, outside = near.median(0).values
        yield f"Near token {around}: {total:.0f} ms a round, {outside:.1f} outside the passes (median of {len(near)})."


def main():
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(DEMO_TARGET)
    rows = load_rows("gsm8k_test", options.data).take(max(options.batch_sizes) * options.batches)
    prompts = [encode_prompt(tokenizer, row["question"]) for row in rows]
    model, draft = load_model(DEMO_TARGET), load_model(DEMO_DRAFT)
    timings = {}

    def measure(size, batches, settings, **common):
        for start in range(0, size * batches, size):
            for name, arguments in settings.items():
                torch.manual_seed(start)
                batch = prompts[start : start + size]
                timing = time_request(model, *batch, max_new_tokens=options.max_new_tokens, **arguments, **common)
                timings.setdefault(f"{size}, {name}", []).append(timing)
                print(size, name, timing, flush=True)

    # optimize() works in place, so stock goes first.
    time_request(model, prompts[0][:4], max_new_tokens=4)
    for size in options.batch_sizes:
        measure(size, 1, {"stock": {}})
    model, draft = optimize(model), optimize(draft, role="draft")
    ours = settings_to_compare(draft, None)
    time_request(model, prompts[0][:4], max_new_tokens=4, **ours["lossless"])
    for size in options.batch_sizes:
        measure(size, options.batches, ours)
    measure(1, options.batches, {f"{name}, sampled": arguments for name, arguments in ours.items()}, **SAMPLING)

    summary = list(long_response(model, draft, encode_prompt(tokenizer, LONG_PROMPT)))
    print("", speed_table(timings), "", *summary, sep="\n")
    if options.output:
        requests = {name: [each._asdict() for each in runs] for name, runs in timings.items()}
        options.output.write_text(json.dumps({"summary": summary, "requests": requests}, indent=1) + "\n")


if __name__ == "__main__":
    main()
