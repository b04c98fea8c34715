"""Teaches an EAGLE head or Medusa heads a target's own responses to GSM8K training questions."""

import argparse
from pathlib import Path

import torch
from benchmark_rows import DATA_HELP, load_rows
from torch.nn.functional import cross_entropy, embedding, linear, smooth_l1_loss
from transformers import AutoTokenizer

from judge_generate import Drafting, EagleHead, MedusaHead, compat, optimize
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.models import load_model
from judge_generate.distillation.responses import Text, respond
from judge_generate.distillation.teaching import Lessons, teach
from judge_generate.tasks.examples import digest_of, encode_prompt

LEARNING_RATE = 5e-4
EPOCHS = {"eagle": 4, "medusa": 2}
MEDUSA_HEADS = 3
MAX_NEW_TOKENS, BATCH_SIZE = 256, 24


def eagle(model, lessons):
    names = ("vocab_size", "hidden_size", "num_attention_heads")
    settings = {name: getattr(compat.text_config(model), name) for name in names}
    size, scored = settings["hidden_size"], len(lessons.vocabulary)
    settings |= {"num_hidden_layers": 1, "intermediate_size": size, "draft_vocab_size": scored}
    head = EagleHead(settings, parts=["lm_head.weight"])
    head.lm_head.weight = torch.nn.Parameter(lessons.output.clone())
    if head.d2t is not None:
        head.d2t.copy_(lessons.vocabulary.cpu() - torch.arange(scored))
    embeddings = model.get_input_embeddings().weight.detach().float()
    # Embeddings and states differ in scale, and the first layer has no norm.
    inputs = embeddings, Text.read(lessons.paths[0]).states
    for part, each in zip(head.fc.weight.data.chunk(2, 1), inputs, strict=True):
        part /= each.std().item()

    def loss(text):
        tokens, states, _ = text
        guessed, normed = head(embedding(tokens[None, 1:-1], embeddings), states[None, :-1], use_cache=False)
        wanted = lessons.probabilities(states[1:])
        return cross_entropy(head.lm_head(normed[0]), wanted) + smooth_l1_loss(guessed[0], states[1:])

    return head, loss


def medusa(model, lessons):
    head = MedusaHead(MEDUSA_HEADS, 1, compat.text_config(model).hidden_size)

    def loss(text):
        states = text.states[text.start - 1 :]
        return sum(
            cross_entropy(linear(each(states[:-ahead]), lessons.output), lessons.probabilities(states[ahead:]))
            for ahead, each in enumerate(head.heads, 1)
            if ahead < len(states)
        )

    return head, loss


STUDENTS = {"eagle": eagle, "medusa": medusa}


def taught_head(kind, model, paths, folder, epochs, learning_rate=LEARNING_RATE):
    torch.manual_seed(0)
    paths = [path for path in paths if len((text := Text.read(path)).tokens) > text.start + 1]
    lessons = Lessons(model, paths, model.device)
    head, loss = STUDENTS[kind](model, lessons)
    checkpoint = folder / "checkpoints" / f"{digest_of(kind, paths, epochs, learning_rate)}.pt"
    teach(head.to(model.device), loss, lessons, epochs, learning_rate, checkpoint)
    return head.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets the responses, and a folder for each kind")
    parser.add_argument("--kinds", nargs="+", choices=STUDENTS, default=list(STUDENTS))
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--model", default=DEMO_TARGET)
    parser.add_argument("--assistant-model", default=DEMO_DRAFT, help="speeds up the responses")
    parser.add_argument("--prompts", type=int, default=280, help="the first so many of the training rows")
    parser.add_argument("--epochs", type=int, help=f"(default: {EPOCHS})")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    questions = list(load_rows("gsm8k_train", options.data)["question"])[: options.prompts]
    prompts = [encode_prompt(tokenizer, each) for each in questions]
    model, draft = optimize(load_model(options.model)), optimize(load_model(options.assistant_model), role="draft")
    paths = respond(model, Drafting(draft), prompts, options.output / "responses", MAX_NEW_TOKENS, BATCH_SIZE)
    for kind in options.kinds:
        head = taught_head(kind, model, paths, options.output, options.epochs or EPOCHS[kind])
        head.to(torch.bfloat16).save_pretrained(options.output / kind)


if __name__ == "__main__":
    main()
