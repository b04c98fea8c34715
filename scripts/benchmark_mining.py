"""Labels an hour: our trainers against each paper's plain procedure, on stock kernels and on ours.

The plain procedures take one prompt at a time and keep no cache between labels. They are spared the pass that the
papers' scripts spend on features, and checking the rows and saving count only against ours. See docs/benchmarks.md.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from benchmark_rows import DATA_HELP, load_rows
from transformers import AutoTokenizer

from judge_generate import AutoJudgeTrainer, JudgeTrainingArguments, SelfJudgeTrainer, optimize
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.models import load_model
from judge_generate.storage import write_json
from judge_generate.tasks.examples import encode_prompt
from judge_generate.tasks.maths import last_number

SUFFIX_LENGTH = 20
FIRST_ROW = 1600  # no judge was fitted on these


def finish(model, tokens, limit):
    if len(tokens) >= limit or tokens[-1] == model.generation_config.eos_token_id:
        return tokens
    ids = torch.tensor([tokens], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_length=limit, do_sample=False)[0].tolist()


def logits_from(model, tokens, start):
    """Those that predict `tokens[start:]`."""
    ids = torch.tensor([tokens[:-1]], device=model.device)
    return model(ids, use_cache=False, logits_to_keep=len(tokens) - start).logits[0].float()


def mismatches(draft, tokens, start):
    guesses = logits_from(draft, tokens, start).argmax(-1).tolist() if start < len(tokens) else []
    return [(at, guess) for at, guess in enumerate(guesses, start) if guess != tokens[at]]


def plain_selfjudge(model, draft, tokenizer, prompt, limit):
    def log_probs(tokens, start):
        return logits_from(model, tokens, start).log_softmax(-1)[range(len(tokens) - start), tokens[start:]]

    text = finish(model, prompt, limit)
    original = log_probs(text, len(prompt))
    for at, token in mismatches(draft, text, len(prompt)):
        swapped = log_probs([*text[:at], token, *text[at + 1 : at + 1 + SUFFIX_LENGTH]], at)
        yield (swapped.sum() - original[at - len(prompt) :][: len(swapped)].sum()).item()


def plain_autojudge(model, draft, tokenizer, prompt, limit):
    def answer(tokens):
        return last_number(tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True))

    text = finish(model, prompt, limit)
    expected, waiting = answer(text), mismatches(draft, text, len(prompt))
    while waiting and expected is not None:
        at, token = waiting.pop(0)
        swapped = finish(model, [*text[:at], token], limit)
        important = answer(swapped) != expected
        if not important:
            text, waiting = swapped, mismatches(draft, swapped, at + 1)
        yield important


METHODS = {"selfjudge": (plain_selfjudge, SelfJudgeTrainer), "autojudge": (plain_autojudge, AutoJudgeTrainer)}


@torch.no_grad()
def run_plain(method, models, tokenizer, rows, max_new_tokens):
    prompts = [encode_prompt(tokenizer, row["question"]) for row in rows]
    procedure = METHODS[method][0]
    return sum(1 for each in prompts for _ in procedure(*models, tokenizer, each, len(each) + max_new_tokens))


def run_ours(method, models, tokenizer, rows, max_new_tokens):
    with tempfile.TemporaryDirectory() as folder:
        args = JudgeTrainingArguments(folder, max_new_tokens, SUFFIX_LENGTH, disable_tqdm=True)
        task, prompts = "gsm8k" if method == "autojudge" else None, [{"prompt": row["question"]} for row in rows]
        return len(METHODS[method][1](*models, tokenizer, task, args=args, train_dataset=prompts).mine())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--model", default=DEMO_TARGET)
    parser.add_argument("--assistant-model", default=DEMO_DRAFT)
    parser.add_argument("--method", choices=METHODS, required=True)
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--output", type=Path, help="a JSON file for the timings")
    options = parser.parse_args()

    rows = list(load_rows("gsm8k_train", options.data).skip(FIRST_ROW).take(options.prompts))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    stock = load_model(options.model), load_model(options.assistant_model)
    fast = optimize(load_model(options.model)), optimize(load_model(options.assistant_model), role="draft")
    settings = {"ours": (run_ours, fast), "plain, our kernels": (run_plain, fast), "plain, stock": (run_plain, stock)}
    results = {}
    for name, (run, models) in settings.items():
        for model in models:
            finish(model, [5, 6, 7], 6)  # warms up
        start = time.perf_counter()
        labels = run(options.method, models, tokenizer, rows, options.max_new_tokens)
        seconds = time.perf_counter() - start
        results[name] = {"labels": labels, "seconds": seconds, "labels_per_hour": labels / seconds * 3600}
        gain = results["ours"]["labels_per_hour"] / results[name]["labels_per_hour"]
        print(f"{name}: {labels} labels in {seconds:.0f} s; ours is {gain:.1f}x", flush=True)
    if options.output:
        described = {name: getattr(options, name) for name in ("model", "assistant_model", "prompts", "max_new_tokens")}
        write_json(options.output, {**described, "threads": torch.get_num_threads(), "results": results}, indent=1)


if __name__ == "__main__":
    main()
