"""Long runs: resuming, several processes, and memory."""

import gc
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset
from tiny import random_prompt, tiny_pair
from trainers import PROMPTS, answer, make_trainer, rows_of, stored_features, text

from judge_generate import Task
from judge_generate.cli.main import main
from judge_generate.mining.processes import processes
from judge_generate.mining.run_folder import exclusive
from judge_generate.mining.store import LabelStore
from judge_generate.tasks import resolve_task, task_identity

MANY = [random_prompt(seed) for seed in range(40)]  # three shards


def test_an_interrupted_run_resumes_to_the_same_labels_without_redoing_them(pair, tmp_path):
    calls, limit = [], [None]

    def counting(response):
        calls.append(response)
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        return answer(response)

    whole = make_trainer(pair, tmp_path / "whole", counting)
    expected, total = whole.mine().to_list(), len(calls)
    calls.clear()
    limit[0] = total * 2 // 3
    with pytest.raises(KeyboardInterrupt):
        make_trainer(pair, tmp_path / "cut", counting).mine()
    resumed = make_trainer(pair, tmp_path / "cut", counting, batch_size=2)
    assert resumed.mine().to_list() == expected
    assert len(calls) <= total + 5

    # The labels alone are enough to go on from.
    shutil.rmtree(tmp_path / "cut" / "labels" / "features")
    assert resumed.mine().to_list() == expected
    for prompt_id in {row["prompt_id"] for row in expected}:
        torch.testing.assert_close(*(stored_features(each, prompt_id) for each in (resumed, whole)), atol=1e-4, rtol=0)


def test_a_resume_with_anything_else_is_refused(pair, tmp_path):
    def mine(pair=pair, task=lambda response: response[-1], prompts=PROMPTS[:2], **arguments):
        make_trainer(pair, tmp_path, task, rows_of(prompts), **arguments).mine()

    mine()
    for change, cause in [
        (dict(max_new_tokens=9), "max_new_tokens"),
        (dict(task=lambda response: response[0]), "task"),
        (dict(pair=(pair[0], pair[0])), "draft"),
        (dict(pair=tiny_pair(eos_token_id=7)), "stop_tokens"),
        (dict(prompts=PROMPTS[1:3]), "prompt or reference in row 0"),
    ]:
        with pytest.raises(ValueError, match=f"different {cause}"):
            mine(**change)


def test_tasks_that_differ_only_within_are_told_apart():
    def after(marker):
        return lambda response: response.partition(marker)[2]

    class Own(Task):
        def answer_of(self, response, row):
            return response

    tasks = [after("a"), after("b"), partial(str.split, sep="a"), partial(str.split, sep="b"), "gsm8k", None]
    tasks += [Task("gsm8k", answer), Task("gsm8k", len), Own("gsm8k")]
    assert len({task_identity(resolve_task(task)) for task in tasks}) == len(tasks)
    assert task_identity(resolve_task(after("a"))) == task_identity(resolve_task(tasks[0]))


def test_a_run_that_failed_before_its_first_result_can_be_mended_in_place(pair, tmp_path):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        make_trainer(pair, tmp_path, lambda response: 1 / 0).mine()
    assert len(make_trainer(pair, tmp_path, rows=rows_of(PROMPTS[:2])).mine())


def test_two_runs_cannot_share_a_folder(pair, tmp_path):
    with exclusive(tmp_path, processes()), pytest.raises(ValueError, match="Another run is writing"):
        make_trainer(pair, tmp_path).mine()


def test_a_damaged_or_newer_shard_is_named(pair, tmp_path):
    trainer = make_trainer(pair, tmp_path, rows=rows_of(PROMPTS[:2]))
    trainer.mine()
    shard = tmp_path / "labels" / "shards" / "00000.parquet"
    table = pq.read_table(shard)
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | {b"format_version": b"2"}), shard)
    with pytest.raises(ValueError, match="newer than this release"):
        trainer.mine()
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"00000\.parquet is damaged"):
        trainer.mine()


def test_the_progress_bar_counts_labels_and_estimates_the_time_left(pair, tmp_path, capsys):
    labels = make_trainer(pair, tmp_path, disable_tqdm=False).mine()
    last = capsys.readouterr().err.split("\r")[-1]
    assert "8.0/8 prompts" in last and "<00:00" in last
    assert f"labels={len(labels)}" in last and f"important={sum(labels['important'])}" in last


@pytest.fixture(scope="module")
def options(saved_pair, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "prompts.txt"
    path.write_text("\n".join(map(text, MANY)))
    models = ["--model", saved_pair[0], "--draft", saved_pair[1]]
    return [str(path), *models, "--task", "trainers:answer", "--max-new-tokens", "16"]


def labels_in(folder):
    return Dataset.from_file(str(folder / "labels.arrow")).to_list()


@pytest.fixture(scope="module")
def alone(options, tmp_path_factory):
    main(["mine", *options, "-o", str(folder := tmp_path_factory.mktemp("alone"))])
    return labels_in(folder)


@pytest.fixture
def launch(options, tmp_path):
    environment = {"PYTHONPATH": str(Path(__file__).parent), "HF_DATASETS_CACHE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    started = []

    def start(launcher, name):
        command = [*launcher, "-m", "judge_generate.cli", name, *options, "-o", str(tmp_path / "run")]
        started.append(subprocess.Popen(command, env=os.environ | environment))
        return started[-1]

    yield start
    for process in started:
        process.terminate()


def test_a_killed_process_resumes_to_the_same_labels(options, alone, launch, tmp_path):
    process = launch([sys.executable], "mine")
    while not (tmp_path / "run" / "labels" / "features").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    store = LabelStore(tmp_path / "run" / "labels")
    assert not all(map(store.is_done, store.searches(len(MANY))))
    main(["mine", *options, "-o", str(tmp_path / "run")])
    assert labels_in(tmp_path / "run") == alone


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a GPU for each process, or none")
def test_two_processes_give_the_labels_of_one(alone, launch, tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    # Only --multi_gpu starts several processes without MPI. With no GPU, they use the CPU.
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    assert launch([*launcher, "--main_process_port", port], "train").wait(200) == 0
    assert labels_in(tmp_path / "run") == alone
    output = capfd.readouterr()
    assert "24.0/24 prompts" in output.err  # the first and the third shard
    assert output.out.count("The judge reads") == 1


def test_memory_does_not_grow_with_the_prompts(pair, tmp_path):
    def held_near_the_end(count):
        calls, held = itertools.count(), []

        def measuring(response):
            if next(calls) == count - 8:
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])

        rows = Dataset.from_list(rows_of(random_prompt(seed, 500) for seed in range(count)))
        tracemalloc.start()
        make_trainer(pair, tmp_path / str(count), measuring, rows, max_new_tokens=1, batch_size=1).mine()
        tracemalloc.stop()
        return held[0]

    few = held_near_the_end(16)
    assert held_near_the_end(80) - few < 64 * 1000  # each prompt's tokens would take 4,000 bytes
