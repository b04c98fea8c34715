import io
import re

import pytest
import torch
from recording import recorded
from rich.console import Console
from tiny import greedy, judged, random_judge, tiny_tokenizer
from tiny_heads import save_medusa

from judge_generate import Judge
from judge_generate.cli.main import main
from judge_generate.cli.stream import ColouredStreamer
from judge_generate.judge.head import BUNDLED


@pytest.fixture
def command(pair, saved_pair, tmp_path):
    random_judge(*pair).save_pretrained(tmp_path / "judge")
    return ["generate", "5 6 7", "--model", saved_pair[0], "--assistant-model", saved_pair[1], "--max-new-tokens", "20"]


def timed_settings(output):
    return re.findall(r"^\| ([a-z]+) ", output, re.MULTILINE)


def test_generate_streams_the_answer_and_times_three_settings(pair, command, tmp_path, capsys):
    main([*command, "--judge", str(tmp_path / "judge")])
    output = capsys.readouterr().out
    expected = judged(*pair, [5, 6, 7], tmp_path / "judge", max_new_tokens=20)
    assert tiny_tokenizer().decode(expected.sequences[0, 3:]) in output
    assert f"{expected.judge_stats.judged} of 20 tokens" in output
    assert "has not been measured" in output
    assert timed_settings(output) == ["plain", "lossless", "judged"]


def test_generate_tells_a_drop_in_score_from_one_in_agreement(pair, command, tmp_path, capsys):
    judge = random_judge(*pair)
    judge.config.quality = Judge.from_pretrained(BUNDLED / "smollm2-1.7b-gsm8k").config.measured
    judge.threshold = judge.config.quality[0]["threshold"]
    judge.save_pretrained(tmp_path / "measured")
    main([*command, "--judge", str(tmp_path / "measured"), "--no-compare"])
    output = capsys.readouterr().out
    assert "drop in score on 300 prompts of gsm8k" in output
    assert "drop in agreement with the lossless answer on 32 prompts of dolly" in output


def test_generate_traces_what_a_judge_would_keep(pair, command, tmp_path, capsys):
    main([*command, "--judge", str(tmp_path / "judge"), "--shadow", "--no-compare"])
    output = capsys.readouterr().out
    stats = judged(*pair, [5, 6, 7], tmp_path / "judge", max_new_tokens=20, judge_shadow=True).judge_stats
    assert tiny_tokenizer().decode(greedy(pair[0], [5, 6, 7], 23)[3:]) in output
    assert stats.would_keep and str(stats.trace(tiny_tokenizer())) in output


def test_generate_is_lossless_where_there_is_no_judge(pair, command, capsys, caplog):
    main([*command, "--no-compare"])
    output = capsys.readouterr().out
    assert tiny_tokenizer().decode(greedy(pair[0], [5, 6, 7], 23)[3:]) in output
    assert "No judge is bundled" in caplog.text
    assert timed_settings(output) == ["lossless"]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--judge", "/no/such/judge"], "is not a folder"),
        (["--judge-threshold", "2"], "is a probability"),
        (["--judge-threshold", "0.2"], "No judge is bundled"),
        (["--max-new-tokens", "0"], "positive whole number"),
    ],
)
def test_bad_input_ends_in_a_message(command, capsys, extra, cause):
    with pytest.raises(SystemExit) as exit_info:
        main([*command, *extra])
    assert exit_info.value.code != 0
    assert cause in capsys.readouterr().err


def test_only_judged_tokens_are_coloured_and_model_text_cannot_steer_the_terminal():
    class Bytes:
        def decode(self, tokens, **options):
            return bytes(tokens).decode(errors="replace")

    screen = io.StringIO()
    streamer = ColouredStreamer(
        Bytes(), Console(file=screen, force_terminal=True, color_system="standard", no_color=False)
    )
    streamer.put(torch.tensor([[1, 2]]))
    for index, byte in enumerate("aé[b]\x1b".encode()):
        (streamer.put_judged if index == 1 else streamer.put)(torch.tensor([byte]))
    streamer.end()
    assert screen.getvalue() == "a\x1b[1;30;43mé\x1b[0m[b]\ufffd\n"


def test_the_command_takes_a_head_and_look_up(saved_pair, tmp_path, capsys):
    start = ["generate", "5 6 7 5 6", "--model", saved_pair[0], "--max-new-tokens", "6"]
    head = ["--draft", str(save_medusa(tmp_path)), "--draft-kind", "medusa"]
    for options in (head, ["--prompt-lookup-num-tokens", "3"], ["--assistant-early-exit", "1"]):
        with recorded() as rounds:
            main([*start, *options, "--no-compare"])
        assert any(draft.counts[0] for _, draft in rounds) and "lossless" in capsys.readouterr().out
