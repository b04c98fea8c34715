"""Real weights: SmolLM2-360M as the target, and the 135M model as an exported draft."""

import copy

import pytest
import torch
from tiny import greedy, judged
from transformers import AutoModelForCausalLM, AutoTokenizer

from judge_generate import AutoJudgeTrainer, Exact, Judge, JudgeTrainingArguments, optimize
from judge_generate.judge.files import BUNDLED
from judge_generate.judge.identity import ModelIdentity
from judge_generate.runtime import export
from judge_generate.runtime.choose import draft_runner
from judge_generate.runtime.onnx_runner import ONNX_ATTRIBUTE, OnnxRunner
from judge_generate.runtime.torch_runner import TorchRunner
from judge_generate.tasks.examples import encode_prompt

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
QUESTIONS = ["Tom has 3 boxes of 4 pens. How many pens does he have?", "What is 15 minus 6?"]


@pytest.fixture(scope="module")
def model():
    return optimize(AutoModelForCausalLM.from_pretrained(TARGET))


@pytest.fixture(scope="module")
def draft():
    return optimize(AutoModelForCausalLM.from_pretrained(DRAFT), role="draft")


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TARGET)


def test_the_graph_follows_the_model_through_ragged_rows_rollback_and_growth(draft, tokenizer):
    tokens = tokenizer(" ".join(QUESTIONS * 8))["input_ids"]
    runners = draft_runner(draft, 2), TorchRunner(draft, 2)
    assert isinstance(runners[0], OnnxRunner)
    for lengths in ([9, 4], [6, 150]):
        for runner in runners:
            for slot, length in enumerate(lengths):
                runner.hold(slot, tokens, length)
        window = torch.tensor([tokens[length : length + 2] for length in lengths])
        for graph, exact in zip(*(runner.feed(window, states=True) for runner in runners), strict=True):
            assert torch.cosine_similarity(graph, exact, dim=-1).min() > 0.98


def test_a_graph_that_disagrees_with_its_model_is_turned_down(draft):
    other = copy.deepcopy(draft)
    other.model.norm.weight.data *= 2
    with pytest.raises(export.ExportError, match="off the model's"):
        export._check(getattr(other, ONNX_ATTRIBUTE), other)


def test_lossless_equals_plain_generate_up_to_a_stop_string(model, draft, tokenizer):
    prompt = encode_prompt(tokenizer, QUESTIONS[0])
    expected = greedy(model, prompt, len(prompt) + 32)
    output = judged(model, draft, prompt, Exact(), max_new_tokens=32)
    assert output.sequences[0].tolist() == expected
    assert output.judge_stats.tokens_per_round > 1.5
    stop = dict(stop_strings=[" pens"], tokenizer=tokenizer, max_new_tokens=32)
    stopped = judged(model, draft, prompt, Exact(), **stop).sequences
    assert torch.equal(stopped, model.generate(torch.tensor([prompt]), **stop))
    assert stopped.shape[1] < len(expected)


def test_both_optimized_models_mine(model, draft, tokenizer, tmp_path):
    args = JudgeTrainingArguments(tmp_path, max_new_tokens=14, disable_tqdm=True)
    rows = [{"question": question} for question in QUESTIONS]
    labels = AutoJudgeTrainer(model, draft, tokenizer, "gsm8k", args=args, train_dataset=rows).mine()
    first = labels[0]
    prompt = encode_prompt(tokenizer, QUESTIONS[first["prompt_id"]])
    assert (
        greedy(model, prompt, len(prompt) + first["position"] + 1)[-1] == first["target_token"] != first["draft_token"]
    )


@pytest.mark.parametrize(("name", "standing"), [("gsm8k", "certified for a drop"), ("general", "never calibrated")])
def test_a_bundled_judge_knows_its_pair_and_its_cost(model, draft, name, standing):
    judge = Judge.from_pretrained(BUNDLED / f"smollm2-1.7b-{name}")
    assert judge.config.draft.is_same_model(ModelIdentity.of(draft))
    assert standing in repr(judge)
    assert any(entry["threshold"] == judge.threshold for entry in judge.config.quality)
    target = r"HuggingFaceTB/SmolLM2-1\.7B-Instruct"
    offered = rf"only for: {target} on open_ended \+ cnn_dailymail \+ mbpp \+ gsm8k, {target} on gsm8k"
    with pytest.raises(ValueError, match=offered):
        Judge.for_model(model)
