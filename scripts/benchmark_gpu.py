"""Times the loop on a CUDA GPU, at the shapes of Llama 3.1 8B and 3.2 1B, with RANDOM weights.

The weights are arranged so that the draft agrees with the target on a set share of tokens. So this measures what a
round costs, and says nothing about acceptance or quality.
"""

import argparse
from dataclasses import astuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from judge_generate import Judge, JudgeCandidateGenerator, JudgeConfig, optimize
from judge_generate.decoding.loop import Decoder
from judge_generate.evaluation.speed import settings_to_compare, speed_table, timed_call, tokens_per_second
from judge_generate.feature_names import SIGNALS
from judge_generate.judge.identity import ModelIdentity
from judge_generate.runtime.machine import fastest_of

VOCAB = 128256
TARGET_SHAPE = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
DRAFT_SHAPE = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
STOCK_WINDOW = 5
WARM_UPS = 2


@torch.no_grad()
def random_model(shape, successors):
    """A model that follows token `i` with `successors[i]`, because the embedding outweighs all that layers add."""
    config = LlamaConfig(vocab_size=VOCAB, num_attention_heads=32, num_key_value_heads=8, eos_token_id=None, **shape)
    config.max_position_embeddings = 131072
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    embedding = model.get_input_embeddings().weight
    model.lm_head.weight[successors] = embedding
    embedding *= 4096
    return model


def judge_that_keeps_nothing(model, draft):
    config = JudgeConfig(ModelIdentity.of(model), ModelIdentity.of(draft), ["target_state", *SIGNALS], threshold=0.1)
    zeros = torch.zeros(config.width)
    return Judge(config, {"mean": zeros, "scale": zeros + 1, "weight": zeros, "bias": torch.tensor(0.0)})


def reading_time(model):
    """In milliseconds, at the speed of a plain sum. A pass reads only a few rows of the embedding."""
    block = torch.zeros(2**30, dtype=torch.bfloat16, device="cuda")
    seconds = fastest_of(lambda: block.sum().item(), at_least=5)
    return 1000 * seconds * model.num_parameters(exclude_embeddings=True) / len(block)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5)
    parser.add_argument("--prompt-tokens", type=int, default=100)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--agreement", type=float, default=0.8)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--temperature", type=float, help="sample (default: greedy)")
    options = parser.parse_args()

    torch.manual_seed(0)
    successors = torch.randperm(VOCAB)
    guesses, wrong = successors.clone(), (torch.rand(VOCAB) > options.agreement).nonzero()[:, 0]
    guesses[wrong] = successors[wrong.roll(1)]
    model, draft = random_model(TARGET_SHAPE, successors), random_model(DRAFT_SHAPE, guesses)
    batches = torch.randint(VOCAB, (WARM_UPS + options.requests, options.batch_size, options.prompt_tokens)).tolist()
    call = {"max_new_tokens": options.max_new_tokens}
    if options.temperature:
        call |= {"do_sample": True, "temperature": options.temperature}
    timings, floors = {}, {"target": reading_time(model), "draft": reading_time(draft)}

    def measure(name, **arguments):
        torch.cuda.reset_peak_memory_stats()
        calls = [timed_call(model, *batch, **call, **arguments) for batch in batches]
        timings[name], stats = zip(*calls[WARM_UPS:], strict=True)
        speeds = [tokens_per_second([each]) for each in timings[name]]
        print(
            f"{name}: {min(speeds):.1f} to {max(speeds):.1f} tokens a second. The warm-ups took "
            f"{sum(timing.seconds for timing, _ in calls[:WARM_UPS]):.1f} s. "
            f"Peak memory: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB.",
            flush=True,
        )
        if stats[0]:
            rounds = sum(each.rounds for each in stats)
            drafted = sum(each.drafted for each in stats) / rounds
            taken = 1000 * sum(each.seconds for each in timings[name]) * options.batch_size / rounds
            floor = floors["target"] + drafted * floors["draft"]
            print(
                f"  A round drafts {drafted:.1f} tokens and takes {taken:.1f} ms, prefill included. "
                f"That is {taken / floor:.2f}x the {floor:.1f} ms of reading its weights."
            )

    draft.generation_config.update(num_assistant_tokens=STOCK_WINDOW, assistant_confidence_threshold=0.0)
    ours = settings_to_compare(draft, judge_that_keeps_nothing(model, draft))
    measure("stock plain")
    if options.batch_size == 1:
        measure("stock assisted", assistant_model=draft)
    optimize(model), optimize(draft, role="draft")
    measure("lossless", **ours["lossless"])
    optimize(model, compile=True), optimize(draft, role="draft", compile=True)
    measure("compiled", **ours["lossless"])
    measure(f"compiled, window {STOCK_WINDOW}", **ours["lossless"], num_assistant_tokens=STOCK_WINDOW)
    measure("compiled, idle judge", **ours["judged"])
    decoder = Decoder(model, JudgeCandidateGenerator(draft), ())
    for role, costs in [("target", decoder.planner.prices.verify), ("draft", decoder.drafter.costs)]:
        passes = ", ".join(f"{tokens}: {1000 * seconds:.1f}" for tokens, seconds in zip(*astuple(costs), strict=True))
        print(f"The {role} reads its weights in {floors[role]:.1f} ms. A pass takes, by tokens, {passes}.")
    print(f"\nRandom weights on {torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{speed_table(timings)}")


if __name__ == "__main__":
    main()
