"""Trains the SmolLM2 judges and compares them with the free rules. Every stage resumes. See docs/experiment.md."""

import argparse
from pathlib import Path

from benchmark_rows import DATA_HELP
from experiment import benchmarks, bundle, drafters, judges, label_figures, quantised, remedies, thresholds
from experiment.bench import Bench

STAGES = {
    "train": judges.train,
    "thresholds": thresholds.choose,
    "calibrate": thresholds.calibrate,
    "labels": label_figures.measure,
    "remedies": remedies.measure,
    "gsm8k": benchmarks.gsm8k,
    "others": benchmarks.others,
    "speed": benchmarks.speed,
    "bundle": bundle.bundle,
    "quantised": quantised.measure,
    "drafters": drafters.measure,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="(default: all, in order)")
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    options = parser.parse_args()
    bench = Bench(options.data, options.runs)
    for stage in options.stages:
        STAGES[stage](bench)


if __name__ == "__main__":
    main()
