"""The program on a judge's card."""

import json
from typing import Any

from .config import JudgeConfig

LOADERS = {"eagle": "EagleHead", "medusa": "MedusaHead", "dflash": "AutoModel"}
USAGE = """```python
import torch
from transformers import {theirs}
from judge_generate import {ours}

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained({target})
model = optimize(AutoModelForCausalLM.from_pretrained({target}).to(device))
draft = {draft}
judge = Judge.from_pretrained({source})

prompt = "What is 17 times 23?"
if tokenizer.chat_template:
    chat = [{{"role": "user", "content": prompt}}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
else:
    inputs = tokenizer(prompt, return_tensors="pt")
output = model.generate(**inputs.to(device), assistant_model=draft, judge=judge, max_new_tokens=48)
print(tokenizer.decode(output[0]))
```"""


def usage(config: JudgeConfig, source: str) -> str:
    kind, options = config.draft.model_type, config.training.get("drafting", {})
    loader = LOADERS.get(kind, "AutoModelForCausalLM")
    loaded = f"{loader}.from_pretrained({_quoted(config.draft.name)}).to(device)"
    models = [loaded if kind in ("dflash", "gemma_assistant") else f'optimize({loaded}, role="draft")']
    if kind in ("lookup", "mtp") or "assistant_early_exit" in options:
        models = []
    ours = {"Judge", "optimize", *["Drafting"] * bool(options), *["Tree"] * ("tree" in options)}
    theirs = {"AutoModelForCausalLM", "AutoTokenizer"}
    (ours if loader.endswith("Head") else theirs).add(loader)
    return USAGE.format(
        ours=", ".join(sorted(ours)),
        theirs=", ".join(sorted(theirs)),
        target=_quoted(config.target.name),
        draft=f"Drafting({', '.join(models + _keywords(options))})" if options else ", ".join(models),
        source=_quoted(source),
    )


def _keywords(values: dict[str, Any]) -> list[str]:
    return [
        f"{name}=Tree({', '.join(_keywords(value))})" if name == "tree" else f"{name}={value!r}"
        for name, value in values.items()
        if name.isidentifier()
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
