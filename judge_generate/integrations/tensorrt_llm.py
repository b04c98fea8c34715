"""TensorRT-LLM cannot ask a judge. Its own relaxed acceptance is restated here, so that it can be calibrated."""

from typing import Any

import torch
from torch import Tensor

from ..acceptance.rules import Rule, TopK, check_bound
from ..features import Mismatches
from ..judge.calibration import Calibration


class RelaxedAcceptance(Rule):
    """Keeps one of the target's `k` likeliest tokens, if its probability is within `delta` of the likeliest's."""

    def __init__(self, delta: float = 0.0, k: int = 10) -> None:
        self.threshold = check_bound(delta, "delta")
        self.k = int(TopK(k).threshold)

    def risk(self, mismatches: Mismatches) -> Tensor:
        gap = mismatches.target_log_probs.amax(-1).exp() - mismatches.target_log_prob.exp()
        # A tie counts for the token, so that we never measure a stricter rule than the one that will run.
        likelier = (mismatches.target_log_probs > mismatches.target_log_prob[:, None]).sum(-1)
        return torch.where(likelier < self.k, gap, torch.inf)

    def speculative_config(self, result: Calibration, tokenizer: Any) -> dict[str, Any]:
        """TensorRT-LLM's option of that name, from this rule's calibration."""
        if not result.certified:
            raise ValueError("Nothing was certified. Calibrate on more prompts, or leave relaxed acceptance off.")
        if result.window is None:
            raise ValueError("TensorRT-LLM drafts a fixed window. Calibrate with `num_assistant_tokens`.")
        vocabulary = tokenizer.get_vocab()
        if not {"<think>", "</think>"} <= vocabulary.keys():
            raise ValueError("TensorRT-LLM relaxes only between <think> and </think>, which this tokenizer lacks.")
        return {
            "decoding_type": "MTP",
            "max_draft_len": result.window,
            "use_relaxed_acceptance_for_thinking": True,
            "relaxed_topk": self.k,
            "relaxed_delta": result.threshold,
            "begin_thinking_phase_token": vocabulary["<think>"],
            "end_thinking_phase_token": vocabulary["</think>"],
        }

    def __repr__(self) -> str:
        return f"RelaxedAcceptance({self.threshold:g}, k={self.k})"
