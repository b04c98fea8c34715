"""Every drafter through everything that takes one."""

import copy
from unittest.mock import patch

import pytest
import torch
import transformers.generation.candidate_generator as stock
from peft import LoraConfig, get_peft_model
from recording import KEEP_ALL, paths_of, recorded
from tiny import EOS, greedy, judged, left_padded, perturbed, random_judge, random_prompt, tiny_model, uncached
from tiny_heads import deep_model, dflash_model, gemma_assistant, medusa_probs, mtp_model, save_eagle, save_medusa
from trainers import LENGTH, PROMPTS, labels_of, make_evaluator, make_trainer, rows_of

from judge_generate import Divergence, Drafting, EagleHead, Exact, Margin, MedusaHead, SelfJudgeTrainer, Tree, optimize
from judge_generate.feature_names import SIGNALS, TARGET_FEATURES
from judge_generate.judge.usage import usage

PROMPT = [5, 6, 7, 8, 9, 3, 5, 6, 7, 8]
DRAFTERS = {
    "model": lambda model, folder: Drafting(perturbed(model, 0.005)),
    "model in a tree": lambda model, folder: Drafting(perturbed(model, 0.005), tree=Tree(9, 4, 3)),
    "model and look-up": lambda model, folder: Drafting(
        perturbed(model, 0.005), prompt_lookup_num_tokens=6, max_matching_ngram_size=1
    ),
    "look-up": lambda model, folder: Drafting(prompt_lookup_num_tokens=4),
    "early exit": lambda model, folder: Drafting(assistant_early_exit=7),
    "eagle2": lambda model, folder: Drafting(EagleHead.from_pretrained(save_eagle(folder, "eagle2"))),
    "eagle3": lambda model, folder: Drafting(EagleHead.from_pretrained(save_eagle(folder, "eagle3")), tree=Tree(20)),
    "medusa": lambda model, folder: Drafting(MedusaHead.from_pretrained(save_medusa(folder)), tree=Tree(30)),
    "mtp": lambda model, folder: Drafting(use_mtp=True),
    "dflash": lambda model, folder: Drafting(dflash_model(), speculation_type="dflash"),
    "gemma assistant": lambda model, folder: Drafting(gemma_assistant()),
}


def make_pair(name, folder):
    model = mtp_model(folder) if name == "mtp" else tiny_model("gemma4_text") if "gemma" in name else deep_model()
    return model, DRAFTERS[name](model, folder)


@pytest.fixture(scope="module", params=DRAFTERS)
def pair(request, tmp_path_factory):
    return make_pair(request.param, tmp_path_factory.mktemp("drafter"))


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.05}])
def test_lossless_batches_equal_plain_generate_and_leave_its_cache(pair, options):
    model, drafting = pair
    call = dict(max_new_tokens=14, eos_token_id=EOS, pad_token_id=0, return_dict_in_generate=True, **options)
    batch = left_padded([PROMPT, [3], random_prompt(4)])
    expected, output = (
        model.generate(**batch, **call),
        model.generate(**batch, **call, assistant_model=drafting, judge=Exact()),
    )
    assert torch.equal(output.sequences, expected.sequences) and output.judge_stats.drafted
    torch.testing.assert_close(*(each.cache.layers[1].keys[0] for each in (output, expected)), atol=1e-3, rtol=0)


def test_a_second_turn_goes_on_from_the_callers_cache(pair):
    model, drafting = pair
    first = judged(model, drafting, PROMPT, Exact(), max_new_tokens=4)
    text = [*first.sequences[0].tolist(), 5]
    output = judged(model, drafting, text, Exact(), max_length=26, cache=first.cache)
    assert output.sequences[0].tolist() == greedy(model, text, 26) and output.judge_stats.drafted


def test_a_target_only_judge_scores_the_true_states_of_what_it_keeps(pair):
    model, drafting = pair
    judge = random_judge(model, model, ["target_state"], threshold=0.8)
    output = judged(model, drafting, PROMPT, judge, max_new_tokens=20, judge_guards=KEEP_ALL["judge_guards"])
    logits, states = uncached(model, output.sequences[0].tolist())
    for index, token in enumerate(output.judge_stats.tokens, len(PROMPT)):
        assert (token.id != logits[index - 1].argmax()) == (token.origin == "judged")
        if token.origin == "judged":
            assert token.risk == pytest.approx(judge(states[index]).item(), abs=1e-3) and token.risk < 0.8
    assert output.judge_stats.judged


def test_outcomes_are_those_of_generate(pair, tmp_path):
    evaluator, rules = make_evaluator(pair, tmp_path, batch_size=2, max_new_tokens=10), [Margin(1.5), Margin(4)]
    comparison = evaluator.comparison(rows_of(PROMPTS[2:5]))
    comparison.run(list(comparison.prompts), [evaluator.setting(each) for each in rules])
    for rule in rules:
        found = comparison.pairs(list(comparison.prompts), evaluator.setting(rule))
        expected = [judged(*pair, each, rule, max_new_tokens=10).judge_stats for each in PROMPTS[2:5]]
        assert [(each.rounds, each.accepted, each.judged) for _, each in found] == [
            (each.rounds, each.accepted, each.judged) for each in expected
        ]
    assert any(each.judged for each in expected)


@pytest.mark.parametrize("name", ["look-up", "eagle2", "medusa", "mtp", "dflash"])
def test_trainers_mine_the_mismatches_that_decoding_meets(name, tmp_path):
    model, drafting = pair = make_pair(name, tmp_path)
    rows = rows_of([PROMPT, *PROMPTS[:5]])
    trainer = make_trainer(pair, tmp_path / "self", None, rows, SelfJudgeTrainer, suffix_length=2)
    window = {"look-up": None, "mtp": 1, "dflash": 3, "medusa": 4}.get(name, 5)
    chain = Drafting(drafting.assistant_model) if drafting.tree else drafting
    stats = judged(model, chain, PROMPT, Exact(), max_new_tokens=LENGTH, num_assistant_tokens=window).judge_stats
    met = [(at, each.id, each.draft_token) for at, each in enumerate(stats.tokens) if each.origin == "corrected"]
    assert [each[:3] for each in labels_of(trainer.mine(), 0) if each[0] < LENGTH - 1] == met != []
    judge = trainer.train()
    assert set(judge.config.features) <= set(TARGET_FEATURES)
    assert judged(*pair, PROMPT, judge, judge_threshold=1.0, max_new_tokens=LENGTH).judge_stats.judged
    compile(usage(judge.config, "org/name").strip("`").removeprefix("python"), "card", "exec")

    labels = make_trainer(pair, tmp_path / "auto", rows=rows[:2], max_new_tokens=8).mine()
    assert labels_of(labels, 0)[0][:3] == met[0]
    with pytest.raises(ValueError, match="reads only the target"):
        make_trainer(pair, tmp_path / "other", features=SIGNALS)


@pytest.mark.parametrize(
    ("name", "generator"),
    [
        ("look-up", stock.PromptLookupCandidateGenerator),
        ("mtp", stock.MTPCandidateGenerator),
        ("dflash", stock.DFlashTokenCandidateGenerator),
    ],
)
def test_stock_drafters_propose_what_they_do_in_the_stock_loop(name, generator, tmp_path):
    model, drafting = make_pair(name, tmp_path)
    ids, theirs, get_candidates = torch.tensor([PROMPT]), {}, generator.get_candidates

    def record(self, input_ids, **options):
        found = get_candidates(self, input_ids, **options)
        theirs[input_ids.shape[1]] = found[0][0, input_ids.shape[1] :].tolist()
        return found

    call = dict(assistant_model=drafting.assistant_model, max_new_tokens=20, **drafting.options)
    with patch.object(generator, "get_candidates", record):
        model.generate(ids, **call)
    with recorded() as rounds:
        model.generate(ids, judge=Exact(), num_assistant_tokens={"mtp": 1, "dflash": 3}.get(name), **call)
    shared = [(draft.tokens[0].tolist(), theirs[len(text)]) for [text], draft in rounds[1:-4] if len(text) in theirs]
    assert len(shared) > 8 and any(ours for ours, _ in shared) and all(ours == its for ours, its in shared)


def test_a_gemma_assistant_proposes_what_it_does_after_the_stock_prefill(tmp_path):
    model, drafting = make_pair("gemma assistant", tmp_path)
    generator, theirs = stock.SinglePositionMultiTokenCandidateGenerator, []
    get_candidates = generator.get_candidates

    def record(self, input_ids, **options):
        theirs.append(get_candidates(self, input_ids, **options))
        return theirs[-1]

    with recorded() as rounds:
        judged(model, drafting, PROMPT, Margin(1e-9), max_new_tokens=12, num_assistant_tokens=3)
    drafting.assistant_model.generation_config.num_assistant_tokens = 3
    for [text], draft in rounds[1:5]:
        with patch.object(generator, "get_candidates", record):
            theirs.clear()
            model.generate(torch.tensor([text[:-1]]), assistant_model=drafting.assistant_model, max_new_tokens=5)
        torch.testing.assert_close(draft.logits, theirs[1][1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "falcon_h1"])
def test_early_exit_drafts_with_the_first_layers_and_never_touches_the_target(architecture):
    model = tiny_model(architecture)
    kinds = {"layer_types": model.config.layer_types[:1]} if architecture == "gemma3_text" else {}
    shorter = tiny_model(architecture, **{"n_layer" if architecture == "gpt2" else "num_hidden_layers": 1}, **kinds)
    shorter.load_state_dict(model.state_dict(), strict=False)
    before, seen = copy.deepcopy(model.config.to_dict()), []
    model.get_input_embeddings().register_forward_hook(lambda *_: seen.append(model.config.to_dict() == before))
    call = dict(max_new_tokens=12, num_assistant_tokens=3, judge=Margin(3))
    ours, expected = judged(model, None, PROMPT, assistant_early_exit=1, **call), judged(model, shorter, PROMPT, **call)
    assert torch.equal(ours.sequences, expected.sequences) and ours.judge_stats == expected.judge_stats
    assert all(seen)


def test_copied_spans_cost_no_draft_steps_and_a_judge_that_reads_the_draft_leaves_them(tmp_path):
    model, drafting = make_pair("model and look-up", tmp_path)
    passes = []
    drafting.assistant_model.register_forward_hook(lambda *_: passes.append(len(rounds)))
    with recorded() as rounds:
        output = judged(model, drafting, PROMPT, Divergence(1e9), max_new_tokens=30)
    copied = {number for number, (_, draft) in enumerate(rounds) if draft.copied}
    assert paths_of(rounds[0][1], 0)[-1] == (9, 3, 5, 6, 7, 8)
    assert copied and passes and copied.isdisjoint(passes)
    ends = [len(text) - len(PROMPT) for [text], _ in rounds] + [30]
    in_copies = {position for number in copied for position in range(ends[number], ends[number + 1])}
    assert output.judge_stats.judged and in_copies.isdisjoint(output.judge_stats.judged_positions)


def test_a_judge_refuses_a_drafter_without_what_it_reads(tmp_path):
    model, eagle = make_pair("eagle2", tmp_path)
    lookup = Drafting(prompt_lookup_num_tokens=3)
    for drafting, judge in [
        (lookup, Divergence(1)),
        (lookup, random_judge(model, model, SIGNALS)),
        (eagle, random_judge(model, model, ["draft_state"])),
    ]:
        with pytest.raises(ValueError, match="Train a target-only judge"):
            judged(model, drafting, PROMPT, judge)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (dict(), "needs a draft"),
        (dict(use_mtp=True), "has none"),
        (dict(assistant_early_exit=2), "from 1 to 1"),
        (dict(assistant_early_exit=1, use_mtp=True), "each name a drafter"),
        (dict(prompt_lookup_num_tokens=3, num_assistant_tokens=2), "each fix the window"),
        (dict(max_matching_ngram_size=2), "is for look-up"),
        (dict(speculation_type="dflash"), "needs a DFlash model"),
        (dict(assistant_model=Drafting(assistant_early_exit=1), prompt_lookup_num_tokens=3), "Put it inside"),
        (dict(assistant_early_exit=1), "first attention layer"),
        (dict(assistant_model=Drafting(tiny_model(), tree=Tree())), "cannot read a token tree"),
    ],
)
def test_what_cannot_be_drafted_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tiny_model("lfm2").generate(torch.tensor([PROMPT]), judge=Exact(), max_new_tokens=3, **arguments)


@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt2", "bloom", "qwen3_5_text", "mamba2"])
def test_a_head_reads_the_right_states_of_any_target(architecture, tmp_path):
    model, head = tiny_model(architecture), MedusaHead.from_pretrained(save_medusa(tmp_path))
    batch = left_padded([PROMPT, [3, 4], [4]])
    with recorded() as rounds:
        model.generate(**batch, assistant_model=head, max_new_tokens=8, num_assistant_tokens=2, **KEEP_ALL)
    drafts = [
        (text, draft.tokens[row, 0]) for texts, draft in rounds for row, text in enumerate(texts) if draft.counts[row]
    ]
    assert len(drafts) > 5 and all(token == medusa_probs(True, model, text, []).argmax() for text, token in drafts)
    assert judged(model, head, PROMPT, Exact(), max_length=24).sequences[0].tolist() == greedy(model, PROMPT, 24)


@pytest.mark.parametrize("name", ["early exit", "eagle2", "dflash"])
@pytest.mark.parametrize("form", ["offloaded", "with an adapter", "optimized"])
def test_drafters_that_borrow_from_the_target_leave_it_as_it_is(name, form, tmp_path):
    model, drafting = make_pair(name, tmp_path / "head")
    model.bfloat16().float().save_pretrained(tmp_path / "model")
    call = dict(max_new_tokens=12, num_assistant_tokens=3, judge=Margin(3))
    expected = judged(model, drafting, PROMPT, **call)
    if form == "offloaded":
        places = {"model.embed_tokens": "disk", "lm_head": "disk", "model.layers": "disk", "model.norm": "cpu"}
        loading = dict(device_map=places | {"model.rotary_emb": "cpu"}, offload_folder=tmp_path / "offload")
        model = type(model).from_pretrained(tmp_path / "model", **loading)
    else:
        model = optimize(model) if form == "optimized" else get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    before = repr(model)
    output = judged(model, drafting, PROMPT, **call)
    assert torch.equal(output.sequences, expected.sequences) and output.judge_stats == expected.judge_stats
    assert repr(model) == before


@pytest.mark.parametrize("name", ["look-up", "eagle3", "dflash", "model and look-up"])
def test_evaluate_times_any_drafter(name, tmp_path):
    report = make_evaluator(make_pair(name, tmp_path), tmp_path, max_new_tokens=6).evaluate(
        rows_of([PROMPT, PROMPTS[3]])
    )
    assert all(each["speed"]["tokens_per_second"] > 0 for each in report.settings.values())
    assert ("Divergence(0.5)" in report.settings) == (name != "look-up")
