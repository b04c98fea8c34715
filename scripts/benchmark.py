"""Times stock transformers, llama.cpp and judge_generate side by side on held-out prompts, prefill included."""

import argparse
import json
import resource
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import llama_cpp
import round_profile
import torch
import transformers
from benchmark_rows import DATA_HELP, TEXTS, load_prompts
from tqdm.auto import tqdm

from judge_generate import Judge, optimize
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.main import positive_integer
from judge_generate.cli.models import load_model
from judge_generate.evaluation.speed import (
    gain,
    settings_to_compare,
    speed_table,
    time_in_turns,
    times,
    tokens_per_second,
)
from judge_generate.runtime.onnx_runner import ONNX_ATTRIBUTE


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--text", choices=TEXTS, default="maths")
    parser.add_argument("--model", default=DEMO_TARGET)
    parser.add_argument("--assistant-model", default=DEMO_DRAFT)
    parser.add_argument("--judge", help="default: the bundled one")
    parser.add_argument("--dtype", default="auto", help="in which the models are loaded (default: the checkpoint's)")
    parser.add_argument("--prompts", type=positive_integer, default=15, help="for lossless and judged decoding")
    parser.add_argument("--slow-prompts", type=positive_integer, default=3, help="for the other settings")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=128)
    parser.add_argument(
        "--disk-offload", type=Path, help="a folder; the target's layers are read from disk in each pass"
    )
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's binary, built for this machine")
    parser.add_argument("--gguf", nargs="+", type=Path, help="its target, and then the drafts to choose from")
    parser.add_argument("--output", type=Path, help="write every request's timing to this JSON file")
    options = parser.parse_args()
    if bool(options.llama_server) != (len(options.gguf or ()) > 1):
        parser.error("--llama-server and --gguf, with a target and a draft, go together")
    return options


def load_target(options):
    if not options.disk_offload:
        return load_model(options.model, options.dtype)
    # A map may not name a module inside another, so these are the parts of a Llama.
    kept = "model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"
    placement = dict.fromkeys(kept, 0 if torch.cuda.is_available() else "cpu") | {"model.layers": "disk"}
    return transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, device_map=placement, offload_folder=options.disk_offload
    )


def measure(model, prompts, settings, max_new_tokens, peer=None):
    turns = time_in_turns(model, prompts, settings, max_new_tokens)
    if peer:
        turns = (found | {"llama.cpp": peer(prompt)} for found, prompt in zip(turns, prompts, strict=True))
    found = list(tqdm(turns, total=len(prompts), desc=", ".join(settings), unit="prompt"))
    return {name: [each[name] for each in found] for name in found[0]}


def compare(timings, name, baseline):
    shared = min(len(timings[name]), len(timings[baseline]))
    return f"{name} / {baseline}: {times(gain(timings[name], timings[baseline]))}, on {shared} prompts"


def main():
    options = parse_options()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompts = load_prompts(options.text, tokenizer, options.data, options.prompts + 2)
    prompts, spare = prompts[:-2], prompts[-2:]  # the peer's setting is chosen on those
    few, length = prompts[: options.slow_prompts], options.max_new_tokens
    model, draft = load_target(options), load_model(options.assistant_model, options.dtype)
    task = "gsm8k" if options.text == "maths" else None
    judge = Judge.from_pretrained(options.judge) if options.judge else Judge.for_model(model, task)
    judge.check_models(model, draft)

    # optimize() works in place, so the stock settings go first.
    timings = measure(model, few, {"stock plain": {}, "stock assisted": {"assistant_model": draft}}, length)
    best_stock = max(timings, key=lambda name: tokens_per_second(timings[name]))
    start = time.perf_counter()
    model, draft = optimize(model), optimize(draft, role="draft")
    start_up = time.perf_counter() - start
    ours = settings_to_compare(draft, judge)
    timings |= measure(model, few, {"plain": ours.pop("plain")}, length)
    with ExitStack() as stack:
        peer, notes = None, []
        if options.llama_server:
            target, *drafts = options.gguf
            arguments = llama_cpp.best_arguments(options.llama_server, target, drafts, spare, length)
            peer = stack.enter_context(llama_cpp.serving(options.llama_server, arguments, length))
            peer(spare[0])
            notes.append("llama.cpp ran with " + " ".join(getattr(each, "name", str(each)) for each in arguments))
        timings |= measure(model, prompts, ours, length, peer)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if model.device.type == "cpu":
        notes.append(round_profile.shares(model, spare[0], max_new_tokens=length, **ours["judged"]))
    if getattr(draft, ONNX_ATTRIBUTE, None):
        notes.append(round_profile.draft_step(draft, spare[0]))
    summary = [
        compare(timings, "plain", best_stock),
        compare(timings, "lossless", best_stock),
        compare(timings, "judged", "lossless"),
        *(compare(timings, name, "llama.cpp") for name in ours if peer),
        *notes,
        f"optimize(): {start_up:.0f} s. Peak resident memory: {peak / 1e9:.1f} GB.",
        f"{model.device}, {torch.get_num_threads()} threads, torch {torch.__version__}, transformers "
        f"{transformers.__version__}, threshold {judge.threshold:.3g}, at most {length} new tokens.",
    ]
    print(speed_table(timings), "", *summary, sep="\n")
    if options.output:
        requests = {name: [each._asdict() for each in runs] for name, runs in timings.items()}
        options.output.write_text(json.dumps({"summary": summary, "requests": requests}, indent=1) + "\n")


if __name__ == "__main__":
    main()
