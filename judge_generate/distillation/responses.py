"""The target's own responses, with the final states from which it chose each token."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .. import compat
from ..compat import CausalLM
from ..decoding.loop import Decoder, Job
from ..decoding.rows import Row
from ..drafters.drafting import Drafting
from ..judge.files import read_weights
from ..judge.identity import ModelIdentity
from ..mining.run_folder import RunFolder, progress_bar
from ..storage import write_atomically
from ..tasks.examples import digest_of


class Text(NamedTuple):
    tokens: Tensor
    states: Tensor  # at each token but the last
    start: int  # of the response

    @classmethod
    def read(cls, path: Path, device: torch.device | str = "cpu") -> "Text":
        stored = read_weights(path)
        return cls(stored["tokens"].to(device), stored["states"].to(device, torch.float32), int(stored["start"]))


def respond(
    model: CausalLM, drafting: Drafting, prompts: Sequence[list[int]], folder: Path, max_new_tokens: int, slots: int
) -> list[Path]:
    """A file for each distinct prompt. Those that `folder` holds are not decoded again."""
    RunFolder(folder).claim({"target": ModelIdentity.of(model)}, {"max_new_tokens": max_new_tokens})
    prompt_of = {folder / "texts" / f"{digest_of(each)}.safetensors": each for each in prompts}
    missing = [path for path in prompt_of if not path.exists()]
    drafter = drafting.drafter(model, slots)
    drafter.taps = [compat.text_config(model).num_hidden_layers]
    decoder = Decoder(model, drafter, compat.stop_token_ids(model.generation_config))

    def job(row: Row, path: Path, bar: tqdm) -> Job:
        yield
        states = decoder.target.tapped[row.slot, : len(row.tokens) - 1].to("cpu", torch.float16, copy=True)
        text = {"tokens": torch.tensor(row.tokens), "states": states, "start": torch.tensor(row.prompt_length)}
        write_atomically(path, safetensors.torch.save(text))
        bar.update()

    def jobs(bar: tqdm) -> Iterator[tuple[Row, Job]]:
        for path in missing:
            row = Row(prompt_of[path], len(prompt_of[path]) + max_new_tokens)
            yield row, job(row, path, bar)

    with progress_bar("Responding", len(prompt_of), len(prompt_of) - len(missing), not missing) as bar:
        decoder.run(jobs(bar))
    return list(prompt_of)
