"""The twin that CUDA graphs capture, here on a CPU and with a compiler that only records."""

import copy

import pytest
import torch
from tiny import ARCHITECTURES, random_prompt, tiny_model, uncached
from transformers import AutoModelForCausalLM

from judge_generate.runtime import fusion
from judge_generate.runtime.masks import ancestry, chain
from judge_generate.runtime.siblings import Part, lay_siblings_together
from judge_generate.runtime.support import takes_trees
from judge_generate.runtime.torch_runner import TorchRunner

PROMPT = random_prompt(0, 20)


@pytest.fixture
def graphs(monkeypatch):
    made = []
    monkeypatch.setattr(fusion, "COMPILER", {"backend": lambda graph, _: made.append(graph) or graph})
    fusion._compiled.cache_clear()
    torch.compiler.reset()
    yield made
    fusion._compiled.cache_clear()


@torch.no_grad()
def check_twin(model, lengths, tokens, columns=40):
    runner = TorchRunner(model, len(lengths), taps=[1])
    runner.hold_all([PROMPT[:length] for length in lengths], 0)
    runner.model, rows, width = fusion.fused_twin(model), len(lengths), len(tokens)
    sizes, sees = torch.tensor([lengths, [width] * rows]), ancestry([chain(width)] * rows)
    result = runner._masked_pass(torch.tensor([tokens] * rows), sizes, sees, slice(0, rows), columns, width, True)
    for row, length in enumerate(lengths):
        for ours, expected in zip(result, uncached(model, PROMPT[:length] + tokens), strict=True):
            torch.testing.assert_close(ours[row], expected[-width:], atol=2e-4, rtol=0)
    return runner.model


@pytest.mark.parametrize("architecture", [*(each for each in ARCHITECTURES if takes_trees(tiny_model(each))), "phi3"])
def test_the_twin_computes_what_the_model_does(architecture):
    model = tiny_model(architecture, **({} if architecture in ARCHITECTURES else ARCHITECTURES["llama"]))
    expected = uncached(model, PROMPT)
    lay_siblings_together(model)
    assert fusion.can_fuse(model)
    with torch.compiler.set_stance("force_eager"):
        check_twin(model, [20, 7], [3, 4, 5])
    torch.testing.assert_close(uncached(model, PROMPT), expected)


def test_all_layers_twins_and_sizes_share_one_graph(graphs):
    model = tiny_model(num_hidden_layers=3)
    lay_siblings_together(model)
    for lengths, tokens, columns in [([20, 7], [3, 4], 40), ([5, 9, 12], [3, 4, 5, 6, 7], 64)]:
        twin = check_twin(model, lengths, tokens, columns)
    assert len(graphs) == 1
    assert sum(node.target is torch.nn.functional.linear for node in graphs[0].graph.nodes) == 4
    assert not any(isinstance(module, Part) for each in (model, twin) for module in each.modules())


def test_weights_that_were_parted_or_swapped_are_not_read_as_one():
    model = tiny_model()
    lay_siblings_together(model)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj
    with torch.compiler.set_stance("force_eager"):
        check_twin(model, [20], [3])
        check_twin(copy.deepcopy(model), [20], [3])


def test_weights_are_moved_only_while_they_lie_apart():
    def blocks():
        return [weight.untyped_storage().data_ptr() for weight in model.parameters()]

    model = tiny_model()
    lay_siblings_together(model)
    together = blocks()
    lay_siblings_together(model)
    assert blocks() == together
    lay_siblings_together(model.double())
    assert len(set(blocks())) == len(set(together)) < len(together)


def test_weights_that_lie_together_are_saved_whole(tmp_path):
    model = tiny_model()
    lay_siblings_together(model)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), tiny_model().state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.register_forward_hook(lambda module, inputs, output: -output),
        lambda mlp: mlp.up_proj.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
        lambda mlp: setattr(mlp, "forward", torch.neg),
    ],
)
def test_a_model_with_changed_layers_has_no_twin(change):
    model = tiny_model()
    change(model.model.layers[1].mlp)
    assert not fusion.can_fuse(model)
