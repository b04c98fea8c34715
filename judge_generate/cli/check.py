"""`check`: whether a pair of models is worth a judge."""

import random
from argparse import Namespace

from datasets import Dataset

from ..evaluation.forecast import forecast
from ..mining.inputs import check_examples, check_fit
from ..tasks import resolve_task
from ..tasks.examples import Examples
from .models import load_pair, read_pair
from .sources import read_sources

SOURCE_OPTIONS = ("task", "subset", "split", "prompt_column", "encoding", "max_rows")
MIXED_PROMPTS = [
    "A cinema sells adult tickets for $11 and child tickets for $6. A group of 14 pays $119. How many are children?",
    "Mia reads 18 pages a day on weekdays and twice as many at weekends. How many pages does she read in three weeks?",
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Write a SQL query that finds the five customers who spent the most last month.",
    "Why is the sea salty, while most lakes are not?",
    "Write a short, polite email that asks a colleague to move tomorrow's meeting to Friday.",
    "Give me three tips for a first long bicycle tour.",
    "Summarise this in two sentences: The town council voted on Tuesday to close the old river bridge to cars from "
    "March. Engineers found cracks in two of its piers last autumn, and repairs are expected to take a year. Buses "
    "will use the ring road, which adds ten minutes. Shopkeepers on the east bank fear that they will lose trade.",
]


def check(options: Namespace) -> None:
    if options.data:
        tasks, datasets = read_sources(options)
    elif unused := [name for name in SOURCE_OPTIONS if getattr(options, name)]:
        raise ValueError(f"--{unused[0].replace('_', '-')} needs --data. Give your prompts, or leave it out.")
    else:
        tasks, datasets = [None], [Dataset.from_dict({"prompt": MIXED_PROMPTS})]
    tokenizer, configs = read_pair(options)
    examples = Examples([resolve_task(each) for each in tasks], datasets, tokenizer)
    chosen = [examples[i] for i in random.Random(0).sample(range(len(examples)), min(options.prompts, len(examples)))]
    check_examples(chosen, configs, options.max_new_tokens)

    model, drafting = load_pair(options)
    drafting.check_saved(model, tokenizer)
    check_fit(chosen, model, drafting, options.max_new_tokens)
    result = forecast(model, drafting.assistant_model, [each.prompt for each in chosen], options.max_new_tokens)
    print(f"The pair is compatible.\n{result}")
    if not options.data:
        print("\nThese were mixed prompts of ours. Agreement varies with the subject, so give your own with --data.")
