"""Tiny random models whose draft agrees with the target often, but not always."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from judge_generate import Judge, JudgeConfig
from judge_generate.feature_names import FEATURES
from judge_generate.judge.identity import ModelIdentity

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 48
EOS = 1
LLAMA_LIKE = dict(
    hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
)
LINEAR_ATTENTION = dict(
    linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2
)
ARCHITECTURES = {
    "llama": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE,
    "qwen3": LLAMA_LIKE | dict(head_dim=8),
    "mistral": LLAMA_LIKE | dict(sliding_window=6),
    "gemma3_text": LLAMA_LIKE | dict(head_dim=8, sliding_window=6, layer_types=["sliding_attention", "full_attention"]),
    "gemma4_text": LLAMA_LIKE
    | dict(head_dim=8, global_head_dim=8, sliding_window=6, hidden_size_per_layer_input=0, vocab_size_per_layer_input=0)
    | dict(num_hidden_layers=4, num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2),
    "mixtral": LLAMA_LIKE | dict(num_local_experts=4),
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4, n_positions=64),
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4),
    "qwen3_5_text": LLAMA_LIKE
    | LINEAR_ATTENTION
    | dict(head_dim=8, layer_types=["linear_attention", "full_attention"]),
    "lfm2": LLAMA_LIKE | dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "mamba2": dict(
        hidden_size=32, num_hidden_layers=2, num_heads=4, head_dim=16, state_size=8, n_groups=1, chunk_size=8
    ),
    "bamba": LLAMA_LIKE | dict(attn_layer_indices=[1], mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8),
    "falcon_h1": LLAMA_LIKE | dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8),
}


def tiny_model(architecture="llama", seed=0, **overrides):
    settings = dict(vocab_size=VOCAB, bos_token_id=None, eos_token_id=None, pad_token_id=None, initializer_range=0.25)
    settings |= dict(tie_word_embeddings=False) | ARCHITECTURES.get(architecture, {}) | overrides
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).eval()


def perturbed(model, noise=0.015):
    other = copy.deepcopy(model)
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in other.parameters():
            weight += noise * torch.randn_like(weight)
    return other


def tiny_pair(architecture="llama", seed=0, **overrides):
    model = tiny_model(architecture, seed, **overrides)
    return model, perturbed(model)


def tiny_tokenizer(eos_token=None):
    """Token `i` is the word `i`."""
    names = {EOS: eos_token} if eos_token else {}
    words = Tokenizer(models.WordLevel({names.get(i, str(i)): i for i in range(VOCAB)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=eos_token)


def character_tokenizer():
    letters = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuvwxyz0123456789-+*/=.,:;!"]
    characters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    characters.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<eos>", pad_token="<pad>")


def random_prompt(seed, length=None):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCAB, (length or 1 + seed % 9,), generator=generator).tolist()


def left_padded(prompts, device="cpu"):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return dict(input_ids=ids, attention_mask=(ids != 0).long())


def greedy(model, tokens, max_length):
    """Plain `generate`."""
    if len(tokens) >= max_length:
        return list(tokens)
    ids = torch.tensor([tokens], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_length=max_length)[0].tolist()


@torch.no_grad()
def uncached(model, tokens):
    """Logits and final hidden states from one pass without a cache."""
    output = model(torch.tensor([tokens], device=model.device), use_cache=False, output_hidden_states=True)
    return output.logits[0], output.hidden_states[-1][0]


def random_judge(model, draft, features=FEATURES, threshold=0.5, **fields):
    config = JudgeConfig(ModelIdentity.of(model), ModelIdentity.of(draft), list(features), threshold, **fields)
    generator = torch.Generator().manual_seed(0)
    mean, weight = torch.randn(2, config.width, generator=generator) / 4
    scale = 1 + torch.rand(config.width, generator=generator)
    return Judge(config, {"mean": mean, "scale": scale, "weight": weight, "bias": torch.tensor(0.1)})


def judged(model, draft, prompt, judge, **arguments):
    ids = torch.tensor([prompt], device="cpu" if model.device.type == "meta" else model.device)
    return model.generate(ids, assistant_model=draft, judge=judge, return_dict_in_generate=True, **arguments)
