import json
import re
from base64 import b64decode
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import judged, random_judge, random_prompt
from trainers import LENGTH, PROMPTS, make_evaluator, make_trainer, rows_of, text

from judge_generate import Exact, Judge, Margin, Report
from judge_generate.cli.main import main
from judge_generate.evaluation import forecast as forecast_module
from judge_generate.evaluation.costs import Costs, count_rounds
from judge_generate.evaluation.forecast import forecast

HELD_OUT = [random_prompt(seed, 5) for seed in range(100, 104)]
HOSTILE = "</th><script>$\\frac$ | \x1b[2J"


def test_the_report_has_every_setting_and_stands_alone(pair, tmp_path):
    judge, evaluator = random_judge(*pair), make_evaluator(pair, tmp_path)
    report = evaluator.evaluate(rows_of(HELD_OUT), {HOSTILE: judge}, timed_prompts=2, name=f"../{HOSTILE}")
    plain, lossless, fixed, *rules, judges = report.settings
    assert (plain, lossless, rules) == ("plain", "lossless", ["TopK(2)", "Margin(1)", "Divergence(0.5)"])
    assert re.fullmatch(r"lossless, window \d+", fixed)
    assert [report.settings[name]["speed"]["same_text_as_plain"] for name in (lossless, fixed)] == [2, 2]
    assert max(report.settings[name]["speed"]["over_best_lossless"]["gain"] for name in (plain, lossless, fixed)) == 1
    stats = [judged(*pair, prompt, judge, max_new_tokens=LENGTH).judge_stats for prompt in HELD_OUT]
    row = report.settings[judges]
    assert row["tokens_per_round"] == pytest.approx(4 * LENGTH / sum(each.rounds for each in stats))
    assert row["speed"]["tokens_per_second"] * row["speed"]["seconds_per_request"] == pytest.approx(LENGTH)
    assert [(entry["drop"], entry["threshold"]) for entry in judge.config.quality] == [(row["drop"], 0.5)]

    assert report.path.parent == tmp_path / "reports" and Report.load(report.path) == report
    page = report.path.with_suffix(".html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in re.sub(r'src="[^"]*"', "", page)
    images = [b64decode(each) for each in re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)]
    assert [ElementTree.fromstring(each).tag[-3:] for each in images] == ["svg", "svg"]
    assert "\x1b" not in str(report) and "agreement with the target's own answer" in str(report)

    assert evaluator.evaluate(rows_of(HELD_OUT), {HOSTILE: judge}, timed_prompts=2, name=f"../{HOSTILE}") == report
    assert len(judge.config.quality) == 1
    report.path.write_text(json.dumps(json.loads(report.path.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="Upgrade"):
        Report.load(report.path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(timed_prompts=-1), "timed_prompts"),
        (dict(thresholds=[0.1]), "are for the `judges`"),
        (dict(judges=3), "must be a Judge"),
        (dict(judges={"Margin": Margin(1)}), "one name"),
    ],
)
def test_bad_input_names_its_cause(pair, tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        make_evaluator(pair, tmp_path).evaluate(rows_of(HELD_OUT), **change)


@given(st.integers(0, 99), st.sampled_from([1, 4, 11]))
def test_replayed_rounds_are_the_loops(pair, seed, window):
    [row] = forecast_module._respond(*pair, [random_prompt(seed)], LENGTH, True)
    replayed = count_rounds(LENGTH, {index - row.prompt_length for index in row.rulings}, window)
    out = judged(*pair, random_prompt(seed), Exact(), max_new_tokens=LENGTH, num_assistant_tokens=window)
    assert replayed == out.judge_stats.rounds


@pytest.mark.parametrize(
    ("draft_step", "same_draft", "verdict"),
    [(1.0, False, "Not worth it: even"), (0.1, True, "A judge is not worth it"), (0.05, False, "is worth it")],
)
def test_the_forecast_follows_from_the_step_times(pair, monkeypatch, draft_step, same_draft, verdict):
    costs = Costs(0.0, {window: 1 + window * draft_step for window in range(6)})
    monkeypatch.setattr(Costs, "measure", lambda *models: costs)
    monkeypatch.setattr(forecast_module, "_time_plain", lambda *models: (0.0, 1.0))
    models = pair[0], pair[0 if same_draft else 1]
    result = forecast(*models, HELD_OUT, 24, quiet=True)
    outputs = [
        judged(*models, each, Exact(), max_new_tokens=24, num_assistant_tokens=result.best_window) for each in HELD_OUT
    ]
    seconds = sum(each.judge_stats.rounds for each in outputs) * costs.rounds[result.best_window]
    assert result.best_lossless == pytest.approx(4 * 24 / seconds)
    assert result.ceiling == pytest.approx(6 / costs.rounds[5])
    assert verdict in result.verdict


@pytest.fixture
def command(saved_pair, tmp_path):
    (tmp_path / "held out.txt").write_text("\n".join(map(text, HELD_OUT)))
    models = ["--model", saved_pair[0], "--draft", saved_pair[1]]
    return [str(tmp_path / "held out.txt"), "-o", str(tmp_path / "run"), *models, "--max-new-tokens", "8"]


def test_the_commands_check_calibrate_and_evaluate(pair, saved_pair, command, tmp_path, capsys):
    main(["check", *saved_pair, "--data", command[0], "--max-new-tokens", "8"])
    assert re.search(r"compatible.*of 32 tokens, in 4 responses.*ceiling.*Mining.*worth", capsys.readouterr().out, re.S)

    random_judge(*pair).save_pretrained(tmp_path / "run" / "judge")
    main(["calibrate", *command, "--max-quality-drop", "0.9", "--thresholds", "0.01"])
    main(["evaluate", *command, "--no-free-rules", "--timed-prompts", "0"])
    config = Judge.from_pretrained(tmp_path / "run" / "judge").config
    assert (config.threshold, config.calibration.rows, config.quality[0]["prompts"]) == (0.01, "held out.txt", 4)
    main(["evaluate", *command, "--judge", "Margin(2)", "--judge", "topk:3", "--timed-prompts", "0"])
    assert re.search(r"Certified.*judge at 0.01.*Margin\(2\).*TopK\(3\)", capsys.readouterr().out, re.S)
    assert len(list(tmp_path.glob("run/reports/*.html"))) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["calibrate"], "holds no trained judge"),
        (["calibrate", "--judge", "margin:1"], "give margin alone"),
        (["calibrate", "--judge", "margin", "--max-quality-drop", "2"], "0.02 for 2 points"),
        (["evaluate", "--judge", "margin"], "Give its bound"),
        (["evaluate", "--judge", "topk:1.5"], "positive integer"),
        (["evaluate", "--thresholds", "0.1"], "for trained judges"),
    ],
)
def test_bad_options_end_in_a_message(command, capsys, arguments, cause):
    with pytest.raises(SystemExit):
        main([arguments[0], *command, *arguments[1:]])
    assert cause in capsys.readouterr().err


def test_the_command_refuses_prompts_that_the_judge_was_trained_on(pair, command, tmp_path, capsys):
    make_trainer(pair, tmp_path / "run").train()
    (tmp_path / "held out.txt").write_text(text(PROMPTS[3]))
    with pytest.raises(SystemExit):
        main(["evaluate", *command])
    assert "among the training prompts" in capsys.readouterr().err
