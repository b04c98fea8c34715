"""HumanEval (Chen et al. 2021), MBPP (Austin et al. 2021) and LiveCodeBench (Jain et al. 2024)."""

import base64
import json
import os
import re
import zlib
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from textwrap import dedent
from typing import Any, NamedTuple

from ..pickles import load_inert
from .sandbox import run_python, sandbox_problem
from .task import Columns, Prompt, Task, as_list

FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
DEFINITION = re.compile(r"^(?:def|class) ", re.MULTILINE)
PASSED = "<the test ran to its end>"
# LeetCode's own judge imports these for every solution.
LEETCODE_IMPORTS = "".join(
    f"import {name}\nfrom {name} import *\n"
    for name in ("bisect", "collections", "functools", "heapq", "itertools", "math", "string", "typing")
)


class Case(NamedTuple):
    """With an `output`, the code is a program. Without, it is a module, and `check` must run to its end after it."""

    setup: str = ""
    check: str = ""
    stdin: str = ""
    output: str | None = None


@dataclass(frozen=True)
class CodeTask(Task):
    """The answer is the number of tests that pass before one fails.

    Code that fails the first has no answer: no swap could make it worse, so every mismatch would look harmless.
    """

    allow_unsandboxed: bool = False

    def cases(self, row: Columns) -> list[Case]:
        raise NotImplementedError

    def answer_of(self, response: str, row: Columns) -> int | None:
        self.check()
        code, sandboxed = find_code(response), sandbox_problem() is None
        return sum(1 for _ in takewhile(lambda case: _passes(code, case, sandboxed), self.cases(row))) or None

    def reference(self, row: Columns) -> int:
        if not (count := len(self.cases(row))):
            raise ValueError("it has no tests")
        return count

    def depends_on(self, row: Columns) -> Any:
        return [tuple(case) for case in self.cases(row)]

    def check(self) -> None:
        if os.name == "nt":
            raise ValueError(f"The task {self.name!r} runs generated code, which Windows cannot limit. Use WSL.")
        if not self.allow_unsandboxed and (problem := sandbox_problem()):
            raise ValueError(
                f"The task {self.name!r} runs generated code, which needs a sandbox, but {problem}. Install bubblewrap "
                "or, on a machine that you can afford to lose, set `allow_unsandboxed_code=True` "
                "(--allow-unsandboxed-code)."
            )


def find_code(response: str) -> str:
    """The last Python block that defines something, since later ones tend to show its use. Else the longest."""
    blocks = [dedent(code) for language, code in FENCED.findall(response) if re.fullmatch("(?i)|py(thon3?)?", language)]
    definitions = [code for code in blocks if DEFINITION.search(code)]
    return definitions[-1] if definitions else max(blocks, key=len, default=response)


@lru_cache(maxsize=64)  # most swaps change only the prose around the code
def _passes(code: str, case: Case, sandboxed: bool) -> bool:
    if case.output is not None:
        printed = run_python(code, case.stdin, sandboxed=sandboxed)
        return printed is not None and _lines(printed) == _lines(case.output)
    program = f"__name__ = 'solution'\nexec({case.setup!r})\nexec({code!r})\nexec({case.check!r})\nprint({PASSED!r})"
    return (run_python(program, sandboxed=sandboxed) or "").endswith(PASSED + "\n")


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


class HumanEval(CodeTask):
    def phrase(self, question: str, row: Columns) -> str:
        return (
            f"Complete this function. Give all of it, in one Python code block.\n\n```python\n{question.strip()}\n```"
        )

    def cases(self, row: Columns) -> list[Case]:
        # The prompt has the imports and helpers that the function may use.
        return [Case(row["prompt"], f"{row['test']}\ncheck({row['entry_point']})")]


class Mbpp(CodeTask):
    @property
    def prompt_columns(self) -> list[str]:
        return [*super().prompt_columns, "text"]  # the full set's name for it

    def prompt(self, row: Columns) -> Prompt | None:
        return super().prompt({"prompt": row.get("text"), **row})

    def phrase(self, question: str, row: Columns) -> str:
        return f"{question}\nYour Python code should pass this test:\n{self.cases(row)[0].check.strip()}"

    def cases(self, row: Columns) -> list[Case]:
        imports, fixtures = "\n".join(as_list(row.get("test_imports") or [])), row.get("test_setup_code") or ""
        return [Case(imports, f"{fixtures}\n{test}") for test in as_list(row["test_list"])]


class LiveCodeBench(CodeTask):
    def phrase(self, question: str, row: Columns) -> str:
        if row.get("starter_code"):
            return f"{question}\n\nComplete this, in one Python code block.\n\n```python\n{row['starter_code']}\n```"
        return f"{question}\n\nIn one code block, write a Python program that reads stdin and prints the answer."

    def cases(self, row: Columns) -> list[Case]:
        tests = as_list(row["public_test_cases"]) + as_list(_unpacked(row.get("private_test_cases") or "[]"))
        function = json.loads(row.get("metadata") or "{}").get("func_name")
        if function is None:
            return [Case(stdin=test["input"], output=test["output"]) for test in tests]
        return [Case(LEETCODE_IMPORTS + "from builtins import pow", _call(function, test)) for test in tests]


def _unpacked(tests: Any) -> Any:
    """Large private tests are JSON that has been pickled, compressed and put in base 64."""
    is_packed = isinstance(tests, str) and not tests.startswith("[")
    return load_inert(zlib.decompress(base64.b64decode(tests))) if is_packed else tests


def _call(function: str, test: dict[str, str]) -> str:
    """The input has one JSON argument a line. The result goes through JSON too, so that tuples equal lists."""
    return (
        f"import json\nresult = getattr(Solution(), {function!r})(*map(json.loads, {test['input'].splitlines()!r}))\n"
        f"assert json.loads(json.dumps(result)) == json.loads({test['output']!r})"
    )


HUMANEVAL = HumanEval("humaneval")
MBPP = Mbpp("mbpp")
LIVECODEBENCH = LiveCodeBench("livecodebench", prompt_column="question_content")
