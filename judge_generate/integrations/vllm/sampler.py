"""Where vLLM's private classes meet ours."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ...acceptance.guards import control_tokens
from ...acceptance.judged import JudgeRule
from ...compat import special_token_ids
from ...drafters.pairs import own_tokenizer
from ...feature_names import DRAFT_SIGNALS
from .rounds import Rounds, Step
from .settings import Settings


def attach_judge(runner: Any, settings: Settings) -> None:
    """`runner` is a `GPUModelRunner` that has loaded its model."""
    judge, config = settings.judge, runner.vllm_config
    if type(runner.rejection_sampler) is not RejectionSampler:
        raise ValueError("This model brings a sampler of its own to vLLM, which cannot ask a judge. Drop the judge.")
    if set(DRAFT_SIGNALS) & set(judge.config.features) and runner.speculator.draft_logits is None:
        raise ValueError("This judge reads the draft's logits, and this drafter has none. Use a target-only judge.")
    is_split = config.parallel_config.pipeline_parallel_size > 1
    if not (judge.allow_finetune or judge.config.target.has_its_norms(runner.model, only_the_last=is_split)):
        raise ValueError(
            f"This judge was made for the target {judge.config.target}. Yours has that shape but other weights. Train "
            'a judge for it or, if it is a fine-tune, add `"allow_finetune": true` and measure the quality again.'
        )
    own_tokens = special_token_ids(GenerationConfig.from_model_config(config.model_config.hf_text_config))
    strict = {*settings.guards.strict_tokens, *own_tokens}
    if not judge.config.strict_tokens and (tokenizer := own_tokenizer(config.model_config.tokenizer)):
        strict |= control_tokens(tokenizer)
    rounds = Rounds(JudgeRule(judge), replace(settings.guards, strict_tokens=strict), runner.req_states)
    sampler = runner.rejection_sampler = JudgedSampler(runner.sampler, config.speculative_config, runner.device, rounds)
    stock_sample = runner.sample

    def sample(hidden_states: Tensor, input_batch: Any, *args: Any) -> Any:
        if input_batch.num_draft_tokens:
            sampler.states = hidden_states[input_batch.logits_indices]
        return stock_sample(hidden_states, input_batch, *args)

    runner.sample = sample


class Listener:
    """The last of vLLM's logits processors. It sees requests arrive, and scores before temperature is applied."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds
        self.unwarped: Tensor | None = None
        self.is_listening = False

    def add_request(self, index: int, sampling_params: Any) -> bool:
        self.rounds.begin(index, sampling_params.all_stop_token_ids)
        return False

    def apply_staged_writes(self) -> None:
        pass

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        self.unwarped = logits.clone() if self.is_listening else None
        return logits


class JudgedSampler(RejectionSampler):
    """The target draws its own token after every draft token. One that it draws again stays, which is lossless."""

    def __init__(self, sampler: Any, speculative_config: Any, device: torch.device, rounds: Rounds) -> None:
        super().__init__(sampler, speculative_config, device)
        self.rounds = rounds
        self.listener = Listener(rounds)
        sampler.logits_processors.append(self.listener)
        self.states = torch.empty(0)  # one for each row of logits that is still to be verified in this step

    def _verify(
        self,
        logits: Tensor,
        draft_logits: Any,
        tokens: Tensor,
        positions: Tensor,
        offsets: Tensor,
        requests: Tensor,
        requests_on_host: Any,
        request_of_row: Tensor,
        depths: Tensor,
        longest: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """vLLM calls it for each chunk of a batch's requests, in order."""
        states, self.states = self.states[: len(logits)], self.states[len(logits) :]
        sampler, listener = self.sampler, self.listener
        listener.is_listening = True
        final = sampler.apply_sampling_params(
            logits, request_of_row, requests, requests_on_host, positions, tokens, depths, longest
        )
        unwarped = logits if listener.unwarped is None else listener.unwarped
        listener.is_listening, listener.unwarped = False, None
        settings = sampler.sampling_states.temperature.gpu, sampler.sampling_states.seeds.gpu
        options = {"apply_temperature": False, "is_drafting": False, "use_fp64": sampler.use_fp64_gumbel}
        choices = gumbel_sample(final, request_of_row, *settings, positions, **options)
        cached = None if draft_logits is None else draft_logits.values
        step = Step(requests_on_host.tolist(), offsets, tokens, positions, unwarped, final, choices, states, cached)
        kept = self.rounds.verify(step)
        padded = [each + [0] * (self.num_speculative_steps + 1 - len(each)) for each in kept]
        return final, choices.new_tensor(padded), offsets.new_tensor([len(each) for each in kept])
