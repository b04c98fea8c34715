from decimal import Decimal

import pytest
from tiny import tiny_tokenizer

from judge_generate.tasks import resolve_task
from judge_generate.tasks.task import read_examples

GSM8K = resolve_task("gsm8k")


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
    row = {"question": "5 6", "answer": "1 + 1 #### 2"}
    assert read_examples([row], GSM8K, tokenizer) == [(0, [5, 6], 2)]
    tokenizer.chat_template = "{% for m in messages %}10 {{ m.content }} {% endfor %}{{ 11 if add_generation_prompt }}"
    chat = {"messages": [{"role": "system", "content": "3"}, {"role": "user", "content": "4"}]}
    assert read_examples([row, chat], GSM8K, tokenizer) == [(0, [10, 5, 6, 11], 2), (1, [10, 3, 10, 4, 11], None)]
