"""Time and peak memory of fitting a head on synthetic labels, read from a store on disk. See docs/benchmarks.md."""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from judge_generate.feature_names import SIGNALS
from judge_generate.mining.store import Label, LabelStore, Search
from judge_generate.training.fit import CANDIDATES, fit_head
from judge_generate.training.labels import gather_labels

LABELS_PER_PROMPT = 40
FACTORS = 64  # real states are correlated, which slows a solver down


def fill(store, prompts, widths):
    torch.manual_seed(0)
    loadings = {name: torch.randn(FACTORS, width) / FACTORS**0.5 for name, width in widths.items()}
    for prompt_id in range(prompts):
        factors = torch.randn(LABELS_PER_PROMPT, FACTORS)
        features = {name: factors @ each + torch.randn(len(factors), each.shape[1]) for name, each in loadings.items()}
        important = (factors[:, 0] + torch.randn(len(factors)) > 1).tolist()
        store.save_features(prompt_id, features)
        store.save(Search(prompt_id, "", [], "mined", labels=[Label(0, 0, 0, each) for each in important]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=100_000)
    parser.add_argument("--target-width", type=int, default=8192)
    parser.add_argument("--draft-width", type=int, default=2048)
    options = parser.parse_args()

    prompts = options.labels // LABELS_PER_PROMPT
    widths = {"target_state": options.target_width, "draft_state": options.draft_width} | dict.fromkeys(SIGNALS, 1)
    with tempfile.TemporaryDirectory() as folder:
        store = LabelStore(Path(folder))
        fill(store, prompts, widths)
        start = time.perf_counter()
        labels = gather_labels(store, [SimpleNamespace(prompt=[number]) for number in range(prompts)])
        fit = fit_head(labels, CANDIDATES, seed=0)
        fit.report(fit.threshold_at_recall(0.9))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    print(f"{time.perf_counter() - start:.0f} s, peak {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
