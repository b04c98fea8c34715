"""Attention for a few tokens under a mask. The stock one would copy the whole cache once for each query head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

GROUPED_ATTENTION = "judge_generate"
_stock_attention = AttentionInterface()["sdpa"]


def grouped_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    mask = attention_mask
    if mask is None or mask.dtype != query.dtype or mask.shape[1] > 1 or kwargs.get("position_bias") is not None:
        return _stock_attention(module, query, key, value, mask, **kwargs)
    rows, heads, width, size = query.shape
    scale = kwargs.get("scaling") or size**-0.5
    # The heads that share a key become further tokens of one head.
    groups = heads // key.shape[1]
    grouped, mask = query.reshape(rows, -1, groups * width, size), mask.repeat(1, 1, groups, 1)
    if rows == 1 and query.is_cuda:
        # The fused kernel splits its work by heads and rows, which would leave most of the GPU idle.
        wider: dict[str, Any] = {} if query.dtype == torch.float32 else {"out_dtype": torch.float32}
        scores = torch.bmm(grouped[0], key[0].mT, **wider) * scale + mask[0]
        output = torch.bmm(scores.softmax(-1).to(value.dtype), value[0])
    else:
        output = scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return output.reshape(rows, heads, width, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)
