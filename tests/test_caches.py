"""A caller's cache, and the one that is returned."""

import copy
import pickle

import pytest
import torch
from test_contract import ENDS, PROMPTS, pair_of
from tiny import DEVICE, left_padded
from transformers import DynamicCache, StaticCache

from judge_generate import Exact

KINDS_OF_CACHE = ["llama", "gemma3_text", "qwen3_5_text", "lfm2", "mamba2", "falcon_h1"]


def chat(model, cache, speculation, prompts, only_new=False, next_turn=((7, 8, 9),), **arguments):
    """Three turns, of which the last is plain."""
    ids, mask = left_padded(prompts, DEVICE).values()
    for extra in (speculation, speculation, {}):
        cached = int(cache.get_seq_length()) if only_new else 0
        call = dict(attention_mask=mask, cache=cache, max_new_tokens=8, disable_compile=True)
        new = model.generate(ids[:, cached:], **call, **extra, **arguments)[:, ids.shape[1] - cached :]
        assert cache is None or cache.get_seq_length() == ids.shape[1] + new.shape[1] - 1
        turn = ids.new_tensor(next_turn).expand(len(ids), -1)
        ids, mask = torch.cat([ids, new, turn], 1), torch.cat([mask, torch.ones_like(new), (turn != 0).long()], 1)
    return ids.tolist()


def lossless(draft):
    return dict(assistant_model=draft, judge=Exact(), num_assistant_tokens=3)


@pytest.mark.parametrize(("rows", "only_new"), [(1, False), (1, True), (3, False), (3, True)])
@pytest.mark.parametrize("architecture", KINDS_OF_CACHE)
def test_a_callers_cache_lasts_over_several_turns(architecture, rows, only_new):
    model, draft = pair_of(architecture, optimized=rows == 1)
    ours = chat(model, DynamicCache(config=model.config), lossless(draft), PROMPTS[:rows], only_new, **ENDS)
    assert ours == chat(model, None, {}, PROMPTS[:rows], **ENDS)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_a_callers_static_cache(architecture):
    model, draft = pair_of(architecture)
    ours = chat(model, StaticCache(model.config, 48), lossless(draft), PROMPTS, **ENDS)
    assert ours == chat(model, None, {}, PROMPTS, **ENDS)


def test_padding_between_turns():
    turn = dict(next_turn=[[0, 0, 7], [7, 8, 9], [0, 8, 9]])
    model, draft = pair_of()
    assert chat(model, DynamicCache(), lossless(draft), PROMPTS, **turn) == chat(model, None, {}, PROMPTS, **turn)
    for architecture in ("gemma3_text", "lfm2"):
        model, draft = pair_of(architecture)
        with pytest.raises(ValueError, match="padding between tokens in `attention_mask`"):
            chat(model, None, lossless(draft), PROMPTS, **turn)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("architecture", KINDS_OF_CACHE)
def test_plain_generate_goes_on_from_the_returned_cache_and_its_copies(architecture, rows):
    model, draft = pair_of(architecture)
    inputs = left_padded(PROMPTS[:rows], DEVICE)
    output = model.generate(**inputs, max_new_tokens=12, return_dict_in_generate=True, **ENDS, **lossless(draft))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, output.sequences.shape[1] - 9), value=1)
    call = dict(input_ids=output.sequences, attention_mask=mask, max_new_tokens=6)
    expected = model.generate(**call)
    for cache in (copy.deepcopy(output.cache), pickle.loads(pickle.dumps(output.cache)), output.cache):
        assert torch.equal(model.generate(**call, cache=cache), expected)


def test_cached_tokens_are_not_read_again():
    model, draft = (copy.deepcopy(each) for each in pair_of("lfm2"))
    call = dict(max_new_tokens=9, return_dict_in_generate=True, **lossless(draft))
    first = model.generate(**left_padded(PROMPTS[:1], DEVICE), **call)
    widths = []
    model.register_forward_pre_hook(lambda _, __, kw: widths.append(kw["input_ids"].shape[1]), with_kwargs=True)
    second = model.generate(first.sequences, past_key_values=first.cache, **call)
    assert second.cache is first.cache
    assert sum(widths) == second.judge_stats.rounds + second.judge_stats.drafted


def test_a_cache_that_does_not_fit_is_refused_and_left_alone():
    model, draft = pair_of()
    ids, cache = left_padded(PROMPTS[:1], DEVICE)["input_ids"], DynamicCache()
    with torch.no_grad():
        model(ids, cache=cache)
    longer = torch.cat([ids, ids], 1)
    for inputs, cause in [(ids, "do not fit"), (ids[:, :2], "do not fit"), (longer.expand(2, -1), "holds 1 rows")]:
        with pytest.raises(ValueError, match=cause):
            model.generate(inputs, cache=cache, max_new_tokens=3, **lossless(draft))
    assert cache.get_seq_length() == ids.shape[1]
    with pytest.raises(ValueError, match="max_cache_len"):
        model.generate(ids, cache=StaticCache(model.config, 12), max_new_tokens=9, **lossless(draft))
