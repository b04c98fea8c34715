"""`generate` with a judge: transformers prepares the call, and our loop decodes it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    MaxLengthCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import GenerateDecoderOnlyOutput

from ..acceptance.rules import Rule
from ..compat import CausalLM
from ..drafters.model import JudgeCandidateGenerator, check_pair
from .arguments import check_length, checked_config, fixed_window, resolve_rule, unsupported
from .loop import Decoder
from .rows import JudgeStats, Row

POSITIONAL_NAMES = list(inspect.signature(GenerationMixin.generate).parameters)[1:]


@dataclass
class JudgedOutput(GenerateDecoderOnlyOutput):
    judge_stats: JudgeStats | None = None


def generate(model: CausalLM, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(..., judge=...)`, whether or not the keyword is installed."""
    return generate_through(model.generate, model, args, kwargs)


def generate_through(
    stock_generate: Callable[..., Any], model: CausalLM, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    arguments = dict(**dict(zip(POSITIONAL_NAMES, args, strict=False)), **kwargs)
    judge, threshold = arguments.pop("judge", None), arguments.pop("judge_threshold", None)
    if judge is None:
        if threshold is not None:
            raise ValueError("`judge_threshold` needs a `judge`. Pass one, or leave both out.")
        return stock_generate(**arguments)

    # transformers hands none of these three to a custom loop.
    assistant_model, streamer, tokenizer = (
        arguments.pop(name, None) for name in ("assistant_model", "streamer", "tokenizer")
    )
    window = fixed_window(arguments)
    config = checked_config(model, arguments)
    check_pair(model, assistant_model)
    rule, threshold = resolve_rule(judge, threshold, model, assistant_model)
    if config.stop_strings is not None:
        if tokenizer is None:
            raise ValueError("`stop_strings` needs the model's tokenizer. Pass it as `tokenizer=`.")
        criteria = [*(arguments.get("stopping_criteria") or ()), StopStringCriteria(tokenizer, config.stop_strings)]
        arguments |= {"stopping_criteria": StoppingCriteriaList(criteria), "stop_strings": None}
    return stock_generate(**arguments, custom_generate=_Call(assistant_model, rule, threshold, window, streamer).decode)


@dataclass
class _Call:
    assistant_model: CausalLM
    rule: Rule | None
    threshold: float
    window: int | None
    streamer: Any

    def decode(
        self,
        model: CausalLM,
        input_ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor | JudgedOutput:
        if input_ids.ndim != 2 or len(input_ids) != 1 or not input_ids.numel():
            raise unsupported(f"`input_ids` of shape {tuple(input_ids.shape)}", "Pass a batch of one prompt")
        if (mask := model_kwargs.get("attention_mask")) is not None and not mask.all():
            raise unsupported("Padding in `attention_mask`", "Pass the prompt without padding, and a mask of ones")
        if logits_processor:
            raise unsupported(type(logits_processor[0]).__name__, "Leave out the setting that adds it")

        # The loop checks length and stop tokens itself, without a trip to the device.
        max_length = stopping_criteria.max_length or generation_config.max_length
        check_length(model, max_length)
        eos_criteria = [each for each in stopping_criteria if type(each) is EosTokenCriteria]
        stop_tokens = {token for each in eos_criteria for token in each.eos_token_id.flatten().tolist()}
        others = [each for each in stopping_criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria)]

        decoder = Decoder(model, JudgeCandidateGenerator(self.assistant_model), stop_tokens, self.rule, self.window)
        on_token = partial(self._on_token, input_ids, StoppingCriteriaList(others))
        row = Row(input_ids[0].tolist(), max_length, self.threshold, on_token)
        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        try:
            decoder.decode([row])
        finally:
            if self.streamer is not None:
                self.streamer.end()

        sequences: Any = input_ids.new_tensor([row.tokens])
        if not generation_config.return_dict_in_generate:
            return sequences
        cache = decoder.target.export_cache(0, len(row.tokens) - 1)
        return JudgedOutput(sequences=sequences, cache=cache, judge_stats=row.stats)

    def _on_token(self, like: Tensor, criteria: StoppingCriteriaList, tokens: list[int], judged: bool) -> bool:
        if self.streamer is not None:
            put = getattr(self.streamer, "put_judged", self.streamer.put) if judged else self.streamer.put
            put(like.new_tensor(tokens[-1:], device="cpu"))
        return bool(criteria) and bool(criteria(like.new_tensor([tokens]), None).all())
