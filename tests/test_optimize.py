import copy
import os

import pytest
import torch
from tiny import greedy, judged, random_prompt, tiny_model, tiny_pair, uncached
from transformers import AutoModelForCausalLM

from judge_generate import Exact, optimize
from judge_generate.runtime import export
from judge_generate.runtime.cache import PreallocatedLayer
from judge_generate.runtime.choose import draft_runner
from judge_generate.runtime.kernels import PackedLinear, fbgemm_is_available
from judge_generate.runtime.onnx_runner import OnnxRunner

PROMPT = random_prompt(5)
needs_fbgemm = pytest.mark.skipif(not fbgemm_is_available(), reason="needs FBGEMM")


def packed_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedLinear)]


def assert_same_function(model, other):
    torch.testing.assert_close(uncached(model, PROMPT), uncached(other, PROMPT), atol=2e-4, rtol=0)


@needs_fbgemm
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
def test_a_16_bit_target_computes_what_it_would_in_float32(architecture):
    model = tiny_model(architecture, tie_word_embeddings=True).bfloat16()
    exact = copy.deepcopy(model).float()
    assert optimize(optimize(model)) is model
    assert len(packed_layers(model)) == (9 if architecture == "gpt2" else 15)
    assert_same_function(model, exact)


@needs_fbgemm
def test_weights_that_float16_cannot_hold_are_not_packed():
    model = tiny_model().bfloat16()
    model.lm_head.weight.data[0, 0] = 2.0**17
    assert len(packed_layers(optimize(model))) == 14
    assert model.lm_head.weight[0, 0] == 2.0**17
    assert packed_layers(optimize(tiny_model())) == []
    assert packed_layers(optimize(tiny_model(), role="draft")) != []


def test_a_write_to_a_packed_weight_takes_effect():
    model, exact = optimize(tiny_model().bfloat16()), tiny_model().bfloat16().float()
    for each in (model, exact):
        each.lm_head.weight.data += 1
    assert_same_function(model, exact)


def test_a_mixture_of_experts_keeps_its_dtype():
    assert optimize(tiny_model("mixtral").bfloat16()).dtype == torch.bfloat16


def test_without_fbgemm_the_stock_layers_stay(monkeypatch):
    monkeypatch.setattr("judge_generate.runtime.optimize.fbgemm_is_available", lambda: False)
    model = optimize(tiny_model().bfloat16())
    assert (packed_layers(model), model.dtype) == ([], torch.bfloat16)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_an_optimized_model_still_saves_copies_casts_and_loads(architecture, tmp_path):
    tiny_model(architecture, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "original")
    exact = AutoModelForCausalLM.from_pretrained(tmp_path / "original", dtype=torch.float32)
    model = optimize(AutoModelForCausalLM.from_pretrained(tmp_path / "original"))
    packed = packed_layers(model)
    model.save_pretrained(tmp_path / "optimized")
    assert packed_layers(model) == packed
    assert_same_function(AutoModelForCausalLM.from_pretrained(tmp_path / "optimized"), exact)
    assert_same_function(copy.deepcopy(model), exact)
    assert_same_function(copy.deepcopy(model).double().float(), exact)
    other = tiny_model(architecture, seed=3, tie_word_embeddings=True)
    model.load_state_dict(other.state_dict())
    assert_same_function(model, other)


@pytest.mark.parametrize(
    "arguments", [{}, dict(num_beams=3), dict(do_sample=True, num_return_sequences=2), dict(prompt_lookup_num_tokens=3)]
)
def test_plain_generate_gives_the_same_text_on_the_preallocated_cache(arguments):
    outputs = []
    for model in (tiny_model(), optimize(tiny_model())):
        torch.manual_seed(0)
        outputs.append(
            model.generate(torch.tensor([PROMPT]), max_length=150, return_dict_in_generate=True, **arguments)
        )
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert all(isinstance(layer, PreallocatedLayer) for layer in outputs[1].cache.layers)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="role"):
        optimize(tiny_model(), role="assistant")
    with pytest.raises(ValueError, match="loaded causal language model"):
        optimize("gpt2")
    with pytest.raises(ValueError, match="optimized as a draft"):
        optimize(optimize(tiny_model(), role="draft"))


def test_a_draft_that_cannot_be_exported_still_drafts(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(export, "MIN_PARAMETERS", 0)
    monkeypatch.setattr(export, "cached_assets_path", lambda *names: tmp_path)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    model, draft = tiny_pair("gpt2")
    draft = optimize(draft, role="draft")
    assert "could not be exported" in caplog.text
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert not isinstance(draft_runner(draft, 1), OnnxRunner)
    assert judged(model, draft, PROMPT, Exact(), max_length=30).sequences[0].tolist() == greedy(model, PROMPT, 30)
