"""Times llama.cpp through its server, which listens on loopback for as long as it is needed."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from itertools import product
from json import dumps, load
from tempfile import TemporaryFile

import torch

from judge_generate.evaluation.speed import Timing, tokens_per_second

WINDOWS = (3, 5, 7)
CONFIDENCES = (0.0, 0.5)  # under which it stops drafting
START_UP_SECONDS = 300


def _ask(port, path, body=None):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST" if body else "GET", path, body and dumps(body), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        if response.status != 200:
            raise ConnectionError(f"llama.cpp answered {response.status}: {response.read()!r:.300}")
        return load(response)


@contextmanager
def serving(binary, arguments, max_new_tokens):
    """A function that times one prompt. Like our loop, it may reuse what a prompt shares with the one before."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fixed = ["--host", "127.0.0.1", "--port", port, "-t", torch.get_num_threads(), "-c", 4096, "-np", 1]

    def timed(prompt):
        request = {"prompt": prompt, "n_predict": max_new_tokens, "temperature": 0, "repeat_penalty": 1}
        start = time.perf_counter()
        tokens = _ask(port, "/completion", request)["timings"]["predicted_n"]
        return Timing(tokens, time.perf_counter() - start, None, 0)

    with TemporaryFile() as log:
        server = subprocess.Popen([str(each) for each in (binary, *fixed, *arguments)], stdout=log, stderr=log)
        try:
            for _ in range(START_UP_SECONDS):
                time.sleep(1)
                with suppress(ConnectionError):
                    if server.poll() is not None or _ask(port, "/health"):
                        break
            if server.poll() is not None:
                log.seek(0)
                sys.exit(f"llama.cpp stopped:\n{log.read().decode(errors='replace')[-2000:]}")
            yield timed
        finally:
            server.kill()
            server.wait()


def best_arguments(binary, target, drafts, prompts, max_new_tokens):
    """Its speculative settings cannot change while it runs, so each gets a server of its own."""

    def pace(arguments):
        with serving(binary, arguments, max_new_tokens) as timed:
            found = tokens_per_second([timed(each) for each in prompts])
        print(f"llama.cpp, {found:.2f} tokens a second:", *arguments[2:], flush=True)
        return found

    settings = [
        ["-m", target, "--spec-type", "draft-simple", "-md", draft, "--spec-draft-n-max", n, "--spec-draft-p-min", p]
        for draft, n, p in product(drafts, WINDOWS, CONFIDENCES)
    ]
    return max(settings, key=pace)
