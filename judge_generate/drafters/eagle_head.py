"""EAGLE's network: a decoder layer or a few, which read the target's state at one token together with the next token.

EAGLE-1 and 2 (arXiv 2401.15077, 2406.16858) read its final state. EAGLE-3 (arXiv 2503.01840) reads three inner ones,
and has an output layer of its own for the commonest tokens.
"""

import re
from collections.abc import Collection
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from .. import compat
from ..compat import CausalLM
from .base import Drafter
from .eagle import EagleDrafter
from .heads import Head, Weights

LAYERS = "network.model.layers."
TAPS = "eagle_aux_hidden_state_layer_ids"
# The authors' code reads only these, whatever `model_type` says.
LAYER_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)
UNUSED = re.compile(r"t2d|verifier_.*|.*rotary_emb\.inv_freq")


class FusingLayer(nn.Module):
    """EAGLE-3's first layer. Attention reads a token and a state side by side, and only the state is carried on."""

    def __init__(self, layer: Any, norms_residual: bool) -> None:
        super().__init__()
        self.self_attn, self.mlp = layer.self_attn, layer.mlp
        self.input_layernorm, self.post_attention_layernorm = layer.input_layernorm, layer.post_attention_layernorm
        norm = layer.input_layernorm
        self.hidden_norm = type(norm)(len(norm.weight), eps=layer.self_attn.config.rms_norm_eps)
        self.norms_residual = norms_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self.self_attn, name)
            setattr(
                self.self_attn, name, nn.Linear(2 * narrow.in_features, narrow.out_features, narrow.bias is not None)
            )

    def forward(self, hidden_states: Tensor, **inputs: Any) -> Tensor:
        token, state = hidden_states.chunk(2, dim=-1)
        normed = self.hidden_norm(state)
        attended, _ = self.self_attn(torch.cat([self.input_layernorm(token), normed], dim=-1), **inputs)
        state = (normed if self.norms_residual else state) + attended
        return state + self.mlp(self.post_attention_layernorm(state))


class EagleHead(Head):
    """`settings` is a checkpoint's config, and `parts` the names of its weights, which tell the rest of its shape."""

    kind = "eagle"
    d2t: Tensor | None

    def __init__(self, settings: dict[str, Any], parts: Collection[str] = ()) -> None:
        super().__init__(settings)
        config = _layer_config(settings, parts)
        hidden, self.vocab_size = config.hidden_size, config.vocab_size
        self.target_hidden_size = settings.get("target_hidden_size") or hidden
        self.is_third = "layers.0.hidden_norm.weight" in parts

        # transformers builds the layers, masks and rotary embedding. The vocabulary is dealt with here.
        config.vocab_size, config.pad_token_id = 1, None
        self.network: Any = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
        decoder, norm_class = self.network.model, type(self.network.model.norm)
        decoder.norm = decoder.embed_tokens = self.network.lm_head = nn.Identity()

        def norm(size: int, is_wanted: Any = True) -> nn.Module:
            return norm_class(size, eps=config.rms_norm_eps) if is_wanted else nn.Identity()

        self.embed_tokens = nn.Embedding(self.vocab_size, hidden) if "embed_tokens.weight" in parts else None
        scored = settings.get("draft_vocab_size") or self.vocab_size
        needs_own_output = scored != self.vocab_size or hidden != self.target_hidden_size
        self.lm_head = nn.Linear(hidden, scored, bias=False) if needs_own_output or "lm_head.weight" in parts else None
        self.register_buffer("d2t", torch.zeros(scored, dtype=torch.long) if scored != self.vocab_size else None)
        self.norm = norm(hidden, self.is_third)
        if self.is_third:
            taps = len(settings.get(TAPS) or range(3))
            decoder.layers[0] = FusingLayer(decoder.layers[0], bool(settings.get("norm_before_residual")))
            self.input_norm = norm(taps * self.target_hidden_size, settings.get("norm_before_fc"))
            self.fc_norm = nn.ModuleList(norm(self.target_hidden_size, settings.get("fc_norm")) for _ in range(taps))
            self.fc = nn.Linear(taps * self.target_hidden_size, hidden, bias=False)
        else:
            decoder.layers[0].input_layernorm = nn.Identity()
            self.fc = nn.Linear(2 * hidden, hidden, bias="fc.bias" in parts)

    def taps(self, model: CausalLM) -> list[int]:
        layers = compat.text_config(model).num_hidden_layers
        if not self.is_third:
            return [layers]
        taps = self.settings.get(TAPS) or sorted([2, layers // 2, layers - 3])
        if not all(0 <= each < layers for each in taps):
            raise ValueError(
                f"This head reads the inputs of the layers {taps}, and the target has {layers}. Use the head that was "
                "trained for your model."
            )
        return taps

    def check_target(self, model: CausalLM) -> None:
        super().check_target(model)
        self.taps(model)

    def drafter(self, model: CausalLM, slots: int) -> Drafter:
        return EagleDrafter(self, self.taps(model), slots)

    def from_target(self, tapped: Tensor) -> Tensor:
        """The target's states, in the form of the head's own."""
        tapped = tapped.to(self.anchor)
        if not self.is_third:
            return tapped
        parts = self.input_norm(tapped).chunk(len(self.fc_norm), dim=-1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=-1))

    def forward(self, embedded: Tensor, states: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        """From tokens and the states before them: the states to go on from, and those for the output layer."""
        both = torch.cat([embedded.to(states), states], dim=-1)
        hidden = self.network.model(inputs_embeds=both if self.is_third else self.fc(both), **inputs).last_hidden_state
        normed = self.norm(hidden)
        return normed if self.settings.get("norm_output") else hidden, normed

    @classmethod
    def _from_checkpoint(cls, settings: dict[str, Any], weights: Weights) -> Self:
        if TAPS in (settings.get("eagle_config") or {}) and TAPS not in settings:
            raise ValueError(
                f"This head names the target's layers in `eagle_config`, which engines count differently. Pass `{TAPS}`"
                " to `from_pretrained`, with the layers whose inputs it reads."
            )
        weights = {re.sub(r"^midlayer\.", "layers.0.", name): each for name, each in weights.items()}
        with torch.device("meta"):
            head = cls(settings, weights)
        decoder = head.network.model
        decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)  # no checkpoint has its frequencies
        own = {re.sub(r"^layers\.", LAYERS, name): each for name, each in weights.items() if not UNUSED.fullmatch(name)}
        if head.d2t is None:
            own.pop("d2t", None)
        head.load_state_dict(own, assign=True)
        return head

    def _checkpoint(self) -> Weights:
        is_original = self.is_third and "transformer_layer_config" not in self.settings
        names = (f"{LAYERS}0.", "midlayer.") if is_original else (LAYERS, "layers.")
        return {name.replace(*names): each for name, each in self.state_dict().items()}

    @classmethod
    def _overridable(cls) -> set[str]:
        return {TAPS}


def _layer_config(settings: dict[str, Any], parts: Collection[str]) -> Any:
    if "transformer_layer_config" in settings:
        fields = {"model_type": "qwen3"} | settings["transformer_layer_config"]
    else:
        fields = {name: settings[name] for name in LAYER_SETTINGS if settings.get(name) is not None}
        has_norm, has_bias = (f"layers.0.self_attn.{name}" in parts for name in ("q_norm.weight", "q_proj.bias"))
        fields["model_type"] = "qwen3" if has_norm else "qwen2" if has_bias else "llama"
        fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
        fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    rope = fields | (fields.get("rope_parameters") or {})
    if fields["model_type"] not in ("llama", "qwen2", "qwen3") or rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError(
            "EagleHead reads only Llama and Qwen layers with whole rotary embeddings. Use another drafter."
        )
    return AutoConfig.for_model(**fields | {"tie_word_embeddings": False})
