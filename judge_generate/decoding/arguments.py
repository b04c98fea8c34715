"""Checks a `generate` call. What the loop cannot honour is refused by name, before any model runs."""

from collections.abc import Callable
from os import PathLike
from typing import Any

from torch import Tensor
from transformers import DynamicCache, GenerationConfig, StaticCache

from .. import compat
from ..acceptance.judged import JudgeRule
from ..acceptance.rules import Exact, Rule, check_bound
from ..compat import CausalLM
from ..drafters.drafting import STOCK_ARGUMENTS, Drafting
from ..judge.config import check_threshold
from ..judge.head import Judge
from ..runtime.support import can_roll_back, cannot_roll_back

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
HONOURED = {
    *("inputs", "input_ids", "attention_mask", "num_return_sequences", "num_assistant_tokens", "prefill_chunk_size"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_cache_len", *CACHE_NAMES),
    *STOCK_ARGUMENTS,
    *("return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states"),
    # transformers turns these into stopping criteria,
    *("stopping_criteria", "max_length", "max_new_tokens", "max_time", "stop_strings"),
    # and these into logits processors.
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("logits_processor", "prefix_allowed_tokens_fn", "min_length", "min_new_tokens", "sequence_bias", "bad_words_ids"),
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens", "watermarking_config"),
    *("exponential_decay_length_penalty", "remove_invalid_values", "renormalize_logits"),
    *("guidance_scale", "negative_prompt_ids", "negative_prompt_attention_mask"),
}
# Plain decoding without beams does not read these either, or they switch off what we never do.
INERT = {"early_stopping", "length_penalty", "decoder_start_token_id", "disable_compile", "transformers_version"}
CACHE_IMPLEMENTATIONS = ("dynamic", "static", "sliding_window", "hybrid_chunked")


def unsupported(what: str, remedy: str) -> ValueError:
    return ValueError(f"{what} is not supported with `judge=`. {remedy}, or call `generate` without `judge=`.")


def checked_config(model: CausalLM, arguments: dict[str, Any]) -> GenerationConfig:
    """The call's effective config, which takes in the model's own."""
    if not can_roll_back(model):
        raise cannot_roll_back(model)
    if compat.adapter_rewrites_inputs(model):
        raise unsupported("A PEFT adapter that learns a prompt or waits for invocation tokens", "Use plain LoRA")
    arguments = dict(arguments)
    config, others = compat.merged_generation_config(model, arguments.pop("generation_config", None), arguments)
    for name, default in compat.default_generation_settings().items():
        value = getattr(config, name, None)
        if name in HONOURED or name in INERT or (name == "cache_implementation" and value in CACHE_IMPLEMENTATIONS):
            continue
        if not (value is None or value == default or (value is False and not default)):
            origin = "" if name in arguments else ", from the generation config,"
            raise unsupported(f"`{name}={value!r}`{origin}", f"Pass `{name}={default!r}`")
    for name, value in others.items():
        if not (value is None or value is False or name in HONOURED or _marks_only_text(model, name, value)):
            raise unsupported(f"`{name}`", "Leave it out")
    if not isinstance(config.output_hidden_states, int | None):
        raise unsupported("A choice of layers in `output_hidden_states`", "Pass True")
    chunk = config.prefill_chunk_size
    if chunk is not None and (type(chunk) is not int or chunk < 1):
        raise ValueError(f"`prefill_chunk_size` must be a positive integer, got {chunk!r}.")
    return config


def _marks_only_text(model: CausalLM, name: str, value: Any) -> bool:
    """A multimodal model's processor marks the image tokens even where there are none."""
    is_multimodal = compat.text_config(model) is not model.config
    return is_multimodal and name.endswith("token_type_ids") and isinstance(value, Tensor) and not value.any()


def callers_cache(arguments: dict[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if (cache := arguments.get(name)) is not None:
            # Other kinds keep their keys in a form of their own, or drop some. Reading `offloading` goes first, since
            # it completes a cache that we returned.
            if getattr(cache, "offloading", False) or type(cache) not in (DynamicCache, StaticCache):
                raise unsupported(
                    f"This {type(cache).__name__} as `{name}`", "Pass a DynamicCache or StaticCache without offloading"
                )
            return cache
    return None


def fixed_window(arguments: dict[str, Any]) -> int | None:
    """Only the call can fix the window. transformers fills in a default of its own, made for another loop."""
    in_config = getattr(arguments.get("generation_config"), "num_assistant_tokens", None)
    window = arguments.get("num_assistant_tokens", in_config)
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"`num_assistant_tokens` must be a positive integer, got {window!r}.")
    return window


def resolve_drafting(assistant_model: Any, config: GenerationConfig) -> Drafting:
    given = {name: value for name in STOCK_ARGUMENTS if (value := getattr(config, name)) is not None}
    if not isinstance(assistant_model, Drafting):
        return Drafting(assistant_model, **given)
    if given:
        raise ValueError(f"`{min(given)}` cannot go beside a `Drafting`. Put it inside.")
    return assistant_model


def resolve_rule(judge: Any, threshold: float | None, model: CausalLM, drafting: Drafting) -> tuple[Rule, float]:
    """The rule to ask and its threshold."""
    if isinstance(judge, str | PathLike):
        judge = Judge.from_pretrained(judge)
    check: Callable[[Any, str], float] = check_bound
    if isinstance(judge, Judge):
        drafting.check_reads(judge.config.features)
        judge.check_models(model, drafting.identity(model))
        judge, check = JudgeRule(judge), check_threshold
    if not isinstance(judge, Rule):
        raise ValueError(f"`judge` must be a Judge, a Hub id, a folder, or a rule such as Exact(). Got {judge!r:.80}.")
    drafting.check_reads(judge.reads)
    if threshold is None:
        threshold = check(getattr(judge, "threshold", None), f"{type(judge).__name__}.threshold")
    threshold = check(threshold, "judge_threshold")
    if isinstance(judge, Exact) and threshold:
        raise ValueError("`judge_threshold` has no meaning for Exact(). Leave it out, or pass a Judge.")
    return judge, threshold


def check_length(model: CausalLM, max_length: int) -> None:
    """Some rotary embeddings rescale with the length of the pass, so a window would change the tokens before it."""
    limit = compat.rotary_rescaling_length(model)
    if limit and max_length > limit:
        raise unsupported(f"Going past {limit} tokens with this model's rotary scaling", "Lower `max_new_tokens`")
