"""Teaches an EAGLE head, Medusa heads or a draft model a target's own responses to GSM8K training questions."""

import argparse
import random
from pathlib import Path

import torch
from benchmark_rows import DATA_HELP, load_rows
from safetensors.torch import load_file, save
from torch.nn.functional import cross_entropy, embedding, linear, smooth_l1_loss
from tqdm.auto import tqdm
from transformers import AutoTokenizer, get_cosine_schedule_with_warmup

from judge_generate import EagleHead, JudgeCandidateGenerator, MedusaHead, compat, optimize
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.models import load_model
from judge_generate.decoding.loop import Decoder
from judge_generate.decoding.rows import Row
from judge_generate.storage import write_atomically
from judge_generate.tasks.examples import digest_of, encode_prompt

LEARNING_RATES = {"eagle": 5e-4, "medusa": 5e-4, "draft": 5e-5}
EPOCHS = {"eagle": 4, "medusa": 2, "draft": 1}
TEXTS_A_STEP = 2
MEDUSA_HEADS = 3


def response_paths(folder, model_name, prompts, max_new_tokens):
    """Named by what they answer, so that a run with another target or other rows does not learn from them."""
    return [folder / f"{digest_of(model_name, each, max_new_tokens)}.safetensors" for each in prompts]


def respond(model, draft, prompts, paths, max_new_tokens):
    """Saves each text with the target's final states. It resumes."""

    def job(row, path):
        yield
        states = decoder.target.tapped[row.slot, : len(row.tokens) - 1].to("cpu", torch.float16, copy=True)
        text = {"tokens": torch.tensor(row.tokens), "states": states, "start": torch.tensor(row.prompt_length)}
        write_atomically(path, save(text))

    drafter = JudgeCandidateGenerator(draft, slots=24)
    drafter.taps = [compat.text_config(model).num_hidden_layers]
    decoder = Decoder(model, drafter, compat.stop_token_ids(model.generation_config))
    wanted = dict(zip(paths, prompts, strict=True))
    missing = [(Row(each, len(each) + max_new_tokens), path) for path, each in wanted.items() if not path.exists()]
    decoder.run((row, job(row, path)) for row, path in tqdm(missing, desc="Responding", unit="prompt"))


class Lessons:
    """The target's probabilities, over the tokens that occur. Scoring the others would take most of the time."""

    def __init__(self, model, texts):
        self.config, self.texts = compat.text_config(model), texts
        self.vocabulary = torch.cat([text["tokens"] for text in texts]).unique()
        self.embeddings = model.get_input_embeddings().weight.detach().float()
        self.output = model.get_output_embeddings().weight.detach()[self.vocabulary].float()

    def loss(self, logits, states):
        return cross_entropy(logits, linear(states, self.output).softmax(-1))


def eagle(lessons, draft):
    names = ("vocab_size", "hidden_size", "num_attention_heads")
    settings = {name: getattr(lessons.config, name) for name in names}
    size, scored = settings["hidden_size"], len(lessons.vocabulary)
    settings |= {"num_hidden_layers": 1, "intermediate_size": size, "draft_vocab_size": scored}
    head = EagleHead(settings, parts=["lm_head.weight"])
    head.lm_head.weight = torch.nn.Parameter(lessons.output.clone())
    if head.d2t is not None:
        head.d2t.copy_(lessons.vocabulary - torch.arange(scored))
    # Embeddings and states differ in scale, and the first layer has no norm.
    for part, inputs in zip(head.fc.weight.data.chunk(2, 1), (lessons.embeddings, lessons.texts[0]["states"])):  # noqa: B905
        part /= inputs.float().std()
    head.to(lessons.output.device)

    def loss(tokens, states, start):
        guessed, normed = head(embedding(tokens[None, 1:-1], lessons.embeddings), states[None, :-1], use_cache=False)
        return lessons.loss(head.lm_head(normed[0]), states[1:]) + smooth_l1_loss(guessed[0], states[1:])

    return head, loss


def medusa(lessons, draft):
    head = MedusaHead(MEDUSA_HEADS, 1, lessons.config.hidden_size).to(lessons.output.device)

    def loss(tokens, states, start):
        pairs = (
            (each(states[start - 1 : -ahead]), states[start - 1 + ahead :]) for ahead, each in enumerate(head.heads, 1)
        )
        return sum(lessons.loss(linear(ours, lessons.output), true) for ours, true in pairs if len(true))

    return head, loss


def draft_model(lessons, draft):
    def loss(tokens, states, start):
        logits = draft(tokens[None, :-1], use_cache=False, logits_to_keep=len(tokens) - start).logits[0]
        wanted = linear(states[start - 1 :], lessons.output).softmax(-1)
        return -(wanted * logits.log_softmax(-1)[:, lessons.vocabulary]).sum(-1).mean()

    return draft.float(), loss


STUDENTS = {"eagle": eagle, "medusa": medusa, "draft": draft_model}


def teach(kind, lessons, draft, epochs, learning_rate=None):
    torch.manual_seed(0)
    student, loss_of = STUDENTS[kind](lessons, draft)
    texts = [each for each in lessons.texts if len(each["tokens"]) > each["start"] + 1]
    order = [text for epoch in range(epochs) for text in random.Random(epoch).sample(texts, len(texts))]
    steps = [order[start : start + TEXTS_A_STEP] for start in range(0, len(order), TEXTS_A_STEP)]
    optimizer = torch.optim.AdamW(student.parameters(), learning_rate or LEARNING_RATES[kind], fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(steps) // 20, len(steps))
    device = lessons.output.device
    for step in (bar := tqdm(steps, desc=f"Teaching the {kind}")):
        for text in step:
            loss = loss_of(text["tokens"].to(device), text["states"].to(device, torch.float32), int(text["start"]))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    return student.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets the responses, and a folder for each kind")
    parser.add_argument("--kinds", nargs="*", choices=STUDENTS, default=["eagle"])
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--model", default=DEMO_TARGET)
    parser.add_argument("--assistant-model", default=DEMO_DRAFT, help="speeds up the responses, and is the `draft`")
    parser.add_argument("--prompts", type=int, default=280, help="the first so many of the training rows")
    parser.add_argument("--epochs", type=int, help=f"(default: {EPOCHS})")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    options = parser.parse_args()

    tokenizer, folder = AutoTokenizer.from_pretrained(options.model), options.output / "responses"
    questions = list(load_rows("gsm8k_train", options.data)["question"])[: options.prompts]
    prompts = [encode_prompt(tokenizer, each) for each in questions]
    paths = response_paths(folder, options.model, prompts, options.max_new_tokens)
    if not all(path.exists() for path in paths):
        models = optimize(load_model(options.model)), optimize(load_model(options.assistant_model), role="draft")
        respond(*models, prompts, paths, options.max_new_tokens)
        del models
    lessons = Lessons(load_model(options.model), [load_file(path) for path in paths])
    for kind in options.kinds:
        student = teach(kind, lessons, load_model(options.assistant_model), options.epochs or EPOCHS[kind])
        student.to(torch.bfloat16).save_pretrained(options.output / kind)
        tokenizer.save_pretrained(options.output / kind)


if __name__ == "__main__":
    main()
