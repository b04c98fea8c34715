"""Checks that a draft speaks its target's tokens."""

from functools import lru_cache
from typing import Any

from transformers import AutoTokenizer

from .. import compat
from ..compat import CausalLM

MAX_PADDING = 512  # Qwen2.5's sizes differ by 128 and Gemma 3's by 64; Llama 2's and Mistral's, truly other, by 768


def check_pair(model: CausalLM, assistant_model: Any, tokenizer: Any = None, assistant_tokenizer: Any = None) -> None:
    if not hasattr(assistant_model, "generate"):
        raise ValueError(
            "`assistant_model` must be a loaded small model with the target's tokenizer, or a head. For DFlash, pass "
            f'`speculation_type="dflash"` too. Got {type(assistant_model).__name__}.'
        )
    if assistant_tokenizer is not None and tokenizer is None:
        tokenizer = own_tokenizer(model.name_or_path)
    if assistant_tokenizer is not None and tokenizer is not None:
        check_tokenizers(tokenizer, assistant_tokenizer)
        return
    target_size, draft_size = (compat.text_config(each).vocab_size for each in (model, assistant_model))
    if abs(target_size - draft_size) > MAX_PADDING:
        raise ValueError(
            f"`assistant_model` has a vocabulary of {draft_size} tokens and the target has {target_size}. Choose a "
            "draft with the target's tokenizer. If it has that, show it with `tokenizer=` and `assistant_tokenizer=`."
        )


def check_tokenizers(tokenizer: Any, assistant_tokenizer: Any) -> None:
    if not _share_tokens(tokenizer, assistant_tokenizer):
        raise ValueError(
            "The draft's tokenizer (`assistant_tokenizer`) numbers its tokens differently from the target's, and a "
            "judge compares the two models token by token. Choose a draft with the target's tokenizer, or call "
            "`generate` without `judge=`."
        )


@lru_cache(maxsize=4)
def own_tokenizer(name_or_path: str, local_files_only: bool = True) -> Any:
    """The tokenizer that was saved with a model, if it can be had."""
    if not name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name_or_path, local_files_only=local_files_only, trust_remote_code=False
        )
    except (OSError, ValueError, ImportError):
        return None
    # Where no files were saved, transformers may make up a tokenizer of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) else None


@lru_cache(maxsize=4)  # listing a vocabulary can take longer than a short request
def _share_tokens(first: Any, second: Any) -> bool:
    """Added tokens may differ, as between a base model and its chat model. The draft then only guesses them wrong."""
    added = first.added_tokens_decoder.keys() | second.added_tokens_decoder.keys()
    ours, theirs = ({i: t for t, i in each.get_vocab().items() if i not in added} for each in (first, second))
    return ours == theirs
