"""Times vLLM plain, with lossless speculation, and with a judge. It needs a GPU, and vLLM beside this package.

Each setting gets an engine in a process of its own. Quality is for `judge-generate evaluate` to measure.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmark_rows import DATA_HELP, TEXTS, load_prompts
from transformers import AutoTokenizer

from judge_generate import Judge
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.main import positive_integer
from judge_generate.evaluation.speed import Timing, gain, times, tokens_per_second
from judge_generate.feature_names import DRAFT_FEATURES
from judge_generate.judge.files import BUNDLED
from judge_generate.tables import markdown_table


def measure(arguments, batches, max_new_tokens):
    from vllm import LLM, SamplingParams

    engine = LLM(**arguments, enable_prefix_caching=False)
    greedy = SamplingParams(temperature=0, max_tokens=max_new_tokens)

    def timed(batch):
        start = time.perf_counter()
        outputs = engine.generate([{"prompt_token_ids": each} for each in batch], greedy, use_tqdm=False)
        return Timing(sum(len(each.outputs[0].token_ids) for each in outputs), time.perf_counter() - start, None, 0)

    timings = [timed(each) for each in batches][1:]  # the first warms up
    if "additional_config" in arguments:
        print("The judge's totals:", engine.collective_rpc("judge_stats")[-1])
    return timings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--text", choices=TEXTS, default="maths")
    parser.add_argument("--model", default=DEMO_TARGET)
    parser.add_argument("--assistant-model", default=DEMO_DRAFT)
    parser.add_argument("--method", default="draft_model", help="vLLM's name for the kind of draft, such as eagle3")
    parser.add_argument("--judge", default=str(BUNDLED / "smollm2-1.7b-gsm8k"), help="(default: the bundled one)")
    parser.add_argument("--window", type=positive_integer, default=8)
    parser.add_argument("--batch-size", type=positive_integer, default=1)
    parser.add_argument("--batches", type=positive_integer, default=20)
    parser.add_argument("--max-new-tokens", type=positive_integer, default=256)
    parser.add_argument("--tensor-parallel-size", type=positive_integer, default=1)
    options = parser.parse_args()

    reads_the_draft = DRAFT_FEATURES.intersection(Judge.from_pretrained(options.judge).config.features)
    tokenizer, size = AutoTokenizer.from_pretrained(options.model), options.batch_size
    prompts = load_prompts(options.text, tokenizer, options.data, size * (options.batches + 1))
    batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]
    plain = {"model": options.model, "tensor_parallel_size": options.tensor_parallel_size}
    plain["max_model_len"] = max(map(len, prompts)) + options.max_new_tokens + options.window
    drafted = {"method": options.method, "model": options.assistant_model, "num_speculative_tokens": options.window}
    judged = {
        "speculative_config": drafted | ({"draft_sample_method": "probabilistic"} if reads_the_draft else {}),
        "additional_config": {"judge_generate": {"judge": options.judge}},
    }
    timings = {}
    # The likeliest to be refused goes first.
    for name, extra in {"judged": judged, "lossless": {"speculative_config": drafted}, "plain": {}}.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            timings[name] = process.submit(measure, plain | extra, batches, options.max_new_tokens).result()

    def row(name, found):
        seconds = sum(each.seconds for each in found) / len(found)
        return [name, f"{tokens_per_second(found):.1f}", f"{seconds:.2f}", times(gain(found, timings["lossless"]))]

    header = ["Setting", "Tokens a second", "Seconds a batch", "Over lossless (95%)"]
    print(markdown_table(header, [row(*each) for each in reversed(timings.items())]))


if __name__ == "__main__":
    main()
