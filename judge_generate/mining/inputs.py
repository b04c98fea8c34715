"""Checks users' rows. None of this needs a model's weights, so the command can do it before they load."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import compat
from ..compat import CausalLM
from ..decoding.arguments import check_length
from ..drafters.drafting import Drafting
from ..tasks import Task, resolve_task
from ..tasks.examples import Example, Rows, blaming
from .given import GivenExample
from .miner import ExampleList


def each_of(examples: ExampleList) -> Iterator[Example]:
    return (examples[index] for index in range(len(examples)))


def pair_up(task: Any, dataset: Any, allow_unsandboxed_code: bool) -> tuple[list[Task], list[Rows]]:
    """Tasks and their datasets. One task may serve several."""
    is_list = isinstance(dataset, list | tuple) and dataset and not isinstance(dataset[0], Mapping | str | int)
    datasets = list(dataset) if is_list else [dataset]
    tasks = list(task) if isinstance(task, list | tuple) else [task] * len(datasets)
    if len(tasks) != len(datasets):
        raise ValueError(f"Give one dataset for each task, as a list. Got {len(datasets)} for {len(tasks)} tasks.")
    return [resolve_task(each, allow_unsandboxed_code) for each in tasks], datasets


def dataset_names(datasets: Sequence[Any]) -> list[str]:
    """One that was read from a file is named only after its format."""
    infos = [dataset.info for dataset in datasets if hasattr(dataset, "builder_name")]
    return list(
        dict.fromkeys(each.dataset_name for each in infos if each.dataset_name not in (None, each.builder_name))
    )


def check_fit(examples: ExampleList, model: CausalLM, drafting: Drafting, max_new_tokens: int) -> None:
    configs = [compat.text_config(each) for each in (model, drafting.language_model(model)) if each is not None]
    check_length(model, check_examples(examples, configs, max_new_tokens))


def check_examples(examples: ExampleList, configs: Sequence[Any], max_new_tokens: int) -> int:
    """Returns the most tokens that a row may reach. `configs` has the target's first."""
    context, vocab_size, longest = min(map(compat.configured_context_length, configs)), configs[0].vocab_size, 0
    for example in each_of(examples):
        tokens, needed = example.prompt, len(example.prompt) + max_new_tokens
        if isinstance(example, GivenExample):
            tokens = example.prompt + example.response + [label.draft_token for label in example.labels]
            needed = len(example.prompt) + len(example.response)
        else:
            with blaming(example.name, example.row):
                example.task.reference(example.row)
        if needed > context:
            raise ValueError(
                f"{example.name} needs {needed} tokens with its response, but the models read at most {context}. "
                "Shorten or drop it, or lower `max_new_tokens`."
            )
        if not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise ValueError(
                f"{example.name} has a token outside the target's {vocab_size}. Use the target's own tokenizer."
            )
        longest = max(longest, needed)
    return longest
