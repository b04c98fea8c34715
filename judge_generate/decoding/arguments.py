"""Checks a `generate` call. What the loop cannot honour is refused by name, before any model runs."""

from os import PathLike
from typing import Any

from transformers import GenerationConfig

from .. import compat
from ..acceptance.judged import JudgeRule
from ..acceptance.rules import Exact, Rule
from ..compat import CausalLM
from ..judge.config import check_threshold
from ..judge.head import Judge

HONOURED = {
    *("max_length", "max_new_tokens", "max_time", "stop_strings", "return_dict_in_generate", "num_assistant_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("inputs", "input_ids", "attention_mask", "stopping_criteria"),
}
# Plain greedy decoding does not read these either.
INERT = {
    *("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("early_stopping", "length_penalty", "decoder_start_token_id", "disable_compile", "transformers_version"),
}


def unsupported(what: str, remedy: str) -> ValueError:
    return ValueError(f"{what} is not supported with `judge=` yet. {remedy}, or call `generate` without `judge=`.")


def checked_config(model: CausalLM, arguments: dict[str, Any]) -> GenerationConfig:
    """The call's effective config, which takes in the model's own."""
    arguments = dict(arguments)
    config, others = compat.merged_generation_config(model, arguments.pop("generation_config", None), arguments)
    for name, default in compat.default_generation_settings().items():
        value = getattr(config, name, None)
        is_default = value is None or value == default or not (value or default)
        if not (is_default or name in HONOURED | INERT or (name, value) == ("cache_implementation", "dynamic")):
            origin = "" if name in arguments else ", from the generation config,"
            raise unsupported(f"`{name}={value!r}`{origin}", f"Pass `{name}={default!r}`")
    for name, value in others.items():
        is_empty = value is None or value is False or (isinstance(value, list) and not value)
        if not (is_empty or name in HONOURED):
            raise unsupported(f"`{name}`", "Leave it out")
    return config


def fixed_window(arguments: dict[str, Any]) -> int | None:
    """Only the call can fix the window. transformers fills in a default of its own, made for another loop."""
    in_config = getattr(arguments.get("generation_config"), "num_assistant_tokens", None)
    window = arguments.get("num_assistant_tokens", in_config)
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"`num_assistant_tokens` must be a positive integer, got {window!r}.")
    return window


def resolve_rule(
    judge: Any, threshold: float | None, model: CausalLM, assistant_model: CausalLM
) -> tuple[Rule | None, float]:
    """The rule to ask and its threshold. A lossless call asks none."""
    if isinstance(judge, str | PathLike):
        judge = Judge.from_pretrained(judge)
    if isinstance(judge, Judge):
        judge.check_models(model, assistant_model)
        judge = JudgeRule(judge)
    if not isinstance(judge, Rule):
        raise ValueError(f"`judge` must be a Judge, a Hub id, a folder, or a rule such as Exact(). Got {judge!r:.80}.")
    threshold = judge.threshold if threshold is None else check_threshold(threshold, "judge_threshold")
    if isinstance(judge, Exact) and threshold:
        raise ValueError("`judge_threshold` has no meaning for Exact(). Leave it out, or pass a Judge.")
    return (judge if threshold else None), threshold


def check_length(model: CausalLM, max_length: int) -> None:
    """Some rotary embeddings rescale with the length of the pass, so a window would change the tokens before it."""
    limit = compat.rotary_rescaling_length(model)
    if limit and max_length > limit:
        raise unsupported(f"Going past {limit} tokens with this model's rotary scaling", "Lower `max_new_tokens`")
