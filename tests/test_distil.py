import distil_heads
import pytest
import torch
from safetensors.torch import load_file
from tiny import VOCAB, greedy, judged, perturbed, random_prompt, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from judge_generate import Drafting, Exact, optimize
from judge_generate.cli import distil
from judge_generate.cli.main import main
from judge_generate.distillation import teaching
from judge_generate.distillation.responses import Text, respond

PROMPTS = [random_prompt(seed, 4) for seed in range(6)]


@pytest.fixture(scope="module")
def model():
    return tiny_model(initializer_range=0.5)


@pytest.fixture
def command(model, tmp_path):
    for name, saved in [("target", model), ("target", tiny_tokenizer()), ("untaught", tiny_model(seed=4))]:
        saved.save_pretrained(tmp_path / name)
    (tmp_path / "prompts.txt").write_text("\n".join(map(tiny_tokenizer().decode, PROMPTS)))
    models = ["--model", str(tmp_path / "target"), "--draft", str(tmp_path / "untaught")]

    def run(folder, *options):
        settings = ["--max-new-tokens", "12", "--learning-rate", "0.02", *options]
        main(["distil", str(tmp_path / "prompts.txt"), "-o", str(tmp_path / folder), *models, *settings])
        return tmp_path / folder / "draft"

    return run


def pace(model, student):
    outputs = [judged(model, student, each, Exact(), max_new_tokens=12, num_assistant_tokens=1) for each in PROMPTS]
    return sum(each.judge_stats.tokens_per_round for each in outputs) / len(outputs)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3_text", "lfm2"])
def test_lessons_hold_the_targets_own_text_and_probabilities(architecture, tmp_path):
    model = tiny_model(architecture)
    paths = respond(optimize(tiny_model(architecture)), Drafting(perturbed(model)), PROMPTS * 2, tmp_path, 12, slots=4)
    lessons = teaching.Lessons(model, paths, "cpu")
    for prompt, text in zip(PROMPTS, map(Text.read, paths), strict=True):
        assert (text.tokens.tolist(), text.start) == (greedy(model, prompt, 16), 4)
        expected = model(text.tokens[None, :-1]).logits[0][:, lessons.vocabulary].softmax(-1)
        torch.testing.assert_close(lessons.probabilities(text.states), expected, atol=5e-3, rtol=0)


def test_a_distilled_draft_agrees_more_often(model, command):
    taught = AutoModelForCausalLM.from_pretrained(command("run", "--epochs", "25"))
    assert pace(model, tiny_model(seed=4)) + 0.3 < pace(model, taught)


@pytest.mark.parametrize("kind", distil_heads.STUDENTS)
def test_a_head_drafts_the_responses_that_it_was_taught(kind, model, tmp_path):
    paths = respond(model, Drafting(perturbed(model)), PROMPTS, tmp_path, 12, slots=4)

    def pace_after(epochs):
        head = distil_heads.taught_head(kind, model, paths, tmp_path, epochs, learning_rate=0.02)
        head.save_pretrained(tmp_path / kind)
        return pace(model, type(head).from_pretrained(tmp_path / kind))

    assert pace_after(1) + 0.15 < pace_after(25)


def test_an_interrupted_run_goes_on_to_the_same_draft(command, monkeypatch):
    whole, calls = load_file(command("whole", "--epochs", "2") / "model.safetensors"), []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return teaching.draft_loss(*arguments)

    monkeypatch.setattr(teaching, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(distil, "draft_loss", interrupted)
    with pytest.raises(SystemExit):
        command("run", "--epochs", "2")
    result = command("run", "--epochs", "2")
    torch.testing.assert_close(load_file(result / "model.safetensors"), whole)
    assert len(calls) == 2 * len(PROMPTS) + 2  # only the broken step is taken again
    assert not any((result.parent / "checkpoints").iterdir())


def test_a_draft_with_a_shorter_vocabulary_is_taught(model, command, tmp_path):
    tiny_model(seed=4, vocab_size=VOCAB - 8).save_pretrained(tmp_path / "untaught")
    assert AutoModelForCausalLM.from_pretrained(command("run")).config.vocab_size == VOCAB - 8


def test_nothing_is_overwritten_or_mixed(command, capsys):
    def refusal(*options):
        with pytest.raises(SystemExit):
            command("run", *options)
        return capsys.readouterr().err

    assert "between 0 and 1" in refusal("--learning-rate", "nan")
    result = command("run")
    assert "Move it away" in refusal()
    result.rename(result.with_name("first"))
    assert "different max_new_tokens" in refusal("--max-new-tokens", "8")
