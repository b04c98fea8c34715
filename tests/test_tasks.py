import base64
import json
import pickle
import zlib
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_tokenizer

from judge_generate.tasks import BUILT_IN, GSM8K, resolve_task
from judge_generate.tasks import code as code_module
from judge_generate.tasks.examples import Examples
from judge_generate.tasks.sandbox import sandbox_problem
from judge_generate.tasks.text import rouge_l

needs_sandbox = pytest.mark.skipif(sandbox_problem() is not None, reason=str(sandbox_problem()))


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("2 + 2 = 4\n#### 72", 72),
        ("She has $1,200.50.", Decimal("1200.5")),
        ("It is 72.00", 72),
        ("so 10-5", 5),
        ("It fell to -3.", -3),
        ("a balance of -$4", -4),
        ("1,2,3", 3),
        ("about .5 of it", Decimal("0.5")),
        (r"\boxed{38}", 38),
        ("no idea", None),
    ],
)
def test_the_gsm8k_answer_is_the_last_number(response, expected):
    assert GSM8K.answer(response) == expected


def test_prompts_go_through_the_chat_template_where_there_is_one():
    tokenizer = tiny_tokenizer()

    def prompts(*rows):
        return [example.prompt for example in Examples([GSM8K], [rows], tokenizer)]

    assert prompts({"question": "5 6"}) == [[5, 6]]
    tokenizer.chat_template = "{% for m in messages %}10 {{ m.content }} {% endfor %}{{ 11 if add_generation_prompt }}"
    chat = [{"role": "system", "content": "3"}, {"role": "user", "content": "4"}]
    assert prompts({"question": "5 6"}, {"messages": chat}) == [[10, 5, 6, 11], [10, 3, 10, 4, 11]]
    answered = [*chat, {"role": "assistant", "content": "9"}]
    assert prompts({"messages": json.dumps(chat)}, {"messages": answered}) == [[10, 3, 10, 4, 11]] * 2


@pytest.mark.parametrize(
    ("response", "reference", "score"),
    [
        (r"So it is $\boxed{0.5}$, after 3 steps.", r"\frac{1}{2}", 1),
        (r"\boxed{(3, \frac{\pi}{2})}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        (r"\boxed{3}", "4", 0),
        ("I cannot tell.", "4", 0),
    ],
)
def test_maths_answers_are_compared_by_value(response, reference, score):
    assert BUILT_IN["math500"].score(response, {"answer": reference}) == score


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("Option A is wrong. The answer is C.", "C"),
        ("The answer is (B) because option D fails.", "B"),
        ("**Answer:** D", "D"),
        ("B. two", "B"),
        ("The correct choice is B", "B"),
        ("The answer is A because it fits.", "A"),
        ("The answer is A bit unclear.", None),
        ("A group has an order.", None),
        ("The answer is X.", None),
    ],
)
def test_the_chosen_letter_is_found(response, letter):
    assert BUILT_IN["mmlu"].answer_of(response, {"choices": list("wxyz")}) == letter


@pytest.mark.parametrize("answer", [0, "0", "a"])
def test_a_choice_is_given_by_index_or_by_letter(answer):
    task, row = BUILT_IN["mmlu"], {"question": "Which?", "choices": '["one", "two"]', "answer": answer}
    assert "Which?\n\nA. one\nB. two\n" in task.prompt(row)
    assert (task.score("The answer is A", row), task.score("The answer is B", row)) == (1, 0)


def longest_common_subsequence(first, second):
    if not first or not second:
        return 0
    if first[0] == second[0]:
        return 1 + longest_common_subsequence(first[1:], second[1:])
    return max(longest_common_subsequence(first[1:], second), longest_common_subsequence(first, second[1:]))


@given(*[st.lists(st.sampled_from(["cat", "Hund", "кот", "7"]), min_size=1, max_size=6)] * 2)
def test_rouge_l_is_the_f1_of_the_longest_common_subsequence(first, second):
    expected = 2 * longest_common_subsequence(first, second) / (len(first) + len(second))
    assert rouge_l(" ".join(first), ", ".join(second).upper()) == pytest.approx(expected)


def test_text_tasks_read_their_datasets_columns():
    summary, chat = BUILT_IN["cnn_dailymail"], BUILT_IN["open_ended"]
    row = {"article": "Long text.", "highlights": "a b c d"}
    assert summary.prompt(row).endswith("\n\nLong text.")
    assert summary.score("a b x y", row) == pytest.approx(0.5)
    assert summary.same_answer("a b c d", "a b c x") and not summary.same_answer("a b c d", "a b x y")
    assert chat.prompt({"instruction": "Why?", "context": "Because."}) == "Why?\n\nBecause."
    assert chat.prompt({"instruction": "Why?", "prompt": "How?"}) == "How?"
    assert chat.score("So.", {"instruction": "Why?", "response": "So."}) is None


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\nUse it so:\n```python\nprint(unknown)\n```"


HUMANEVAL = {
    "prompt": 'import math\ndef root(x):\n    """The root."""\n',
    "test": "def check(f):\n    assert f(9) == 3",
    "entry_point": "root",
}
MBPP = {"prompt": "Double it.", "test_imports": [], "test_list": ["assert f(0) == 0", "assert f(3) == 6"]}
PRIVATE = base64.b64encode(zlib.compress(pickle.dumps(json.dumps([{"input": "5\n", "output": "10\n"}])))).decode()
STDIN = {"public_test_cases": json.dumps([{"input": "2\n", "output": "4\n"}]), "private_test_cases": PRIVATE}
FUNCTIONAL = {
    "public_test_cases": json.dumps([{"input": '[1, 2]\n"x"', "output": '[2, "x"]'}]),
    "metadata": '{"func_name": "last"}',
}


@needs_sandbox
@pytest.mark.parametrize(
    ("name", "row", "response", "answer", "score"),
    [
        ("humaneval", HUMANEVAL, fenced("def root(x):\n    return math.sqrt(x)"), 1, 1),
        ("humaneval", HUMANEVAL, fenced("def root(x):\n    return x"), None, 0),
        ("humaneval", HUMANEVAL, fenced("def root(x):\n    exit(0)"), None, 0),
        ("mbpp", MBPP, fenced("def f(x):\n    return 2 * x\nif __name__ == '__main__':\n    input()"), 2, 1),
        ("mbpp", MBPP, "```\ndef f(x):\n    return x * x", 1, 0),
        ("mbpp", MBPP, "I cannot.", None, 0),
        ("livecodebench", STDIN, "```python\nprint(2 * int(open(0).read()), '')\n```", 2, 1),
        ("livecodebench", STDIN, "```python\nif __name__ == '__main__':\n    print(int(input()) ** 2)\n```", 1, 0),
        ("livecodebench", FUNCTIONAL, fenced("class Solution:\n  def last(self, a: List, b): return a[-1], b"), 1, 1),
    ],
)
def test_the_answer_of_code_is_the_outcome_of_its_tests(name, row, response, answer, score):
    assert (BUILT_IN[name].answer_of(response, row), BUILT_IN[name].score(response, row)) == (answer, score)


def test_without_a_sandbox_code_runs_only_on_request(monkeypatch, tmp_path):
    monkeypatch.setattr(code_module, "sandbox_problem", lambda: "it is missing")
    response = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(x): return 2 * x"
    with pytest.raises(ValueError, match=r"needs a sandbox, but it is missing.*allow_unsandboxed_code"):
        resolve_task("mbpp").score(response, MBPP)
    assert not (tmp_path / "ran").exists()
    assert resolve_task("mbpp", allow_unsandboxed_code=True).score(response, MBPP) == 1
    assert (tmp_path / "ran").exists()
