"""Random checkpoints in each published layout, and slow restatements that read their tensors directly."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny import ARCHITECTURES, LLAMA_LIKE, VOCAB, tiny_model
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

HIDDEN, LAYERS, SCORED = 32, 8, 20
LAYER = LLAMA_LIKE | dict(vocab_size=VOCAB, num_hidden_layers=1, rms_norm_eps=1e-5, rope_theta=500.0)
EAGLE_LAYOUTS = {
    "eagle2": LAYER | dict(model_type="llama", num_hidden_layers=2),
    "eagle2 for qwen2": LAYER | dict(model_type="qwen2", qkv_bias=True, bias=False),
    "eagle3": LAYER | dict(model_type="llama", draft_vocab_size=SCORED),
    "speculators": dict(
        speculators_model_type="eagle3",
        transformer_layer_config=LAYER | dict(model_type="llama"),
        draft_vocab_size=SCORED,
        norm_before_residual=True,
        eagle_aux_hidden_state_layer_ids=[1, 3, 6],
    ),
}


def deep_model(architecture="llama", **overrides):
    return tiny_model(architecture, num_hidden_layers=LAYERS, **overrides)


def _random(shapes):
    generator = torch.Generator().manual_seed(3)
    return {name: torch.randn(shape, generator=generator) / 3 + ("norm" in name) for name, shape in shapes.items()}


def eagle_weights(layout):
    is_third, shapes = not layout.startswith("eagle2"), {}
    for number in range(EAGLE_LAYOUTS[layout].get("num_hidden_layers", 1)):
        read = HIDDEN * (1 + is_third)
        layer = {"self_attn.q_proj": (HIDDEN, read), "self_attn.k_proj": (16, read), "self_attn.v_proj": (16, read)}
        biases = {f"{name}.bias": shape[:1] for name, shape in layer.items() if "qwen2" in layout}
        layer |= {"self_attn.o_proj": (HIDDEN, HIDDEN), "mlp.down_proj": (HIDDEN, 64), "mlp.up_proj": (64, HIDDEN)}
        layer |= {"mlp.gate_proj": (64, HIDDEN), "post_attention_layernorm": (HIDDEN,)}
        layer |= dict.fromkeys(["input_layernorm"] * (is_third or number) + ["hidden_norm"] * is_third, (HIDDEN,))
        prefix = "midlayer" if layout == "eagle3" else f"layers.{number}"
        named = {f"{name}.weight": shape for name, shape in layer.items()} | biases
        shapes |= {f"{prefix}.{name}": shape for name, shape in named.items()}
    shapes["fc.weight"] = HIDDEN, HIDDEN * (2 + is_third)
    if layout == "eagle2":
        shapes["fc.bias"] = (HIDDEN,)
    if layout != "eagle3":
        shapes["embed_tokens.weight"] = VOCAB, HIDDEN
    if not is_third:
        return _random(shapes)
    offsets = torch.arange(SCORED) + 3
    is_scored = torch.isin(torch.arange(VOCAB), torch.arange(SCORED) + offsets)
    shapes |= {"norm.weight": (HIDDEN,), "lm_head.weight": (SCORED, HIDDEN)}
    return _random(shapes) | {"d2t": offsets, "t2d": is_scored}


def medusa_weights(has_output=True):
    block = {"0.linear.weight": (HIDDEN, HIDDEN), "0.linear.bias": (HIDDEN,)}
    head = block | ({"1.weight": (VOCAB, HIDDEN)} if has_output else {})
    return _random({f"{number}.{name}": shape for number in range(4) for name, shape in head.items()})


def save(folder, settings, weights, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    (save_file if name.endswith("safetensors") else torch.save)(weights, folder / name)
    return folder


def save_eagle(folder, layout):
    name = "model.safetensors" if layout == "speculators" else "pytorch_model.bin"
    return save(folder, EAGLE_LAYOUTS[layout], eagle_weights(layout), name)


def save_medusa(folder, has_output=True):
    name = "medusa_lm_head.pt" if has_output else "medusa_lm_head.safetensors"
    return save(folder, {"medusa_num_heads": 2, "medusa_num_layers": 1}, medusa_weights(has_output), name)


def mtp_model(folder):
    """A target whose checkpoint has a multi-token-prediction layer."""
    experts = dict(num_experts=2, num_experts_per_tok=1, moe_intermediate_size=16, head_dim=8, num_mtp_layers=1)
    model = tiny_model("mellum", **LLAMA_LIKE | experts, layer_types=["sliding_attention", "full_attention"])
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    last = "model.layers.1."
    layer = {name.replace(last, "mtp.layers.0."): each.clone() for name, each in stored.items() if last in name}
    norms = {f"mtp.{name}.weight": (HIDDEN,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    extra = _random(norms | {"mtp.fc.weight": (HIDDEN, 2 * HIDDEN)})
    save_file(stored | layer | extra, folder / "model.safetensors", {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(folder)


def dflash_model():
    settings = dict(head_dim=8, block_size=4, mask_token_id=0, target_layer_ids=[0, 4], sliding_window=12)
    tokens = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None, initializer_range=0.25)
    torch.manual_seed(0)
    return AutoModel.from_config(
        AutoConfig.for_model("muse_glimmer_assistant", **LLAMA_LIKE | settings | tokens)
    ).eval()


def gemma_assistant():
    layers = ARCHITECTURES["gemma4_text"] | dict(vocab_size=VOCAB, num_kv_shared_layers=4, initializer_range=0.25)
    config = AutoConfig.for_model("gemma4_assistant", text_config=layers, backbone_hidden_size=HIDDEN)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for weight in (model.pre_projection.weight, model.post_projection.weight):
        weight.data *= 20
    return model


@torch.no_grad()
def hidden_states(model, tokens):
    return [each[0] for each in model(torch.tensor([tokens]), use_cache=False, output_hidden_states=True).hidden_states]


@torch.no_grad()
def eagle_probs(layout, model, tokens, path):
    """For the token after `tokens + path`, where the target has read `tokens` but for the last."""
    weights = {name.replace("midlayer", "layers.0"): each for name, each in eagle_weights(layout).items()}
    settings, is_third = EAGLE_LAYOUTS[layout], "d2t" in weights

    def apply(name, inputs):
        return linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, inputs):
        return rms_norm(inputs, [HIDDEN], weights[f"{name}.weight"], 1e-5) if f"{name}.weight" in weights else inputs

    def attend(layer, inputs):
        q, k, v = (
            apply(f"{layer}.self_attn.{each}_proj", inputs).unflatten(1, (-1, 8)).transpose(0, 1) for each in "qkv"
        )
        turns = torch.polar(torch.ones(1), torch.arange(len(inputs))[:, None] * 500.0 ** -(torch.arange(4) / 4))
        q, k = (torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turns).flatten(-2) for each in (q, k))
        heads = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return apply(f"{layer}.self_attn.o_proj", heads.transpose(0, 1).flatten(1))

    def last_state(states, text):
        embedded = weights.get("embed_tokens.weight", model.get_input_embeddings().weight)[text]
        if is_third:
            normed = norm("layers.0.hidden_norm", states)
            inputs = torch.cat([norm("layers.0.input_layernorm", embedded), normed], -1)
            hidden = normed if settings.get("norm_before_residual") else states
        else:
            hidden = apply("fc", torch.cat([embedded, states], -1))
        for layer in map("layers.{}".format, range(settings.get("num_hidden_layers", 1))):
            hidden = hidden + attend(layer, inputs if is_third else norm(f"{layer}.input_layernorm", hidden))
            inner = norm(f"{layer}.post_attention_layernorm", hidden)
            gated = silu(apply(f"{layer}.mlp.gate_proj", inner)) * apply(f"{layer}.mlp.up_proj", inner)
            hidden = hidden + apply(f"{layer}.mlp.down_proj", gated)
        return hidden[-1:]

    layers = hidden_states(model, tokens[:-1])
    taps = settings.get("eagle_aux_hidden_state_layer_ids", [2, LAYERS // 2, LAYERS - 3])
    states = apply("fc", torch.cat([layers[each] for each in taps], -1)) if is_third else layers[-1]
    for depth in range(len(path) + 1):
        states = torch.cat([states, last_state(states, tokens[1:] + path[:depth])])
    if not is_third:
        return model.lm_head(states[-1]).softmax(-1)
    probs = torch.zeros(VOCAB)
    probs[weights["t2d"]] = apply("lm_head", norm("norm", states[-1])).softmax(-1)
    return probs


@torch.no_grad()
def medusa_probs(has_output, model, tokens, path):
    weights, state, head = medusa_weights(has_output), hidden_states(model, tokens[:-1])[-1][-1], len(path)
    state = state + silu(linear(state, weights[f"{head}.0.linear.weight"], weights[f"{head}.0.linear.bias"]))
    return linear(state, weights.get(f"{head}.1.weight", model.lm_head.weight)).softmax(-1)
