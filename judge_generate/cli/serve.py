"""`serve`."""

import socket
from argparse import Namespace
from functools import partial
from typing import Any

from transformers.utils.import_utils import is_serve_available

from ..acceptance.rules import Exact
from ..compat import CausalLM
from ..decoding.arguments import checked_config
from ..evaluation.speed import time_request
from .logs import show_logs
from .models import load_judged, read_judge, read_pair


def serve(options: Namespace) -> None:
    if not is_serve_available():
        raise ValueError("`serve` needs transformers' server. Install judge_generate with its `serve` extra.")
    from ..integrations.serve import JudgedServe

    read_judge(options)
    read_pair(options)
    _check_address(options.host, options.port)
    try:
        JudgedServe(options.model, partial(_load, options), options.host, options.port)
    except RuntimeError as error:  # whatever the model's process raised arrives as one
        raise ValueError(error) from error


def _check_address(host: str, port: int) -> None:
    """The server would find out only once the models have loaded."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error


def _load(options: Namespace) -> tuple[CausalLM, dict[str, Any]]:
    show_logs()
    model, drafting, judge = load_judged(options)
    checked_config(model, {})
    fixed = {"assistant_model": drafting, "judge": judge or Exact()}
    if options.num_assistant_tokens:
        fixed["num_assistant_tokens"] = options.num_assistant_tokens
    time_request(model, [0, 0], max_new_tokens=4, **fixed)  # so that no client waits for the machine to be timed
    return model, fixed
