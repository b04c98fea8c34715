import copy
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import judge_decoding
from recording import KEEP_ALL
from test_drafters import DRAFTERS, make_pair
from tiny import ARCHITECTURES, greedy, judged, left_padded, random_judge, random_prompt, tiny_pair, uncached

from judge_generate import Exact, JudgeCandidateGenerator, optimize
from judge_generate.acceptance.judged import JudgeRule
from judge_generate.decoding.loop import Decoder
from judge_generate.decoding.rows import Row
from judge_generate.runtime.cuda_runner import CAPTURES_ATTRIBUTE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
PROMPT = random_prompt(4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_lossless_equals_plain_generate(architecture):
    model, draft = tiny_pair(architecture)
    model, draft = optimize(model.cuda()), optimize(draft.cuda(), role="draft")
    assert judged(model, draft, PROMPT, Exact(), max_length=45).sequences[0].tolist() == greedy(model, PROMPT, 45)


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_judged_decoding_equals_its_slow_restatement(devices):
    pair = [optimize(model.to(device)) for model, device in zip(tiny_pair(), devices, strict=True)]
    judge = random_judge(*pair)
    output = judged(*pair, PROMPT, judge, max_new_tokens=30, num_assistant_tokens=4)
    expected = judge_decoding(*pair, judge, PROMPT, 30, 4)
    assert output.sequences[0].tolist() == expected[0]
    assert output.judge_stats.judged == len(expected[1]) > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_rows_differ_from_the_targets_choice_only_at_near_ties(dtype):
    model, draft = (optimize(each.to("cuda", dtype)) for each in tiny_pair())
    rows = [Row(random_prompt(seed), 40) for seed in range(5)]
    Decoder(model, JudgeCandidateGenerator(draft, slots=3), ()).decode(rows)
    for row in rows:
        logits = uncached(model, row.tokens)[0][row.prompt_length - 1 : -1].float()
        assert (logits.amax(-1) - logits[range(len(logits)), row.response]).max() < 0.2


def test_a_batch_that_thins_out_needs_few_graphs_and_leaves_a_sound_cache():
    model, draft = (optimize(each.cuda()) for each in tiny_pair())
    batch = left_padded([random_prompt(seed) for seed in range(7)], "cuda")
    call = dict(max_new_tokens=40, eos_token_id=[5, 9], pad_token_id=0, return_dict_in_generate=True, **batch)
    expected, output = model.generate(**call), model.generate(**call, assistant_model=draft, judge=Exact())
    assert torch.equal(output.sequences, expected.sequences)
    assert len({row.new_tokens for row in output.judge_stats.rows}) > 1
    (workspace,) = getattr(model, CAPTURES_ATTRIBUTE).idle
    assert {shape[0] for shape in workspace.captures} <= {1, 2, 4, 7}
    for ours, theirs in zip(output.cache.layers, expected.cache.layers, strict=True):
        torch.testing.assert_close(ours.keys[:, :, 8:], theirs.keys[:, :, 8:], atol=1e-3, rtol=0)


def replayed_graphs(model):
    (workspace,) = getattr(model, CAPTURES_ATTRIBUTE).idle
    return {capture.replay[0] for capture in workspace.captures.values() if capture.replay}


def test_graphs_are_reused_until_the_model_changes():
    model, draft = (optimize(each.cuda()) for each in tiny_pair())

    def check():
        assert judged(model, draft, PROMPT, Exact(), max_length=45).sequences[0].tolist() == greedy(model, PROMPT, 45)
        return replayed_graphs(model)

    with torch.inference_mode():
        first = check()
    assert first and first <= check()
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    assert first.isdisjoint(check())
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
    check()
    model = copy.deepcopy(model)
    check()


def test_graphs_follow_the_cache_as_it_grows():
    model, draft = (optimize(each.cuda()) for each in tiny_pair())
    for size in (5, 21, 19, 99, 70, 120, 490, 1000, 5):
        prompt, end = random_prompt(size, size), size + 40
        assert judged(model, draft, prompt, Exact(), max_length=end).sequences[0].tolist() == greedy(model, prompt, end)


def test_two_threads_share_captured_models():
    model, draft = (optimize(each.cuda()) for each in tiny_pair())
    prompts = [random_prompt(seed) for seed in range(8)]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda prompt: judged(model, draft, prompt, Exact(), max_length=40), prompts))
    assert [output.sequences[0].tolist() for output in outputs] == [greedy(model, prompt, 40) for prompt in prompts]


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_drafter_is_lossless_and_can_be_judged(name, tmp_path):
    model, drafting = make_pair(name, tmp_path)
    optimize(model.cuda())
    if drafting.assistant_model is not None:
        drafting.assistant_model.cuda()
    prompt = PROMPT * 2
    assert judged(model, drafting, prompt, Exact(), max_length=60).sequences[0].tolist() == greedy(model, prompt, 60)
    assert judged(model, drafting, prompt, max_length=60, **KEEP_ALL).judge_stats.judged


def test_the_host_waits_for_the_device_once_a_round():
    model, draft = (optimize(each.cuda()) for each in tiny_pair())
    rule = JudgeRule(random_judge(model, draft).cuda())
    for mode in ("default", "default", "warn"):  # the first two capture the graphs
        row, decoder = Row(PROMPT, 60, rule.threshold), Decoder(model, JudgeCandidateGenerator(draft), (), [rule], 4)
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(mode)
            try:
                decoder.decode([row])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        del decoder
        gc.collect()  # hands its graphs back to the models
    assert 0 < len(waits) <= len(row.rounds) + 2


def compiling_pair(architecture="llama", dtype=torch.float32):
    return [optimize(each.to("cuda", dtype), compile=True) for each in tiny_pair(architecture)]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma3_text", "gpt2"])
def test_compiled_layers_are_lossless_alone_and_in_a_batch(architecture):
    model, draft = compiling_pair(architecture)
    for prompts in ([PROMPT], [random_prompt(seed) for seed in range(3)], [random_prompt(1, 20)]):
        call = dict(max_new_tokens=30, pad_token_id=0, **left_padded(prompts, "cuda"))
        assert torch.equal(model.generate(**call, assistant_model=draft, judge=Exact()), model.generate(**call))
    assert getattr(model, CAPTURES_ATTRIBUTE).compiles and replayed_graphs(model)


def test_optimizing_again_moves_no_weights():
    model, _ = compiling_pair()
    places = [weight.data_ptr() for weight in model.parameters()]
    assert [weight.data_ptr() for weight in optimize(model, compile=True).parameters()] == places


def test_compiled_layers_round_alike_from_the_first_request_on():
    model, draft = compiling_pair(dtype=torch.bfloat16)
    call = dict(max_new_tokens=30, num_assistant_tokens=4, output_logits=True)
    first, *later = (torch.cat(judged(model, draft, PROMPT, Exact(), **call).logits) for _ in range(3))
    assert all(torch.equal(first, each) for each in later)
    assert getattr(model, CAPTURES_ATTRIBUTE).compiles
