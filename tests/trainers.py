"""Trainers on the tiny models, with the parity of the last token as the answer."""

import torch
from tiny import random_prompt, tiny_tokenizer

from judge_generate import AutoJudgeTrainer, Evaluator, JudgeTrainingArguments
from judge_generate.feature_names import FEATURES
from judge_generate.mining.store import LabelStore

LENGTH = 16
PROMPTS = [random_prompt(seed) for seed in range(8)]


def text(tokens):
    return " ".join(map(str, tokens))


def answer(response):
    return int(response.split()[-1]) % 2


def answer_of_tokens(tokens):
    return tokens[-1] % 2


def rows_of(prompts):
    return [{"prompt": text(prompt)} for prompt in prompts]


def make_trainer(pair, folder, task=answer, rows=None, kind=AutoJudgeTrainer, **arguments):
    args = JudgeTrainingArguments(folder, **dict(max_new_tokens=LENGTH, batch_size=3, disable_tqdm=True) | arguments)
    return kind(*pair, tiny_tokenizer(), task, args=args, train_dataset=rows_of(PROMPTS) if rows is None else rows)


def stored_features(trainer, prompt_id):
    features = LabelStore(trainer.output_dir / "labels").load_features(prompt_id)
    return torch.cat([features[name] for name in FEATURES], dim=1)


def labels_of(labels, prompt_id, last="important"):
    columns = ("position", "target_token", "draft_token", last)
    return [tuple(row[name] for name in columns) for row in labels if row["prompt_id"] == prompt_id]


def make_evaluator(pair, folder, task=answer, **options):
    options = dict(max_new_tokens=LENGTH, batch_size=8, disable_tqdm=True) | options
    return Evaluator(*pair, tiny_tokenizer(), task, output_dir=folder, **options)
