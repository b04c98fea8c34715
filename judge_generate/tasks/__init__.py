"""Tasks: what to ask, which part of a response is its answer, and how good it is."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any

from .choice import MMLU
from .code import HUMANEVAL, LIVECODEBENCH, MBPP, CodeTask
from .maths import GSM8K, MATH_500
from .task import Task
from .text import CNN_DAILYMAIL, NO_TASK, OPEN_ENDED

TaskLike = str | Task | Callable[[str], Any]

BUILT_IN = {
    task.name: task for task in (GSM8K, MATH_500, MMLU, HUMANEVAL, MBPP, LIVECODEBENCH, CNN_DAILYMAIL, OPEN_ENDED)
}


def resolve_task(task: TaskLike | None, allow_unsandboxed_code: bool = False) -> Task:
    if task is None:
        return NO_TASK
    if callable(task):
        return Task(getattr(task, "__name__", type(task).__name__), task)
    found = BUILT_IN.get(task) if isinstance(task, str) else task
    if not isinstance(found, Task):
        raise ValueError(
            f"`task` must be one of {list(BUILT_IN)}, a Task, or a function from a response to its answer; "
            f"got {task!r}."
        )
    return replace(found, allow_unsandboxed=True) if allow_unsandboxed_code and isinstance(found, CodeTask) else found


def task_identity(task: Task) -> str:
    """A run resumes only with the same task, and a name says too little: every lambda has the same one."""
    built_in = BUILT_IN.get(task.name, NO_TASK)
    if type(built_in) is type(task) and built_in.answer is task.answer:
        return task.name
    methods = [getattr(type(task), name) for name in ("answer_of", "same_answer", "reference", "score")]
    own = [task.answer, *(each for each in methods if not each.__module__.startswith(__name__))]
    return f"{task.name} {hashlib.sha256(repr(_describe(own)).encode()).hexdigest()[:8]}"


def _describe(value: Any) -> Any:
    """Code and constants, in a form that is the same in every process. Anything that may change is left out."""
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, tuple | list):
        return [_describe(each) for each in value]
    if isinstance(value, CodeType):
        return _describe((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, partial):
        return _describe((value.func, value.args, sorted(value.keywords.items())))
    if hasattr(value, "__code__"):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return _describe((value.__code__, value.__defaults__, [each for each in captured if isinstance(each, str)]))
    return getattr(value, "__qualname__", None)
