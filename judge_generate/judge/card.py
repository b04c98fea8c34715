"""The model card, written from the config so that the two cannot disagree."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ..storage import write_atomically
from .config import JudgeConfig
from .files import CARD

MARKER = "<!-- Written by Judge.save_pretrained. Delete this line to keep your edits. -->"


def write_card(config: JudgeConfig, folder: Path) -> None:
    path = folder / CARD
    if not path.exists() or MARKER.encode() in path.read_bytes():
        write_atomically(path, render_card(config).encode())


def render_card(config: JudgeConfig) -> str:
    metadata = ModelCardData(library_name="judge_generate", tags=["speculative-decoding", "judge-decoding"])
    sections = [
        f"---\n{metadata.to_yaml()}\n---\n{MARKER}",
        f"# A judge for {_code(config.target.name)}",
        f"It keeps a token drafted by {_code(config.draft.name)} that the target would not have chosen when "
        f"P(important) < {config.threshold:.3g}. It reads {', '.join(map(_code, config.features))}.",
        "```python\nfrom judge_generate import Judge\n\n"
        'judge = Judge.from_pretrained("this folder, or its Hub id")\n'
        "model.generate(**inputs, assistant_model=draft, judge=judge)\n```",
        "## Cost in quality",
        *_quality(config),
        *(_training(config.training) if "held_out" in config.training else ()),
        "## Limits",
        "Its output differs from the target's. The figures hold for this pair, for greedy decoding and for prompts "
        "like those measured. `judge_threshold=0` is lossless.",
    ]
    return "\n\n".join(sections) + "\n"


def _quality(config: JudgeConfig) -> list[str]:
    lines = []
    if not any(entry["threshold"] == config.threshold for entry in config.quality):
        lines.append(
            "**Not measured at this threshold.** Harm adds up along a response: measure before you rely on it."
        )
    if config.quality:
        header = ["Rows", "Threshold", "Right, lossless", "Right, judged", "Drop, points (95%)", "Tokens a round"]
        rows = [
            [
                _code(entry["rows"]),
                f"{entry['threshold']:.3g}" + (" (stored)" if entry["threshold"] == config.threshold else ""),
                f"{entry['lossless']['right']} of {entry['prompts']}",
                f"{entry['judged']['right']} of {entry['prompts']}",
                "{:.1f} ({:.1f} to {:.1f})".format(*(100 * each for each in (entry["drop"], *entry["interval"]))),
                f"{entry['lossless']['tokens_per_round']:.2f} to {entry['judged']['tokens_per_round']:.2f}",
            ]
            for entry in config.quality
        ]
        lines += [_table(header, rows), "Whole responses, compared in pairs. No bound on the drop is certified."]
    return lines


def _training(training: dict[str, Any]) -> list[str]:
    held_out = training["held_out"]
    rows = [
        [
            name,
            "{:.3f} ({:.3f} to {:.3f})".format(figures["auc"], *figures["auc_interval"]),
            f"{figures['kept_at_90_recall']:.1%}",
            f"{figures['recall']:.1%}",
        ]
        for name, figures in (("this head", held_out["head"]), ("the margin alone", held_out["margin"]))
    ]
    kept = f"Recall with {held_out['kept']:.1%} kept (threshold {held_out['threshold']:.3g})"
    return [
        "## Training",
        f"{training['labels']} mismatches from {training['prompts']} prompts of the task {_code(training['task'])}, "
        f"model-labelled by {_code(training['method'])}; {training['important']} are important. The figures are "
        "cross-validated by prompt, on the folds that also chose the regularisation.",
        _table(["Predictor", "AUC (95%)", "Kept at 90% recall", kept], rows),
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _code(text: str) -> str:
    """Users' text as a code span that it cannot break out of."""
    return "`" + (re.sub(r"[`|\s]+", " ", text).strip() or "unnamed") + "`"
