import threading
from contextlib import suppress

import pytest
import torch
from hub_server import Hub
from huggingface_hub import constants, hf_api
from hypothesis import settings
from tiny import tiny_pair, tiny_tokenizer
from transformers import dynamic_module_utils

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real clients, pointed at the stand-in and at empty caches, with no token of the user's."""
    datasets = pytest.importorskip("datasets")
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,  # a huge one of the user's overflows in httpcore2
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers the first endpoint
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        server.shutdown()
