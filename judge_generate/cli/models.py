"""Loads the models that a command names."""

import torch
from transformers import AutoModelForCausalLM

from ..compat import CausalLM

DEMO_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEMO_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model(name: str, dtype: str = "auto", device_map: str | None = None) -> CausalLM:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device_map)
    return model if device_map else model.to("cuda" if torch.cuda.is_available() else "cpu")
