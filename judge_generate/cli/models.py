"""Loads the models that a command names."""

import logging
from argparse import Namespace
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from .. import compat
from ..compat import CausalLM
from ..decoding.arguments import resolve_rule
from ..drafters.drafting import STOCK_ARGUMENTS, Drafting
from ..drafters.eagle_head import EagleHead
from ..drafters.heads import Head
from ..drafters.medusa import MedusaHead
from ..drafters.pairs import check_tokenizers, own_tokenizer
from ..judge.config import check_threshold
from ..judge.head import Judge
from ..runtime.optimize import optimize

logger = logging.getLogger(__name__)

HEADS: dict[str, type[Head]] = {"eagle": EagleHead, "medusa": MedusaHead}


def load_model(name: str, dtype: str = "auto", device_map: str | None = None) -> CausalLM:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device_map)
    return model if device_map else model.to(_device())


def load_drafting(options: Namespace) -> Drafting:
    name, kind = options.assistant_model, options.draft_kind
    given = {each: getattr(options, each, None) for each in STOCK_ARGUMENTS}
    if name is None:
        return Drafting(**given)
    if kind == "dflash":
        return Drafting(AutoModel.from_pretrained(name).to(_device()), **given | {"speculation_type": kind})
    draft = HEADS[kind].from_pretrained(name).to(_device()) if kind else load_model(name)
    return Drafting(draft if compat.is_gemma_assistant(draft) else optimize(draft, role="draft"), **given)


def load_pair(options: Namespace) -> tuple[CausalLM, Drafting]:
    """The target and its drafter, optimized."""
    drafting = load_drafting(options)
    return optimize(load_model(options.model, device_map=options.device_map)), drafting


def load_judged(options: Namespace) -> tuple[CausalLM, Drafting, Judge | None]:
    """The pair, and the judge that was named or else the bundled one. It is checked before the target is optimized."""
    judge = read_judge(options)
    model, drafting = load_model(options.model, device_map=options.device_map), load_drafting(options)
    drafting.check(model)
    if (judge := judge or _bundled_judge(model, drafting, options)) is not None:
        resolve_rule(judge, None, model, drafting)
        if options.judge_threshold is not None:
            judge.threshold = options.judge_threshold
    logger.info("Optimizing the model for this machine.")
    return optimize(model), drafting, judge


def read_judge(options: Namespace) -> Judge | None:
    if options.judge_threshold is not None:
        check_threshold(options.judge_threshold, "--judge-threshold")
    return Judge.from_pretrained(options.judge) if options.judge else None


def _bundled_judge(model: CausalLM, drafting: Drafting, options: Namespace) -> Judge | None:
    try:
        judge = Judge.for_model(model)
        drafting.check_reads(judge.config.features)
        return judge
    except ValueError:
        if options.judge_threshold:
            raise
        logger.warning("No judge is bundled for this model and drafter, so decoding is lossless. See --judge.")
        return None


def read_pair(options: Namespace) -> tuple[Any, list[Any]]:
    """The target's tokenizer and the models' configs. It refuses a draft with other tokens, before any weights load."""
    tokenizer, names = AutoTokenizer.from_pretrained(options.model), [options.model]
    if options.assistant_model and not options.draft_kind:
        names.append(options.assistant_model)
        if assistant_tokenizer := own_tokenizer(options.assistant_model, local_files_only=False):
            check_tokenizers(tokenizer, assistant_tokenizer)
    return tokenizer, [AutoConfig.from_pretrained(name).get_text_config(decoder=True) for name in names]


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
