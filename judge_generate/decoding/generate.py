"""`generate` with a judge: transformers prepares the call, and our loop decodes it."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList, StopStringCriteria

from .. import compat
from ..acceptance.guards import Guards, control_tokens
from ..acceptance.rules import Exact, Rule
from ..compat import CausalLM
from ..drafters.pairs import own_tokenizer
from .arguments import callers_cache, checked_config, fixed_window, resolve_drafting, resolve_rule
from .call import Call
from .hook import KEYWORDS

POSITIONAL_NAMES = list(inspect.signature(GenerationMixin.generate).parameters)[1:]


def generate(model: CausalLM, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(..., judge=...)`, whether or not the keyword is installed."""
    return generate_through(model.generate, model, args, kwargs)


def generate_through(
    stock_generate: Callable[..., Any], model: CausalLM, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    arguments = dict(**dict(zip(POSITIONAL_NAMES, args, strict=False)), **kwargs)
    ours = {name: arguments.pop(name, None) for name in KEYWORDS}
    judge, threshold, guards, shadow = ours.values()
    if judge is None:
        for name, value in ours.items():
            if value is not None and value is not False:
                raise ValueError(f"`{name}` needs a `judge`. Pass one, or leave both out.")
        return stock_generate(**arguments)

    # transformers hands none of these to a custom loop.
    assistant_model, streamer, tokenizer, assistant_tokenizer = (
        arguments.pop(name, None) for name in ("assistant_model", "streamer", "tokenizer", "assistant_tokenizer")
    )
    window = fixed_window(arguments)
    config = checked_config(model, arguments)
    has_callers_cache = callers_cache(arguments) is not None
    drafting = resolve_drafting(assistant_model, config)
    drafting.check(model, tokenizer, assistant_tokenizer)
    if not isinstance(shadow, bool | None):
        raise ValueError(f"`judge_shadow` must be True or False, got {shadow!r:.80}.")
    if shadow and isinstance(judge, Exact):
        raise ValueError("`judge_shadow` records what a judge would keep, and Exact() keeps nothing. Pass a Judge.")
    resolved, threshold = resolve_rule(judge, threshold, model, drafting)
    rule = resolved if threshold or shadow else None  # a lossless call asks none
    guards = resolve_guards(guards, rule, model, config, tokenizer)
    if config.stop_strings is not None:
        if tokenizer is None:
            raise ValueError("`stop_strings` needs the model's tokenizer. Pass it as `tokenizer=`.")
        criteria = [*(arguments.get("stopping_criteria") or ()), StopStringCriteria(tokenizer, config.stop_strings)]
        arguments |= {"stopping_criteria": StoppingCriteriaList(criteria), "stop_strings": None}
    call = Call(drafting, rule, threshold, bool(shadow), guards, window, streamer, has_callers_cache)
    return stock_generate(**arguments | {"custom_generate": call.decode})


def resolve_guards(guards: Any, rule: Rule | None, model: CausalLM, config: GenerationConfig, tokenizer: Any) -> Guards:
    """The caller's guards, with every control token that can be found."""
    if not isinstance(guards, Guards | None):
        raise ValueError(f"`judge_guards` must be a `judge_generate.Guards`, got {guards!r:.80}.")
    guards = guards or Guards()
    if rule is None:
        return guards
    strict = {*guards.strict_tokens, *compat.special_token_ids(config)}
    strict |= compat.special_token_ids(model.generation_config)
    if tokenizer is None and not rule.strict_tokens:
        tokenizer = own_tokenizer(model.name_or_path)
    if tokenizer is not None:
        strict |= control_tokens(tokenizer)
    return replace(guards, strict_tokens=strict)
