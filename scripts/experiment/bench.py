"""The models, rows and folders that every stage shares."""

from functools import cache, cached_property
from pathlib import Path

from benchmark_rows import load_rows
from transformers import AutoTokenizer

from judge_generate import Evaluator, optimize
from judge_generate.cli.demo import DEMO_DRAFT, DEMO_TARGET
from judge_generate.cli.models import load_model
from judge_generate.mining.processes import processes
from judge_generate.storage import read_json, write_json

WINDOW = 8
LARGER_DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct"
MBPP_TEST_IDS = range(11, 511)


@cache
def optimized(name, role):
    return optimize(load_model(name), role=role)


class Bench:
    def __init__(self, data: Path | None, runs: Path):
        self.data = data
        self.runs = runs
        self.folder = runs / "smollm2-1.7b-experiment"
        self.is_main = processes().is_main

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(DEMO_TARGET)

    def models(self, draft=DEMO_DRAFT):
        return optimized(DEMO_TARGET, "target"), optimized(draft, "draft"), self.tokenizer

    def rows(self, name):
        return list(load_rows(name, self.data))

    def evaluator(self, task, draft=DEMO_DRAFT, folder="", **options):
        options = {"batch_size": 12, "num_assistant_tokens": WINDOW} | options
        return Evaluator(*self.models(draft), task, output_dir=self.folder / folder, **options)

    def save(self, name, result):
        if self.is_main:
            write_json(self.folder / f"{name}.json", result, indent=1)
        processes().wait()

    def load(self, name):
        return read_json(self.folder / f"{name}.json")
