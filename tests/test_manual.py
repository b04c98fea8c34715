"""Runs the manual's code, the examples and the notebooks as they are written. Tiny models have the real ones' names."""

import json
import random
import re
import shlex
from pathlib import Path

import datasets
import pytest
import torch
from hub_server import TOKEN, Repository, files_in
from manual import PAGES, ROOT, samples
from tiny import EOS, judged, perturbed, random_judge, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from judge_generate import AutoJudgeTrainer, Judge, JudgeTrainingArguments
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.main import main, parse_options
from judge_generate.judge import head

TASK = """
task: my_task
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/rows.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["end"], max_gen_toks: 12, do_sample: false}
metric_list: [{metric: exact_match}]
"""


def questions(split, count):
    """Nearly all of a tiny model's answers are wrong, but some are right."""
    draw = random.Random(split)
    return [{"question": " ".join(map(str, draw.choices(range(2, 48), k=6))), "answer": "#### 7"} for _ in range(count)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Its responses are short, and end in a 7 about half of the time."""
    model, tokenizer, folder = (
        tiny_model(eos_token_id=EOS),
        tiny_tokenizer("<eos>"),
        tmp_path_factory.mktemp("stand-ins"),
    )
    with torch.no_grad():
        # Only a 7 or a 9 writes to the state's first column, which calls for the end.
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[[7, 9], 0] = 100
        model.lm_head.weight[EOS] = 10 * torch.eye(32)[0]
        model.lm_head.weight[9] = -model.lm_head.weight[7].mul_(1.6)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    draft = perturbed(model, 0.03)
    for name, saved in [("target", model), ("target", tokenizer), ("draft", draft)]:
        saved.save_pretrained(folder / name)
    judge = Judge.from_pretrained(next(head.BUNDLED.iterdir()))
    random_judge(model, draft, training=judge.config.training | {"task": "gsm8k"}).save_pretrained(
        folder / "bundled/one"
    )
    return folder


@pytest.fixture
def stand_ins(hub, folders, tmp_path, monkeypatch):
    for name, folder in [(DEMO_TARGET, "target"), (DEMO_DRAFT, "draft")]:
        hub.repositories.setdefault(("models", name), Repository()).commit(files_in(folders / folder))
    load = datasets.load_dataset

    def load_dataset(path, *args, split=None, **kwargs):
        if path != "openai/gsm8k":
            return load(path, *args, split=split, **kwargs)
        return datasets.Dataset.from_list(questions(split, 60 if ":" in split else 400))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(head, "BUNDLED", folders / "bundled")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def names(stand_ins):
    """What the samples take for granted."""
    model, draft = (AutoModelForCausalLM.from_pretrained(name) for name in (DEMO_TARGET, DEMO_DRAFT))
    tokenizer, judge = AutoTokenizer.from_pretrained(DEMO_TARGET), Judge.for_model(model)
    judge.push_to_hub("org/name", private=True)
    judge.save_pretrained("run/judge")
    inputs = tokenizer("5 6 8", return_tensors="pt")
    rows = {name: questions(name, 16) for name in ("maths", "held_out", "test")} | {"chats": [{"prompt": "3 4"}]}
    args = JudgeTrainingArguments("trained", max_new_tokens=16)
    trainer = AutoJudgeTrainer(
        model, draft, tokenizer, "gsm8k", args=args, train_dataset=rows["maths"], eval_dataset=rows["held_out"]
    )
    exec("from judge_generate import Judge, optimize", rows)
    return rows | dict(model=model, draft=draft, tokenizer=tokenizer, judge=judge, inputs=inputs, trainer=trainer)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page) and page != "docs/serving.md"])
def test_a_pages_python_runs(page, names):
    if "trainer" in "".join(samples(page)) and "Trainer(\n" not in "".join(samples(page)):
        names["trainer"].train()
    for sample in samples(page):
        exec(sample, names)


def test_tensorrt_llms_rule_is_exported_only_when_certified(names):
    [sample] = [each for each in samples("docs/serving.md") if "RelaxedAcceptance" in each]
    exec(sample, names)
    rule, tokenizer, held_out = names["rule"], names["tokenizer"], questions("more", 60)
    with pytest.raises(ValueError, match="Nothing was certified"):
        rule.speculative_config(names["result"], tokenizer)
    result = names["evaluator"].calibrate(rule, held_out, 0.1, thresholds=[0.01, 0.02])
    with pytest.raises(ValueError, match="this tokenizer lacks"):
        rule.speculative_config(result, tokenizer)
    tokenizer.add_tokens(["<think>", "</think>"])
    exported = rule.speculative_config(result, tokenizer)
    assert [exported[each] for each in ("relaxed_delta", "relaxed_topk", "max_draft_len")] == [0.02, 10, 3]
    assert (exported["begin_thinking_phase_token"], exported["end_thinking_phase_token"]) == (48, 49)


def test_the_evaluation_harness_scores_the_judged_text(names):
    pytest.importorskip("lm_eval")
    model, tokenizer, rows = names["model"], names["tokenizer"], questions("harness", 24)
    outputs = [
        judged(model, names["draft"], tokenizer.encode(row["question"]), names["judge"], max_new_tokens=12)
        for row in rows
    ]
    assert any(each.judge_stats.judged for each in outputs)
    for row, output in zip(rows, outputs, strict=True):
        row["answer"] = tokenizer.decode(output.sequences[0, 6:], skip_special_tokens=True)
    Path("tasks").mkdir()
    Path("tasks/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("tasks/my_task.yaml").write_text(TASK)
    exec(next(each for each in samples("docs/serving.md") if "lm_eval" in each), names)
    assert names["scores"]["results"]["my_task"]["exact_match,none"] == 1


def commands(page):
    lines = re.findall(r"^judge-generate (.*)", "".join(samples(page, "sh")), re.MULTILINE)
    return [
        shlex.split(line.replace("TARGET", DEMO_TARGET).replace("DRAFT", DEMO_DRAFT), comments=True) for line in lines
    ]


def test_the_readmes_commands_run_and_all_others_parse(stand_ins, hub):
    for name in ("prompts", "held_out", "test"):
        Path(f"{name}.csv").write_text("\n".join(["prompt", *(row["question"] for row in questions(name, 16))]))
    for command in commands("README.md"):
        main(command)
    assert json.loads(hub.repositories["models", "org/name"].files["config.json"])["calibration"]
    assert all(parse_options(command) for page in PAGES for command in commands(page))


def test_the_manuals_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
            path = (ROOT / page).parent / file if file else ROOT / page
            assert path.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles], (page, anchor)


@pytest.mark.parametrize(("script", "shown"), [("decode", "JudgeStats("), ("train", "Upper bound")])
def test_an_example_runs(stand_ins, script, shown, capsys):
    exec((ROOT / f"examples/{script}.py").read_text(), {})
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_from_top_to_bottom(stand_ins, path, capsys):
    nbformat = pytest.importorskip("nbformat")
    from IPython.core.inputtransformer2 import TransformerManager

    notebook, names = nbformat.read(path, 4), {}
    nbformat.validate(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(TransformerManager().transform_cell(cell.source), names)
        if "parameters" in cell.metadata.get("tags", ()):
            names |= dict(PROMPTS=8, TIMED_PROMPTS=1, TRAINING_PROMPTS=48, HELD_OUT_PROMPTS=12, REPO_ID="org/mine")
    assert re.search("tokens a round|org/mine", capsys.readouterr().out) or "svg" in names["page"]
