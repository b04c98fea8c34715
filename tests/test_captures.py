"""What `CudaGraphRunner` pads, shares and falls back on, with a stand-in for the graphs so that it needs no GPU."""

from types import SimpleNamespace

import pytest
import torch
from tiny import greedy, judged, left_padded, random_prompt, tiny_pair

from judge_generate import Exact
from judge_generate.runtime import choose, fusion
from judge_generate.runtime.cuda_runner import CAPTURES_ATTRIBUTE, CapturePool, CudaGraphRunner
from judge_generate.runtime.siblings import lay_siblings_together

PROMPT = random_prompt(4)


def run_as_it_is(layer, *args, **kwargs):
    return layer.forward(*args, **kwargs)


@pytest.fixture
def captured_pair(monkeypatch):
    def capture(runner, run):
        fixed = run()

        def replay():
            for old, new in zip(fixed, run(), strict=True):
                if old is not None:
                    old.copy_(new)

        return SimpleNamespace(replay=replay), fixed

    monkeypatch.setattr(CudaGraphRunner, "_capture", capture)
    monkeypatch.setattr(choose, "can_capture", lambda model: True)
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
