"""Where a round's time goes, on a CPU."""

import json
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from judge_generate.decoding.loop import Decoder
from judge_generate.evaluation.speed import time_request
from judge_generate.runtime.onnx_runner import ONNX_ATTRIBUTE, OnnxGraph, OnnxRunner
from judge_generate.runtime.runner import Runner


def shares(model, prompt, **call):
    """Of one request's rounds after the first."""
    seconds, step, feed = Counter(), Decoder._step, Runner.feed

    def timed_feed(runner, *args, **kwargs):
        start = time.perf_counter()
        result = feed(runner, *args, **kwargs)
        seconds["target" if runner.model is model else "draft"] += time.perf_counter() - start
        return result

    def timed_step(decoder):
        is_first, start = not decoder.rows[0].rounds, time.perf_counter()
        step(decoder)
        seconds.update(all=time.perf_counter() - start, rounds=1)
        if is_first:
            seconds.clear()

    with patch.object(Decoder, "_step", timed_step), patch.object(Runner, "feed", timed_feed):
        time_request(model, prompt, **call)
    target, draft = (seconds[name] / seconds["all"] for name in ("target", "draft"))
    return (
        f"A round takes {1000 * seconds['all'] / seconds['rounds']:.0f} ms: {target:.1%} in the target, {draft:.1%} in "
        f"the draft and {1 - target - draft:.1%} elsewhere (mean of {seconds['rounds']})."
    )


def draft_step(draft, prompt, steps=50):
    """An exported draft's, beside its matrix products as ONNX Runtime's profiler times them."""
    import onnxruntime

    def run(graph):
        runner = OnnxRunner(graph, draft, 1)
        runner.hold(0, prompt, len(prompt))
        start = time.perf_counter()
        for _ in range(steps):
            runner.feed(torch.tensor([prompt[-1:]]))
        return 1000 * (time.perf_counter() - start) / steps

    graph, options = getattr(draft, ONNX_ATTRIBUTE), onnxruntime.SessionOptions()
    with TemporaryDirectory() as folder, patch.object(onnxruntime, "SessionOptions", lambda: options):
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        slowed = run(profiled := OnnxGraph(graph.path))
        events = json.loads(Path(profiled.session.end_profiling()).read_text())
    since = [each["ts"] for each in events if each["name"] == "model_run"][-steps]
    products = (each for each in events if "MatMul" in each.get("args", {}).get("op_name", "") and each["ts"] >= since)
    ratio = slowed / (sum(each["dur"] for each in products) / 1000 / steps)
    return f"A draft step takes {run(graph):.1f} ms. Under the profiler it is {ratio:.2f}x its matrix products."
