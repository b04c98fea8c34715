"""Decodes a call that transformers has prepared, and returns what plain `generate` would."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EosTokenCriteria, GenerationConfig, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from .. import compat
from ..acceptance.guards import Guards
from ..acceptance.rules import Rule
from ..compat import CausalLM
from ..drafters.drafting import Drafting
from ..runtime.exchange import load_cache, store_cache
from ..runtime.prefix import PREFIX_ATTRIBUTE
from ..runtime.torch_runner import TorchRunner
from .columns import Columns
from .handback import DeferredCache, Replay
from .loop import Decoder
from .processors import Processors
from .prompts import Prompts
from .rows import JudgeStats


@dataclass
class JudgedOutput(GenerateDecoderOnlyOutput):
    judge_stats: JudgeStats | None = None


@dataclass
class Call:
    """Holds what transformers does not hand to a custom loop."""

    drafting: Drafting
    rule: Rule | None
    threshold: float
    shadow: bool
    guards: Guards
    window: int | None
    streamer: Any
    has_callers_cache: bool

    def decode(
        self,
        model: CausalLM,
        input_ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor | JudgedOutput:
        config: Any = generation_config
        cache = model_kwargs["cache"]
        prompts = Prompts.read(input_ids, config, model_kwargs)
        max_length, stop_tokens, other_criteria = _split_criteria(stopping_criteria, config)
        # A static cache fails only if the text does outgrow it, and then there is no point in going on.
        too_many = compat.cache_capacity(cache) - prompts.mask.shape[1] + 2
        new_tokens = max(1, min(max_length - input_ids.shape[1], too_many))
        prompts.check_fit(model, new_tokens)

        rows = prompts.rows(new_tokens, self.threshold, self.shadow)
        recorded = [name for name in ("scores", "logits") if _returns(config, name)]
        pad_token = compat.padding_after_the_end(config, stopping_criteria)
        columns = Columns(input_ids, rows, pad_token, other_criteria, self.streamer, recorded)
        is_plain_greedy = not (logits_processor or config.do_sample or recorded)
        decoder = Decoder(
            model,
            self.drafting.drafter(model, len(rows), self.window),
            stop_tokens,
            [self.rule] if self.rule else [],
            self.window,
            guards=self.guards,
            processors=None if is_plain_greedy else Processors(logits_processor, columns, bool(config.do_sample)),
            on_tokens=columns.release,
        )
        for runner in decoder.runners:
            runner.prefill_chunk = min(runner.prefill_chunk, config.prefill_chunk_size or runner.prefill_chunk)
            memory = getattr(runner.model, PREFIX_ATTRIBUTE, None)
            runner.first_prefill = memory.prefill if memory and runner.device.type == "cpu" else None
        if prompts.cached:
            load_cache(decoder.target, cache, prompts.mask[:, : prompts.cached])

        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        try:
            decoder.decode(rows)
        finally:
            if self.streamer is not None:
                self.streamer.end()

        if not (config.return_dict_in_generate or self.has_callers_cache):
            return columns.sequences
        cache, states = self._hand_back(decoder.target, cache, prompts, columns, _returns(config, "hidden_states"))
        output = JudgedOutput(
            sequences=columns.sequences,  # type: ignore[arg-type]
            scores=columns.recorded("scores"),
            logits=columns.recorded("logits"),
            hidden_states=states,
            cache=cache,
            judge_stats=JudgeStats.total([row.stats for row in rows]),
        )
        return output if config.return_dict_in_generate else columns.sequences

    def _hand_back(
        self, target: TorchRunner, cache: Any, prompts: Prompts, columns: Columns, states: bool
    ) -> tuple[Any, Any]:
        """The cache of every column but the last, and the hidden states if they are wanted."""
        mask = torch.nn.functional.pad(prompts.mask, (0, columns.released - 1), value=True)
        if mask.shape[1] > compat.cache_capacity(cache):
            raise ValueError(f"`cache` has no room for {mask.shape[1]} tokens. Raise its `max_cache_len`.")
        stored = prompts.cached
        if not states:
            for row in columns.rows:
                target.truncate(row.slot, len(row.tokens) - 1)
            stored = store_cache(target, [row.slot for row in columns.rows], cache, mask, stored)
        missing = columns.sequences[:, stored - prompts.unknown : -1].to(target.device, copy=True)
        replay = Replay(target.model, cache, missing, mask, target.prefill_chunk)
        if states:
            return cache, replay.hidden_states(columns.released)
        can_wait = missing.numel() and not self.has_callers_cache and type(cache) is DynamicCache
        return DeferredCache(replay.fill_cache) if can_wait else replay.fill_cache(), None


def _returns(config: GenerationConfig, name: str) -> bool:
    return bool(config.return_dict_in_generate and getattr(config, f"output_{name}"))


def _split_criteria(criteria: StoppingCriteriaList, config: Any) -> tuple[int, set[int], StoppingCriteriaList]:
    """The length and the stop tokens, which the loop checks in each row by itself, and the other criteria."""
    lengths = [each.max_length for each in criteria if type(each) is MaxLengthCriteria]
    eos_criteria = [each for each in criteria if type(each) is EosTokenCriteria]
    stop_tokens = {token for each in eos_criteria for token in each.eos_token_id.flatten().tolist()}
    others = [each for each in criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria)]
    return min(lengths, default=config.max_length), stop_tokens, StoppingCriteriaList(others)
