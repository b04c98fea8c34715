"""Heads draft what their checkpoints say, in every layout."""

import json
from functools import partial

import pytest
import torch
from recording import KEEP_ALL, paths_of, recorded
from safetensors.torch import save_file
from tiny import greedy, judged, left_padded, random_prompt, tiny_model
from tiny_heads import (
    EAGLE_LAYOUTS,
    deep_model,
    eagle_probs,
    eagle_weights,
    hidden_states,
    medusa_probs,
    medusa_weights,
    save,
    save_eagle,
    save_medusa,
)

from judge_generate import Drafting, EagleHead, Exact, MedusaHead, Tree, optimize

PROMPT = random_prompt(5)


@pytest.fixture(scope="module")
def model():
    return deep_model()


@pytest.fixture(params=[*EAGLE_LAYOUTS, "medusa", "medusa on the target's output layer"])
def head_and_oracle(request, model, tmp_path):
    if request.param in EAGLE_LAYOUTS:
        head = EagleHead.from_pretrained(save_eagle(tmp_path, request.param))
        return head, partial(eagle_probs, request.param, model)
    has_output = request.param == "medusa"
    return MedusaHead.from_pretrained(save_medusa(tmp_path, has_output)), partial(medusa_probs, has_output, model)


def test_each_node_has_the_likeliest_children_of_a_slow_restatement(model, head_and_oracle):
    head, oracle = head_and_oracle
    batch = left_padded([PROMPT, [9, *PROMPT[1:]], [4]])
    with recorded() as rounds:
        model.generate(**batch, assistant_model=Drafting(head, tree=Tree(7, 3, 2)), max_new_tokens=7, **KEEP_ALL)
    deepest = 0
    for tokens, tree in ((tokens, paths_of(draft, row)) for texts, draft in rounds for row, tokens in enumerate(texts)):
        for path in {each[:-1] for each in tree}:
            children = [each[-1] for each in tree if each[:-1] == path]
            assert children == oracle(tokens, list(path)).topk(len(children)).indices.tolist()
            deepest = max(deepest, len(path) + 1)
    assert deepest == 3


def test_a_chain_survives_saving_and_optimizing(model, head_and_oracle, tmp_path):
    head, oracle = head_and_oracle
    head.save_pretrained(tmp_path / "again")
    again = type(head).from_pretrained(tmp_path / "again")
    assert again.identity.is_same_model(head.identity)
    with recorded() as rounds:
        judged(model, optimize(again, role="draft"), PROMPT, num_assistant_tokens=3, max_new_tokens=9, **KEEP_ALL)
    for [tokens], draft in rounds:
        chain = draft.tokens[0].tolist()
        assert chain == [oracle(tokens, chain[:depth]).argmax() for depth in range(len(chain))]
    assert [draft.counts for _, draft in rounds] == [[3], [3], [0]]


def test_eagles_tree_holds_the_likeliest_paths(model, tmp_path):
    head = EagleHead.from_pretrained(save_eagle(tmp_path, "eagle2"))
    with recorded() as rounds:
        judged(model, Drafting(head, tree=Tree(6, 3, 6)), PROMPT, Exact(), max_new_tokens=5)
    chances, level = {}, {(): 1.0}
    for _ in range(3):
        probs = {path: eagle_probs("eagle2", model, PROMPT, list(path)).tolist() for path in level}
        found = {(*path, token): level[path] * p for path in level for token, p in enumerate(probs[path])}
        chances |= found
        level = dict(sorted(found.items(), key=lambda item: -item[1])[:6])
    best = sum(sorted(chances.values())[-6:])
    assert sum(chances[path] for path in paths_of(rounds[0][1], 0)) == pytest.approx(best, rel=0.02)


def test_a_head_may_have_another_dtype_and_sharded_files(model, tmp_path):
    weights = {f"medusa_head.{name}": each for name, each in medusa_weights().items()}
    save(tmp_path, {}, weights | {"lm_head.weight": torch.ones(1)}, "one.safetensors")
    shards = dict.fromkeys(weights, "one.safetensors") | {"model.norm.weight": "never read.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    eagle = EagleHead.from_pretrained(save_eagle(tmp_path / "eagle", "eagle2"), dtype=torch.bfloat16)
    for head in (MedusaHead.from_pretrained(tmp_path).half(), eagle):
        output = judged(model, head, PROMPT, Exact(), max_length=20)
        assert output.sequences[0].tolist() == greedy(model, PROMPT, 20) and output.judge_stats.drafted


class Runs:
    def __reduce__(self):
        return print, ("it ran",)


def test_bad_files_and_targets_name_their_cause(model, tmp_path, capsys):
    settings, weights = EAGLE_LAYOUTS["eagle3"], eagle_weights("eagle3")
    cases = {
        "more than tensors": (settings, {"fc.weight": Runs()}),
        "not in a layout.*fc.weight": (settings, {name: each for name, each in weights.items() if name != "fc.weight"}),
        "not in a layout.*extra": (settings, weights | {"extra": torch.ones(1)}),
        "engines count differently": (settings | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1]}}, weights),
    }
    for cause, (its_settings, its_weights) in cases.items():
        with pytest.raises(ValueError, match=cause):
            EagleHead.from_pretrained(save(tmp_path / "bad", its_settings, its_weights, "pytorch_model.bin"))
    assert "it ran" not in capsys.readouterr().out
    with pytest.raises(ValueError, match="not in a layout that MedusaHead"):
        MedusaHead.from_pretrained(save_eagle(tmp_path / "eagle", "eagle3"))
    head = EagleHead.from_pretrained(tmp_path / "eagle")
    for cause, target in {"the target has 2": tiny_model(), "states of 32": deep_model(hidden_size=16)}.items():
        with pytest.raises(ValueError, match=cause):
            judged(target, head, PROMPT, Exact())
    with pytest.raises(ValueError, match="at most 4 tokens"):
        judged(model, MedusaHead.from_pretrained(save_medusa(tmp_path / "m")), PROMPT, Exact(), num_assistant_tokens=5)


@pytest.mark.parametrize(
    ("layer", "flags"),
    [
        ({"model_type": "llama"}, {}),
        ({"model_type": "llama", "num_hidden_layers": 2}, {"norm_before_residual": True, "norm_before_fc": True}),
        ({"model_type": "qwen3"}, {"fc_norm": True, "norm_output": True}),
    ],
)
def test_eagle3_agrees_with_the_speculators_package(model, tmp_path, layer, flags):
    eagle3 = pytest.importorskip("speculators.models.eagle3")
    settings = EAGLE_LAYOUTS["speculators"] | {"norm_before_residual": False} | flags
    settings["transformer_layer_config"] = settings["transformer_layer_config"] | {"head_dim": 8} | layer
    config = eagle3.Eagle3SpeculatorConfig(**settings)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = eagle3.Eagle3DraftModel(config).eval()
    torch.manual_seed(0)
    for weight in theirs.parameters():
        weight.data = torch.randn_like(weight) / 3 + (weight.ndim == 1)
    theirs.load_vocab_mappings(*(eagle_weights("speculators")[name] for name in ("t2d", "d2t")))
    config.save_pretrained(tmp_path)
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    with recorded() as rounds:
        judged(model, EagleHead.from_pretrained(tmp_path), PROMPT, num_assistant_tokens=3, max_new_tokens=4, **KEEP_ALL)
    [(_, draft)] = rounds

    # It trains on every position at once, with the true tokens after each. Ours stand in for those.
    text, logits = [*PROMPT, *draft.tokens[0].tolist()], []
    states = hidden_states(model, text[:-1])
    tapped = torch.cat([states[each] for each in settings["eagle_aux_hidden_state_layer_ids"]], -1)
    theirs.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0, len(PROMPT) - 2]))
    ids = torch.tensor([text[1:]])
    with torch.compiler.set_stance("force_eager"):
        theirs(tapped[None], ids, torch.zeros_like(ids), ttt_steps=3)
    torch.testing.assert_close(draft.logits[0][:, theirs.t2d], torch.stack(logits), atol=1e-4, rtol=0)
