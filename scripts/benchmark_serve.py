"""Times the same requests in a script and through `judge-generate serve`, and watches the server's memory."""

import argparse
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import openai
import psutil
from benchmark_rows import DATA_HELP, load_rows
from transformers import AutoTokenizer

from judge_generate import Exact
from judge_generate.cli.main import parse_options, positive_integer
from judge_generate.cli.models import load_judged
from judge_generate.evaluation.speed import Timing, gain, speed_table, time_request, times
from judge_generate.tasks.examples import encode_prompt


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `judge-generate serve`.")
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--prompts", type=positive_integer, default=6)
    parser.add_argument("--max-new-tokens", type=positive_integer, default=96)
    parser.add_argument("--short-requests", type=positive_integer, default=300, help="for the memory")
    options, others = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        arguments = ["serve", "--port", str(free.getsockname()[1]), *others]
    served = parse_options(arguments)
    questions = [row["question"] for row in load_rows("gsm8k_test", options.data)]
    tokenizer, (model, drafting, judge) = AutoTokenizer.from_pretrained(served.model), load_judged(served)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{served.port}/v1", api_key="none")

    def in_a_script(question, length=options.max_new_tokens):
        call = {"assistant_model": drafting, "judge": judge or Exact(), "max_new_tokens": length}
        window = {"num_assistant_tokens": served.num_assistant_tokens} if served.num_assistant_tokens else {}
        return time_request(model, encode_prompt(tokenizer, question), **call | window)

    def ask(question, stream, length=options.max_new_tokens):
        call = {"messages": [{"role": "user", "content": question}], "max_tokens": length, "temperature": 0}
        call |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        start = time.perf_counter()
        reply = client.chat.completions.create(model=served.model, **call)
        usage = (list(reply)[-1] if stream else reply).usage
        return Timing(usage.completion_tokens, time.perf_counter() - start, None, 0)

    in_a_script(questions[-1], 16)
    with psutil.Popen([sys.executable, "-m", "judge_generate.cli", *arguments], stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(openai.APIConnectionError):
                    ask(questions[-1], False, 16)
                    break
            turns = [(in_a_script(each), ask(each, False), ask(each, True)) for each in questions[: options.prompts]]
            timings = dict(zip(("script", "served", "streamed"), zip(*turns, strict=True), strict=True))
            print(speed_table(timings))
            for name in ("served", "streamed"):
                print(f"{name} / script: {times(gain(timings[name], timings['script']))}")
            for number, question in enumerate(questions[: options.short_requests], 1):
                ask(question, number % 2, 8)
                if number % 50 == 0:
                    resident = sum(each.memory_info().rss for each in (server, *server.children(recursive=True)))
                    print(f"After {number} short requests: {resident / 1e6:.0f} MB resident", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
