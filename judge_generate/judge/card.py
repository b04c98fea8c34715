"""The model card, written from the config so that the two cannot disagree."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ..storage import write_atomically
from ..tables import code_span, markdown_table, points, with_interval
from .config import JudgeConfig
from .files import CARD
from .identity import HUB_ID
from .usage import usage

MARKER = "<!-- Written by Judge.save_pretrained. Delete this line to keep your edits. -->"
METADATA = re.compile(rb"\A---.*?\n---", re.DOTALL)
SOURCES = {
    "autojudge": "model-labelled by AutoJudge (arXiv 2504.20039): important ones changed the task's answer",
    "selfjudge": "model-labelled by SelfJudge (arXiv 2510.02329): important ones made the response much less likely",
    "spans": "from responses with their wrong spans marked (arXiv 2501.19309)",
}


def is_edited(path: Path) -> bool:
    """Whether a card holds someone's own text. The Hub starts a repository with metadata alone."""
    return (
        path.exists() and MARKER.encode() not in (text := path.read_bytes()) and bool(METADATA.sub(b"", text).strip())
    )


def write_card(config: JudgeConfig, folder: Path, source: str) -> None:
    if not is_edited(folder / CARD):
        write_atomically(folder / CARD, render_card(config, source).encode())


def render_card(config: JudgeConfig, source: str) -> str:
    training = config.training
    metadata = ModelCardData(
        library_name="judge_generate",
        base_model=[*dict.fromkeys(each.hub_id for each in (config.target, config.draft) if each.hub_id)] or None,
        datasets=[name for name in training.get("datasets", ()) if "/" in name and HUB_ID.fullmatch(name)] or None,
        tags=["speculative-decoding", "judge-decoding"],
    )
    if metadata.base_model:
        metadata["base_model_relation"] = "adapter"  # left to itself, the Hub takes two base models for a merge
    sections = [
        f"---\n{metadata.to_yaml()}\n---\n{MARKER}",
        f"# A judge for {code_span(config.target.name)}",
        f"It keeps a token drafted by {code_span(config.draft.name)} that the target would not have chosen when "
        f"P(important) < {config.threshold:.3g}. It reads {', '.join(map(code_span, config.features))}.",
        usage(config, source),
        "## Cost in quality",
        *_quality(config),
        *training_section(training),
        "## Limits",
        "Its output differs from the target's. The figures hold for this pair, for greedy decoding and for prompts "
        "like those measured. `judge_threshold=0` is lossless.",
    ]
    return "\n\n".join(sections) + "\n"


def _quality(config: JudgeConfig) -> list[str]:
    if config.calibration is None:
        lines = ["**Never calibrated:** no bound on the drop in quality is certified."]
    else:
        lines = [
            f"At the stored threshold, {config.threshold:g}, this judge is {config.standing}.",
            str(config.calibration),
        ]
    measured = [*config.quality, *(config.calibration.curve if config.calibration else ())]
    if config.threshold and not any(entry["threshold"] == config.threshold for entry in measured):
        lines.append(
            "**Not measured at this threshold.** Harm adds up along a response: measure before you rely on it."
        )
    if config.quality:
        header = ["Rows", "Prompts", "Threshold", "Window", "Measure", "Lossless", "Judged", "Drop, points (95%)"]
        rows = [
            [
                code_span(entry["rows"]),
                str(entry["prompts"]),
                f"{entry['threshold']:g}" + (" (stored)" if entry["threshold"] == config.threshold else ""),
                str(entry["window"] or "default"),
                entry["measure"] + (", too low to tell" if entry["scores_too_low"] else ""),
                *(points(each["quality"]) for each in (entry["lossless"], entry)),
                with_interval(entry["drop"], entry["interval"], points),
                f"{entry['lossless']['tokens_per_round']:.2f} to {entry['tokens_per_round']:.2f}",
            ]
            for entry in config.quality
        ]
        lines += [
            "These are estimates, from whole responses compared in pairs. A score is the task's, out of 100. Agreement "
            "is with the target's own answer.",
            markdown_table([*header, "Tokens a round"], rows),
        ]
    return lines


def training_section(training: dict[str, Any]) -> list[str]:
    if training.get("converted"):
        return ["## Training", _conversion(training)]
    if "held_out" not in training:
        return []
    return ["## Training", *_fit(training), *(_scores(training) if "score_report" in training else ())]


def _fit(training: dict[str, Any]) -> list[str]:
    held_out = training["held_out"]
    data = ", ".join(map(code_span, training.get("datasets", ())))
    task = "" if training["task"] == "none" else f" of {code_span(training['task'])}"
    source = SOURCES.get(training["method"], "labelled beforehand")
    kept = f"Recall with {held_out['kept']:.1%} kept (threshold {held_out['threshold']:.3g})"
    return [
        f"{training['labels']} mismatches from {training['prompts']} prompts{task}{data and f' (data: {data})'}, "
        f"{source}. {training['important']} are important. The figures are cross-validated by prompt, on the folds "
        "that also tuned the head.",
        _predictors({"this head": held_out["head"], "the margin alone": held_out["margin"]}, kept),
    ]


def _scores(training: dict[str, Any]) -> list[str]:
    rule = f"A score above {training['score_threshold']:.3g} counts as unimportant."
    if not (report := training["score_report"]):
        return [f"{rule} The figures above are against those scores. Whether the scores predict harm was not checked."]
    return [
        f"{rule} That was set on {report['labels']} AutoJudge labels from {report['prompts']} prompts, of which "
        f"{report['important']} changed the answer. Here is how well it predicts those. An AUC of 0.5 is chance.",
        _predictors({"the score": report["score"], "the margin alone": report["margin"]}, "Recall, as many kept"),
    ]


def _conversion(training: dict[str, Any]) -> str:
    listed = ", ".join(f"{each:.3g}" for each in training["published_thresholds"]) or "none"
    return f"Converted from a head of {code_span(training['method'])}. Its file's thresholds: {listed}."


def _predictors(predictors: dict[str, dict[str, Any]], recall_title: str) -> str:
    rows = [
        [
            name,
            "{:.3f} ({:.3f} to {:.3f})".format(figures["auc"], *figures["auc_interval"]),
            f"{figures['kept_at_90_recall']:.1%}",
            f"{figures['recall']:.1%}",
        ]
        for name, figures in predictors.items()
    ]
    return markdown_table(["Predictor", "AUC (95%)", "Kept at 90% recall", recall_title], rows)
