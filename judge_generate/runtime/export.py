"""Exports a draft to an int8 ONNX graph with onnxruntime-genai's builder, once for each set of weights."""

import hashlib
import logging
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from .. import compat
from ..compat import CausalLM
from .onnx_runner import OnnxGraph, OnnxRunner, opt_out_of_telemetry
from .runner import Runner
from .support import can_roll_back, takes_trees
from .torch_runner import TorchRunner

logger = logging.getLogger(__name__)

BUILDER_ARGUMENTS = ("-p", "int8", "-e", "cpu", "--extra_options", "include_hidden_states=true", "hf_token=false")
MIN_PARAMETERS = 5_000_000  # nothing smaller is worth the builder's half minute
MAX_STATE_ERROR = 0.15  # well above int8 rounding, well below what a misread architecture gives


class ExportError(Exception):
    pass


def export_draft(model: CausalLM) -> OnnxGraph | None:
    """The model as a graph that was checked against it, or None where there is none to be had."""
    if model.num_parameters() < MIN_PARAMETERS or not (can_roll_back(model) and takes_trees(model)):
        return None
    try:
        graph = OnnxGraph(_build(model))
        _check(graph, model)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        logger.warning("The draft stays in PyTorch, which is slower, because it could not be exported: %s", error)
        return None
    return graph


def _build(model: CausalLM) -> Path:
    opt_out_of_telemetry()
    package = find_spec("onnxruntime_genai")
    if package is None or package.origin is None:
        raise ExportError("onnxruntime-genai is missing. Install judge_generate with its `cpu` extra.")
    folder = cached_assets_path("judge_generate", "drafts", "int8") / _digest(model)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            logger.info("Exporting the draft to %s. This happens once.", folder)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _run_builder(Path(package.origin).parent / "models" / "builder.py", model, Path(scratch))
                Path(scratch, "graph").rename(folder)
    return folder / "model.onnx"


def _run_builder(builder: Path, model: CausalLM, scratch: Path) -> None:
    # The weights in memory count, not those that the model's name points to.
    compat.save_from_any_process(model, scratch / "model")
    # The builder insists on a tokenizer, which leaves no trace in the graph.
    placeholder = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=placeholder).save_pretrained(scratch / "model")
    folders = ["-i", scratch / "model", "-o", scratch / "graph", "-c", scratch / "cache"]
    # It is a script, whose imports work only from its own folder.
    command = [sys.executable, builder, *folders, *BUILDER_ARGUMENTS]
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ExportError(result.stderr.strip().rpartition("\n")[2])


def _digest(model: CausalLM) -> str:
    recipe = (version("onnxruntime-genai"), BUILDER_ARGUMENTS, model.config.to_json_string())
    digest = hashlib.sha256(repr(recipe).encode())
    for weight in model.state_dict().values():
        digest.update(weight.contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:32]


def _check(graph: OnnxGraph, model: CausalLM) -> None:
    """The builder restates each architecture, and may not know every option of this one."""
    tokens = torch.linspace(0, compat.text_config(model).vocab_size - 1, 16).long()[None]

    def states(runner: Runner) -> torch.Tensor:
        return cast(torch.Tensor, runner.feed(tokens, states=True).states).float()

    expected = states(TorchRunner(model, 1))
    error = ((states(OnnxRunner(graph, model, 1)) - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
    if not error < MAX_STATE_ERROR:
        raise ExportError(f"the graph's hidden states are {error:.0%} off the model's.")
