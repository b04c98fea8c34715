import copy
import os
from itertools import count

import pytest
import torch
from tiny import greedy, judged, random_prompt, tiny_model, tiny_pair, uncached
from transformers import AutoModelForCausalLM

from judge_generate import Exact, compat, optimize
from judge_generate.runtime import export, kernels, machine
from judge_generate.runtime.cache import PreallocatedLayer
from judge_generate.runtime.choose import draft_runner
from judge_generate.runtime.masks import ancestry
from judge_generate.runtime.onnx_runner import OnnxRunner
from judge_generate.runtime.packing import PackedLinear
from judge_generate.runtime.prefix import PREFIX_ATTRIBUTE
from judge_generate.runtime.torch_runner import TorchRunner

PROMPT = random_prompt(5)
needs_fbgemm = pytest.mark.skipif(not kernels.Fbgemm().takes(torch.zeros(1, 1), True), reason="needs FBGEMM")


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


@needs_fbgemm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_layer_is_packed_exactly_when_that_rounds_it_little(dtype):
    kernel, generator = kernels.Fbgemm(), torch.Generator().manual_seed(0)
    for power in range(-30, 12):
        sizes = 2.0 ** (power - torch.randint(24, (32, 32), generator=generator))
        weight = (torch.randn(32, 32, generator=generator) * sizes).to(dtype)
        error = (kernel.unpack(kernel.pack(weight.clone(), None)) - weight).abs().max()
        assert kernel.takes(weight, False) == (error <= weight.float().abs().max() * 2**-16)
    for bad in (torch.nan, -torch.inf, -(2.0**16)):
        assert not kernel.takes(torch.tensor([[1.0, bad]]).to(dtype), True)


def test_a_write_to_a_packed_weight_takes_effect():
    model, exact = optimize(tiny_model().bfloat16()), tiny_model().bfloat16().float()
    for each in (model, exact):
        each.lm_head.weight.data += 1
    assert_same_function(model, exact)


def test_a_mixture_of_experts_keeps_its_dtype():
    assert optimize(tiny_model("mixtral").bfloat16()).dtype == torch.bfloat16


def test_without_fbgemm_the_stock_layers_stay(monkeypatch):
    monkeypatch.setattr(kernels.Fbgemm, "takes", lambda *_: False)
    model = optimize(tiny_model().bfloat16())
    assert (packed_layers(model), model.dtype) == ([], torch.bfloat16)


@pytest.fixture
def winner(request, monkeypatch, tmp_path):
    """Has the contest go to the contender with this number, the stock kernel being the first."""
    calls = count()
    monkeypatch.setattr(machine, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(machine, "_known", {})
    monkeypatch.setattr(machine, "cached_assets_path", lambda *names: tmp_path)
    monkeypatch.setattr(machine, "fastest_of", lambda work: work() and 1 + (next(calls) // 3 != request.param))
    return request.param


@pytest.mark.parametrize("winner", [0], indirect=True)
def test_where_the_stock_kernel_wins_it_stays(winner):
    model = optimize(tiny_model().bfloat16())
    assert (packed_layers(model), model.dtype) == ([], torch.bfloat16)


@needs_fbgemm
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
@pytest.mark.parametrize("winner", [1, 2], indirect=True)
def test_an_optimized_model_still_saves_copies_casts_and_loads(architecture, winner, tmp_path):
    tiny_model(architecture, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "original")
    exact = AutoModelForCausalLM.from_pretrained(tmp_path / "original", dtype=torch.float32)
    model = optimize(AutoModelForCausalLM.from_pretrained(tmp_path / "original", dtype=torch.float32))
    packed = packed_layers(model)
    assert model.lm_head.kernel is kernels.KERNELS[winner - 1]
    assert_same_function(model, exact)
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


@pytest.mark.parametrize("change", ["nothing", "a norm", "an embedding", "a hook"])
def test_a_shared_system_prompt_is_read_once_unless_the_model_has_changed(change):
    model, draft = (optimize(each) for each in tiny_pair())
    system, read = [2, *(max(3, each) for each in random_prompt(0, 30))], []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.append(ids[0].numel()))
    for question in ([5], [6, 7]):
        judged(model, draft, [*system, *question, 9], Exact(), max_new_tokens=1)
    if change == "a norm":
        model.model.layers[0].post_attention_layernorm.weight.data *= 1.01
    elif change == "an embedding":
        model.get_input_embeddings().weight.data[2] += 1
    elif change == "a hook":
        model.model.layers[0].register_forward_hook(lambda module, inputs, output: output + 1)
    read.clear()
    call = dict(max_new_tokens=1, output_logits=True)
    logits = judged(model, draft, [*system, 8, 8], Exact(), **call).logits[0][0]
    assert (sum(read) == 3) == (change == "nothing")
    torch.testing.assert_close(logits, uncached(model, [*system, 8, 8])[0][-1], atol=1e-4, rtol=0)
    assert getattr(copy.deepcopy(model), PREFIX_ATTRIBUTE).last_prompt == []


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_the_pass_that_a_cuda_graph_replays_compiles_whole_and_only_once(architecture):
    model, graphs = tiny_model(architecture), []
    runner, prompt = TorchRunner(model, 1, taps=[1]), random_prompt(0, 20)
    runner.hold(0, prompt, 20)
    torch.compiler.reset()
    step = torch.compile(runner._masked_pass, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for length, parents in [(20, [-1, 0, 1]), (12, [-1, 0, 0]), (5, [-1, 0, 1])]:
        arguments = (
            torch.tensor([[3, 4, 5]]),
            torch.tensor([[length], [3]]),
            ancestry([parents]),
            slice(0, 1),
            64,
            3,
            True,
        )
        with torch.no_grad():
            runner.cache.aim(slice(0, 1), 61)
            logits = step(*arguments).logits[0, 2]
        path = [3, 4, 5] if parents[2] else [3, 5]
        torch.testing.assert_close(logits, uncached(model, prompt[:length] + path)[0][-1], atol=1e-4, rtol=0)
    assert len(graphs) == 1


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="role"):
        optimize(tiny_model(), role="assistant")
    with pytest.raises(ValueError, match="loaded causal language model"):
        optimize("gpt2")
    with pytest.raises(ValueError, match="on one CUDA GPU"):
        optimize(tiny_model(), compile=True)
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


def test_a_draft_is_saved_for_export_in_every_process(pair, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    pair[1].save_pretrained(tmp_path / "stock")
    compat.save_from_any_process(pair[1], tmp_path / "ours")
    assert not any((tmp_path / "stock").iterdir())
    assert {"config.json", "model.safetensors"} <= {each.name for each in (tmp_path / "ours").iterdir()}
