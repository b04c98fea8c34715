from contextlib import suppress

import pytest
import torch
from hypothesis import settings
from tiny import tiny_pair, tiny_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models lose more to threads than they gain


@pytest.fixture(scope="session")
def pair():
    """Shared, so tests must not change it."""
    return tiny_pair()


@pytest.fixture(scope="session", autouse=True)
def training_settings(tmp_path_factory):
    with suppress(ImportError):  # the decoding tests run without the `train` extra
        import datasets

        from judge_generate.training import figures

        datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")
        figures.RESAMPLES = 40  # the intervals would otherwise take most of a tiny fit's time


@pytest.fixture(scope="session")
def saved_pair(pair, tmp_path_factory):
    """The folders of the target, with its tokenizer, and of the draft."""
    folder = tmp_path_factory.mktemp("models")
    for name, saved in [("target", pair[0]), ("target", tiny_tokenizer()), ("draft", pair[1])]:
        saved.save_pretrained(folder / name)
    return str(folder / "target"), str(folder / "draft")
