"""Puts the two judges into the package, each with its threshold and its measured cost."""

import os

from judge_generate import Calibration
from judge_generate.judge.files import BUNDLED

from . import judges
from .benchmarks import OTHERS, report_on

NAMES = {"AutoJudge": "gsm8k", "SelfJudge": "general"}


def bundle(bench):
    for family, threshold in bench.load("thresholds")["bundled"].items():
        judge = judges.load(bench, NAMES[family])
        judge.threshold = threshold
        if family == "AutoJudge":
            judge.config.calibration = Calibration(**bench.load("calibrations")[0])
        for report in (report_on(bench, name) for name in ("gsm8k", *OTHERS)):
            for name, row in report.settings.items():
                if row["family"] == family:
                    judge.config.record_quality(report.card_entry(name))
        if bench.is_main:
            judge.save_pretrained(os.path.relpath(BUNDLED / f"smollm2-1.7b-{NAMES[family]}"))  # the card shows the path
