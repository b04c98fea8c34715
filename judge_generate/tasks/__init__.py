"""Tasks: what to ask, and which part of a response is its answer."""

import hashlib
from collections.abc import Callable
from types import CodeType
from typing import Any

from .gsm8k import GSM8K
from .task import Task

BUILT_IN = {GSM8K.name: GSM8K}


def resolve_task(task: str | Task | Callable[[str], Any]) -> Task:
    if isinstance(task, Task):
        return task
    if callable(task):
        return Task(name=_function_name(task), answer=task)
    if isinstance(task, str) and task in BUILT_IN:
        return BUILT_IN[task]
    raise ValueError(
        f"`task` must be one of {sorted(BUILT_IN)}, a Task, or a function from a response to its answer; got {task!r}."
    )


def _function_name(function: Callable[[str], Any]) -> str:
    """A run resumes only under the same name, and every lambda has the same one. So add a digest of the code."""
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    if code is None:
        return name
    # The text of a set or of nested code differs from one process to the next.
    constants = [each for each in code.co_consts if not isinstance(each, CodeType | frozenset)]
    return f"{name} {hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:8]}"
