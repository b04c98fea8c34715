"""What `CudaGraphRunner` does around its graphs, on a CPU. A stand-in replays a pass on the tensors it was given."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from tiny import greedy, judged, left_padded, random_prompt, tiny_pair
from tiny_heads import save_medusa

from judge_generate import Drafting, Exact, MedusaHead, Tree
from judge_generate.runtime import choose
from judge_generate.runtime.cuda_runner import CAPTURES_ATTRIBUTE, CapturePool, CudaGraphRunner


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
        setattr(each, CAPTURES_ATTRIBUTE, CapturePool())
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
