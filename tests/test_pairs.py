"""Models as people have them."""

import copy

import pytest
import torch
from test_contract import PROMPTS
from tiny import (
    VOCAB,
    character_tokenizer,
    judged,
    left_padded,
    perturbed,
    random_judge,
    tiny_model,
    tiny_pair,
    tiny_tokenizer,
)
from tokenizers import Tokenizer, models
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedTokenizerFast, TorchAoConfig, pipeline

import judge_generate
from judge_generate import Divergence, Exact

BATCH = left_padded(PROMPTS)


def check_lossless(model, draft, **arguments):
    call = BATCH | dict(max_new_tokens=24)
    output = model.generate(**call, assistant_model=draft, judge=Exact(), return_dict_in_generate=True, **arguments)
    assert torch.equal(output.sequences, model.generate(**call))
    assert output.judge_stats.accepted > 0
    return output


@pytest.mark.parametrize("sizes", [(VOCAB + 8, VOCAB), (VOCAB, VOCAB + 8)])
def test_differently_padded_vocabularies(sizes):
    model, draft = tiny_pair(vocab_size=VOCAB + 8)
    for each, size in zip((model, draft), sizes, strict=True):
        each.resize_token_embeddings(size)
    sequences = check_lossless(model, draft, tokenizer=tiny_tokenizer(), assistant_tokenizer=tiny_tokenizer()).sequences
    assert (sequences.max() >= VOCAB) == (sizes[0] > VOCAB)
    torch.manual_seed(0)
    call = dict(judge=Divergence(3), do_sample=True, max_new_tokens=24, return_dict_in_generate=True)
    output = model.generate(**BATCH, assistant_model=draft, **call)
    assert output.judge_stats.judged > 0 and output.sequences.max() < sizes[0]


def test_another_tokenizer_is_refused_by_name(pair):
    backwards = Tokenizer(models.WordLevel({str(i): VOCAB - 1 - i for i in range(VOCAB)}, unk_token="0"))
    tokenizers = dict(
        tokenizer=tiny_tokenizer(), assistant_tokenizer=PreTrainedTokenizerFast(tokenizer_object=backwards)
    )
    with pytest.raises(ValueError, match=r"`assistant_tokenizer`\) numbers its tokens differently"):
        check_lossless(*pair, **tokenizers)


def test_an_assistant_tokenizer_is_accepted_for_a_target_saved_without_one(tmp_path):
    model, draft = tiny_pair("qwen2")
    model.save_pretrained(tmp_path)
    check_lossless(type(model).from_pretrained(tmp_path), draft, assistant_tokenizer=tiny_tokenizer())


def test_other_dtypes(pair):
    check_lossless(pair[0], copy.deepcopy(pair[1]).bfloat16())
    check_lossless(copy.deepcopy(pair[0]).double(), pair[1])


def test_an_offloaded_target(pair, tmp_path):
    pair[0].save_pretrained(tmp_path)
    placement = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    loading = dict(device_map=placement | {"model.layers": "disk"}, offload_folder=tmp_path / "offload")
    check_lossless(type(pair[0]).from_pretrained(tmp_path, **loading), pair[1])


def test_a_row_outlives_a_shorter_draft_while_the_others_go_on_drafting():
    model = tiny_model("gpt2")
    draft = tiny_model("gpt2", n_positions=20)
    draft.load_state_dict(model.state_dict() | {"transformer.wpe.weight": model.transformer.wpe.weight[:20]})
    longest, shortest, _ = check_lossless(model, draft, num_assistant_tokens=3).judge_stats.rows
    assert (longest.accepted, shortest.accepted) == (9, 15)


def test_peft():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], r=2, init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config).eval()
    adapted = check_lossless(model, perturbed(model)).sequences
    function = judge_generate.generate(model, **BATCH, assistant_model=tiny_model(), judge=Exact(), max_new_tokens=24)
    assert torch.equal(function, adapted)
    with model.disable_adapter():
        assert not torch.equal(check_lossless(model, tiny_model()).sequences, adapted)
    tuned = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="learns a prompt"):
        check_lossless(tuned, tiny_model())


def test_the_pipeline():
    model, draft = tiny_pair()
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = "0", "left"
    texts = [" ".join(map(str, prompt)) for prompt in PROMPTS]
    passes = []
    draft.register_forward_hook(lambda *_: passes.append(1))
    loading = dict(task="text-generation", model=model, tokenizer=tokenizer, device="cpu")
    call = dict(max_new_tokens=12, do_sample=False, batch_size=2)
    expected = pipeline(**loading)(texts, **call)
    assert pipeline(**loading)(texts, assistant_model=draft, judge=Exact(), **call) == expected
    assert pipeline(**loading, assistant_model=draft, judge=Exact())(texts, **call) == expected
    assert passes


def test_the_callers_models_and_configs_are_left_as_they_were(pair):
    config = GenerationConfig(do_sample=True, top_p=0.9, max_new_tokens=8, repetition_penalty=1.1, stop_strings=["3"])

    def state():
        configs = [config, *(each.config for each in pair), *(each.generation_config for each in pair)]
        modules = [(set(vars(each)), each.training) for model in pair for each in model.modules()]
        return [copy.deepcopy(vars(each)) for each in configs], modules, [each.clone() for each in BATCH.values()]

    *before, inputs = state()
    call = dict(generation_config=config, tokenizer=character_tokenizer(), assistant_model=pair[1], judge=Divergence(1))
    pair[0].generate(**BATCH, **call)
    assert list(state()[:2]) == before
    assert all(map(torch.equal, inputs, BATCH.values()))


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_a_quantised_target_takes_the_judge_of_its_16_bit_self(library, tmp_path):
    pytest.importorskip(library)
    if library == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        quantisation = TorchAoConfig(Int8WeightOnlyConfig())
    else:
        quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    original, draft = tiny_pair(hidden_size=64)
    original.save_pretrained(tmp_path)
    model = type(original).from_pretrained(tmp_path, quantization_config=quantisation, device_map="cpu")
    check_lossless(judge_generate.optimize(model), draft)
    judge = random_judge(original, draft, threshold=0.9)
    assert judged(model, draft, PROMPTS[0], judge, max_new_tokens=24).judge_stats.judged
