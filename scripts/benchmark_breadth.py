"""Varies one thing at a time, and times each case beside stock plain `generate`. The cost model is checked on them."""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

import torch
from benchmark_rows import DATA_HELP, TEXTS, load_prompts
from project_speed import project
from transformers import AutoTokenizer, TextIteratorStreamer, pipeline

from judge_generate import Exact, JudgeCandidateGenerator, optimize
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.main import positive_integer
from judge_generate.cli.models import load_model
from judge_generate.decoding.loop import Decoder
from judge_generate.evaluation.speed import Timing, time_request, timed_call, tokens_per_second
from judge_generate.tables import markdown_table

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05}


class Case(NamedTuple):
    prompts: list[list[int]]  # one batch
    arguments: dict | None = None
    interface: str = "generate"


def cases(tokenizer, options, repeat):
    def prompts(text, count=1):
        return load_prompts(text, tokenizer, options.data, count * (repeat + 1))[-count:]

    def of_length(length):
        """Articles, cut in the middle."""
        articles = load_prompts("summary", tokenizer, options.data, 12 * (repeat + 1))[-12:]
        joined = [token for each in articles for token in each]
        return [joined[: length - 12] + joined[-12:]]

    found = {text: Case(prompts(text)) for text in TEXTS}
    found |= {name: Case(prompts("maths"), interface=name) for name in ("pipeline", "streaming")}
    found["sampled"] = Case(prompts("maths"), SAMPLING)
    found |= {f"batch of {size}": Case(prompts("maths", size)) for size in options.batch_sizes}
    found |= {f"prompt of {length}": Case(of_length(length)) for length in options.prompt_lengths}
    return {name: case for name, case in found.items() if not options.cases or name in options.cases}


def run(model, tokenizer, case, **call):
    """The timing, and the `judge_stats` if the interface gives them."""
    torch.manual_seed(0)
    call |= case.arguments or {}
    if case.interface == "streaming":
        call["streamer"] = TextIteratorStreamer(tokenizer, skip_prompt=True)
    if case.interface != "pipeline":
        return timed_call(model, *case.prompts, **call)
    [prompt], generator = case.prompts, pipeline("text-generation", model, tokenizer=tokenizer, device=model.device)
    start = time.perf_counter()
    [output] = generator(tokenizer.decode(prompt), do_sample=False, return_tensors=True, **call)
    return Timing(len(output["generated_token_ids"]) - len(prompt), time.perf_counter() - start, None, 0), None


def modelled(prices, case, timing, stats):
    """The seconds that the cost model gives for this request, from its lengths and its share of accepted tokens."""
    origins = [each.origin for row in stats.rows for each in row.tokens]
    tried, rows = len(origins) - origins.count("target"), len(case.prompts)
    step = float(prices.draft(rows, torch.ones(1).numpy())[0])
    _, gain = project(prices.verify, step, origins.count("drafted") / max(1, tried), rows)
    return float(prices.verify(sum(map(len, case.prompts))) + timing.tokens / rows * prices.verify(rows) / gain)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--model", default=DEMO_TARGET)
    parser.add_argument("--assistant-model", default=DEMO_DRAFT)
    parser.add_argument("--cases", nargs="+", help='such as maths or "batch of 4" (default: all)')
    parser.add_argument("--batch-sizes", type=positive_integer, nargs="*", default=[4, 16])
    parser.add_argument("--prompt-lengths", type=positive_integer, nargs="*", default=[50, 4000])
    parser.add_argument("--repeats", type=positive_integer, default=2, help="with other prompts; stock runs the first")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=64)
    parser.add_argument("--output", type=Path, help="write every request's timing to this JSON file")
    options = parser.parse_args()

    tokenizer, length = AutoTokenizer.from_pretrained(options.model), {"max_new_tokens": options.max_new_tokens}
    model, draft = load_model(options.model), load_model(options.assistant_model)
    repeats = [cases(tokenizer, options, repeat) for repeat in range(options.repeats)]
    # optimize() works in place, so stock goes first.
    time_request(model, [1, 2], max_new_tokens=4)
    stock = {name: run(model, tokenizer, case, **length)[0] for name, case in repeats[0].items()}
    model, draft = optimize(model), optimize(draft, role="draft")
    lossless = {"assistant_model": draft, "judge": Exact()}
    time_request(model, [1, 2], max_new_tokens=4, **lossless)
    prices = Decoder(model, JudgeCandidateGenerator(draft), ()).planner.prices

    table, requests = [], {}
    for name in stock:
        plain = [run(model, tokenizer, each[name], **length)[0] for each in repeats]
        ours, stats = zip(*(run(model, tokenizer, each[name], **length, **lossless) for each in repeats), strict=True)
        seconds = sum(each.seconds for each in ours)
        expected = all(stats) and sum(
            map(modelled, [prices] * len(ours), (each[name] for each in repeats), ours, stats)
        )
        paces = [f"{tokens_per_second(each):.2f}" for each in ([stock[name]], plain, ours)]
        gain = f"{tokens_per_second(ours[:1]) / tokens_per_second([stock[name]]):.2f}x"
        table.append(
            [name, *paces, gain, f"{seconds / len(ours):.1f}", f"{expected / len(ours):.1f}" if expected else ""]
        )
        requests[name] = {"stock": [stock[name]], "plain": plain, "lossless": ours}
        print(*table[-1], flush=True)
    header = ["Case", "Stock", "Plain, optimized", "Lossless", "Over stock", "Seconds a request", "By the cost model"]
    print(f"\nTokens a second:\n\n{markdown_table(header, table)}")
    if options.output:
        options.output.write_text(json.dumps({"fields": Timing._fields, "requests": requests}) + "\n")


if __name__ == "__main__":
    main()
