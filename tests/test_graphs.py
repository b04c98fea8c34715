"""What `CudaGraphRunner` does around its graphs, on a CPU. A stand-in replays a pass on the tensors it was given."""

import gc
from contextlib import contextmanager, nullcontext

import pytest
import torch
from tiny import greedy, judged, left_padded, random_prompt, tiny_pair
from tiny_heads import save_medusa

from judge_generate import Drafting, Exact, MedusaHead, Tree
from judge_generate.runtime import choose, fusion
from judge_generate.runtime.cuda_runner import CAPTURES_ATTRIBUTE, CapturePool, CudaGraphRunner
from judge_generate.runtime.siblings import lay_siblings_together

PROMPT = random_prompt(4)


@pytest.fixture
def replays(monkeypatch):
    capturing, replayed, masked_pass = [], [], CudaGraphRunner._masked_pass

    class Graph:
        def pool(self):
            return None

        def replay(self):
            runner, arguments, outputs, addresses = self.captured
            assert addresses == [each.data_ptr() for each in runner.buffers()]
            replayed.append(arguments[0].shape[1])
            for output, new in zip(outputs, masked_pass(runner, *arguments), strict=True):
                if output is not None:
                    output.copy_(new)

    @contextmanager
    def capture(graph, *args, **kwargs):
        assert not gc.isenabled()
        capturing.append(graph)
        yield
        capturing.clear()

    def record(runner, *arguments):
        outputs = masked_pass(runner, *arguments)
        for graph in capturing:
            graph.captured = runner, arguments, outputs, [each.data_ptr() for each in runner.buffers()]
        return outputs

    for name, stand_in in dict(CUDAGraph=Graph, graph=capture, device=nullcontext, Stream=object).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(CudaGraphRunner, "_masked_pass", record)
    monkeypatch.setattr(choose, "can_capture", lambda model: True)
    return replayed


@pytest.mark.parametrize("drafter", ["long chain", "tree", "head"])
def test_padded_and_branching_passes_stay_lossless(replays, drafter, tmp_path):
    model, draft = tiny_pair("gemma3_text")
    for each in (model, draft):
        setattr(each, CAPTURES_ATTRIBUTE, CapturePool(compiles=False))
    draft = MedusaHead.from_pretrained(save_medusa(tmp_path)) if drafter == "head" else draft
    call = dict(assistant_model=Drafting(draft, tree=Tree(10, 3, 4)))
    if drafter == "long chain":
        call = dict(assistant_model=draft, num_assistant_tokens=10)
    batch = left_padded([random_prompt(seed) for seed in (3, 4, 7)]) | dict(max_new_tokens=24)
    assert torch.equal(model.generate(**batch, **call, judge=Exact()), model.generate(**batch))
    prompt = random_prompt(0, 500)
    output = judged(model, call.pop("assistant_model"), prompt, Exact(), max_length=530, **call)
    assert output.sequences[0].tolist() == greedy(model, prompt, 530)
    assert 16 in replays and 11 not in replays


def run_as_it_is(layer, *args, **kwargs):
    return layer.forward(*args, **kwargs)


@pytest.fixture
def captured_pair(replays, monkeypatch):
    monkeypatch.setattr(fusion, "_compiled", lambda: run_as_it_is)
    pair = tiny_pair()
    for model in pair:
        lay_siblings_together(model)
        setattr(model, CAPTURES_ATTRIBUTE, CapturePool(compiles=True))
    return pair


@pytest.mark.parametrize("sizes", [(5,), (21,), (99,), (300,), (3, 20, 11), (70, 75), (100, 3, 40)])
def test_padded_passes_give_the_text_of_plain_generate(captured_pair, sizes):
    model, draft = captured_pair
    for seed in range(2):
        call = dict(max_new_tokens=12, pad_token_id=0, **left_padded([random_prompt(seed, each) for each in sizes]))
        assert torch.equal(model.generate(**call, assistant_model=draft, judge=Exact()), model.generate(**call))
    assert getattr(model, CAPTURES_ATTRIBUTE).compiles


@pytest.mark.parametrize("compiles", [False, True])
def test_only_compiled_models_replay_prompts(captured_pair, replays, compiles):
    for model in captured_pair:
        setattr(model, CAPTURES_ATTRIBUTE, CapturePool(compiles))
    for seed in range(3):
        judged(*captured_pair, random_prompt(seed, 99), Exact(), max_new_tokens=6)
    assert replays and (128 in replays) == compiles


@pytest.mark.parametrize("fault", ["the compiler fails", "the twin is wrong"])
def test_layers_that_cannot_be_compiled_run_as_they_are(captured_pair, fault, monkeypatch, caplog):
    model, draft = captured_pair

    def forward(layer, *args, **kwargs):
        if fault == "the compiler fails":
            raise RuntimeError("no C compiler")
        return -run_as_it_is(layer, *args, **kwargs)

    monkeypatch.setattr(fusion, "_compiled", lambda: forward)
    assert judged(model, draft, PROMPT, Exact(), max_length=45).sequences[0].tolist() == greedy(model, PROMPT, 45)
    assert caplog.text.count("runs without compiled layers") == 2
