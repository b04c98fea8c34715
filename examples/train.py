"""Trains a judge on GSM8K, and calibrates it. On a CPU that takes hours. Run it again to resume."""

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from judge_generate import AutoJudgeTrainer, JudgeTrainingArguments, optimize

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"

device = "cuda" if torch.cuda.is_available() else "cpu"
rows = load_dataset("openai/gsm8k", "main", split="train[:300]").train_test_split(0.5, seed=0)
trainer = AutoJudgeTrainer(
    model=optimize(AutoModelForCausalLM.from_pretrained(TARGET).to(device)),
    assistant_model=optimize(AutoModelForCausalLM.from_pretrained(DRAFT).to(device), role="draft"),
    processing_class=AutoTokenizer.from_pretrained(TARGET),
    task="gsm8k",
    args=JudgeTrainingArguments(output_dir="run", skip_wrong_answers=True),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
)
trainer.train()
print(trainer.calibrate(max_quality_drop=0.1))
print("The judge is in run/judge.")
