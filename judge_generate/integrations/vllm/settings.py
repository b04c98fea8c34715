"""Reads what `additional_config` asks for, and refuses an engine that cannot honour it."""

from dataclasses import dataclass
from typing import Any

from ...acceptance.guards import Guards
from ...feature_names import DRAFT_SIGNALS, TRAIN_TARGET_ONLY
from ...judge.head import Judge
from ...judge.identity import ModelIdentity
from . import KEY

STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
OUR_WORKER = f"{__package__}.worker.JudgeWorker"
OPTIONS = ("judge", "threshold", "guards", "allow_finetune")


@dataclass
class Settings:
    judge: Judge
    guards: Guards

    @classmethod
    def of(cls, config: Any) -> "Settings":
        given = config.additional_config[KEY]
        if not (isinstance(given, dict) and isinstance(given.get("judge"), str) and given.keys() <= set(OPTIONS)):
            raise ValueError(
                f'`{KEY}` must be like {{"judge": "a Hub id or a folder"}}, with no keys but {", ".join(OPTIONS)}. '
                f"Got {given!r:.200}."
            )
        judge = Judge.from_pretrained(given["judge"], allow_finetune=given.get("allow_finetune") is True)
        judge.threshold = given.get("threshold", judge.threshold)
        try:
            return cls(judge, Guards(**given.get("guards", {})))
        except TypeError as error:
            raise ValueError(f"`guards` must be a dict of the arguments of `Guards`: {error}") from error


def prepare_config(config: Any) -> Any:
    """The worker's name travels with the config, so every rank on every machine gets the judge."""
    judge, speculative = Settings.of(config).judge, config.speculative_config
    if speculative is None:
        raise ValueError("A judge needs a draft to judge. Give vLLM a `speculative_config`.")
    conflicts = {
        f"the worker {config.parallel_config.worker_cls}": config.parallel_config.worker_cls != STOCK_WORKER,
        "`enable_batch_sharded_sampling`": config.parallel_config.enable_batch_sharded_sampling,
        "`enable_adaptive_verification`": speculative.enable_adaptive_verification,
        "a `rejection_sample_method` other than standard": speculative.rejection_sample_method != "standard",
        "`enable_trace_replay`": config.model_config.enable_trace_replay,
        "watermarking": config.watermark_config is not None,
    }
    for what in filter(conflicts.get, conflicts):
        raise ValueError(f"A judge cannot run with {what}. Use vLLM's CUDA or ROCm defaults there, or drop the judge.")

    features = set(judge.config.features)
    if "draft_state" in features:
        raise ValueError(f"This judge reads the draft's hidden state, which vLLM does not keep. {TRAIN_TARGET_ONLY}.")
    if features & set(DRAFT_SIGNALS) and speculative.draft_sample_method != "probabilistic":
        raise ValueError(
            f"This judge reads the draft's logits, which vLLM does not keep by default. {TRAIN_TARGET_ONLY}, or add "
            '`"draft_sample_method": "probabilistic"` to `speculative_config`.'
        )
    text = config.model_config.hf_text_config
    given = ModelIdentity.of_config(config.model_config.model, text)
    if given.shape != judge.config.target.shape:
        raise ValueError(f"This judge was made for the target {judge.config.target}, not {given}. Train one for it.")
    config.parallel_config.worker_cls = OUR_WORKER
    return config
