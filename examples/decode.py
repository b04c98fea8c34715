"""Answers a question with the bundled judge, and shows which tokens it kept."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from judge_generate import Judge, optimize

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(TARGET)
model = optimize(AutoModelForCausalLM.from_pretrained(TARGET).to(device))
draft = optimize(AutoModelForCausalLM.from_pretrained(DRAFT).to(device), role="draft")
judge = Judge.for_model(model)

chat = [{"role": "user", "content": "A train covers 45 km in 30 minutes. How far does it go in 4 hours?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
output = model.generate(**inputs, assistant_model=draft, judge=judge, max_new_tokens=200, return_dict_in_generate=True)

output.judge_stats.trace(tokenizer).show()
print(output.judge_stats)
