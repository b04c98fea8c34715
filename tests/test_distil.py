import distil
import pytest
from safetensors.torch import load_file
from tiny import judged, perturbed, random_prompt, tiny_model

from judge_generate import Exact

PROMPTS = [random_prompt(seed, 4) for seed in range(6)]


@pytest.mark.parametrize("kind", distil.STUDENTS)
def test_a_student_drafts_the_responses_that_it_was_taught(kind, tmp_path):
    model = tiny_model(initializer_range=0.5)
    paths = distil.response_paths(tmp_path, "tiny", PROMPTS, 12)
    distil.respond(model, perturbed(model), PROMPTS, paths, max_new_tokens=12)
    lessons = distil.Lessons(model, [load_file(path) for path in paths])

    def pace(epochs):
        student = distil.teach(kind, lessons, tiny_model(seed=4), epochs, learning_rate=0.02)
        student.save_pretrained(tmp_path / kind)
        student = type(student).from_pretrained(tmp_path / kind)
        outputs = [judged(model, student, each, Exact(), max_new_tokens=12, num_assistant_tokens=1) for each in PROMPTS]
        return sum(each.judge_stats.tokens_per_round for each in outputs) / len(outputs)

    assert pace(1) + 0.15 < pace(25)


def test_a_response_serves_only_its_own_target_prompt_and_length(tmp_path):
    runs = [("a", [[1]], 8), ("b", [[1]], 8), ("a", [[2]], 8), ("a", [[1]], 9), ("a", [[2], [1]], 8)]
    assert len({path for run in runs for path in distil.response_paths(tmp_path, *run)}) == 4
