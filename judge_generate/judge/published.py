"""Reads the pickled heads that the AutoJudge and SelfJudge scripts save, without running anything in them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..pickles import as_array, load_inert
from .config import JudgeConfig
from .head import Judge
from .identity import ModelIdentity


class PublishedHead(NamedTuple):
    arrays: dict[str, np.ndarray]  # under our names
    threshold: float  # 0, which is lossless, unless the file has one that was set by recall
    thresholds: list[float]  # all that the file lists
    method: str

    @classmethod
    def read(cls, path: Path) -> "PublishedHead":
        content = path.read_bytes()
        try:
            fields = load_inert(content)
            named = [fields[key] for key in ("min_recall_threshold", "youden_threshold") if key in fields]
            listed = as_array(fields.get("thresholds", named)).ravel().tolist()
            threshold = as_array(fields.get("min_recall_threshold", 0)).item()
            return cls(_arrays(fields), threshold, listed, "selfjudge" if named else "autojudge")
        except Exception as error:  # a pickle can go wrong in any way
            raise ValueError(
                f"{path} is not a head of AutoJudge or SelfJudge: a pickled dict with `model` and `scaler`, or with "
                f"`mean`, `scale`, `weights` and `bias` ({error!r:.200}). Nothing in it was run."
            ) from error

    def judge(self, target: ModelIdentity, draft: ModelIdentity, strict_tokens: list[int]) -> Judge:
        """The file does not say what its head reads, but the width does."""
        width = len(self.arrays["weight"])
        layouts = {
            target.hidden_size: ["target_state"],
            draft.hidden_size + target.hidden_size: ["draft_state", "target_state"],
        }
        if width not in layouts:
            raise ValueError(
                f"This head reads {width} features, but the target's state has {target.hidden_size} and the draft's "
                f"{draft.hidden_size}. Give the models that it was trained for."
            )
        arrays = dict(self.arrays)
        if len(layouts[width]) == 2:
            # Some scalers cover the states at the target's token too, which come last.
            arrays |= {name: arrays[name][:width] for name in ("mean", "scale")}
        training = {"method": self.method, "converted": True, "published_thresholds": self.thresholds}
        config = JudgeConfig(target, draft, layouts[width], self.threshold, strict_tokens, training)
        return Judge(config, {name: torch.tensor(array) for name, array in arrays.items()})


def _arrays(fields: dict[str, Any]) -> dict[str, np.ndarray]:
    if "model" in fields:
        model, scaler = fields["model"], fields["scaler"]
        if not model.name.startswith("LogisticRegression") or scaler.name != "StandardScaler":
            raise TypeError(f"it holds a {model.name} and a {scaler.name}")
        if as_array(model.state["classes_"]).tolist() != [0, 1]:
            raise ValueError("its classes are not 0 and 1")
        weight, bias = as_array(model.state["coef_"]), as_array(model.state["intercept_"])
        mean = as_array(scaler.state["mean_"]) if scaler.state["with_mean"] else np.zeros(weight.size)
        scale = as_array(scaler.state["scale_"]) if scaler.state["with_std"] else np.ones(weight.size)
    else:
        mean, scale, weight, bias = (as_array(fields[name]) for name in ("mean", "scale", "weights", "bias"))
    return {"mean": mean, "scale": scale, "weight": weight.ravel(), "bias": bias.reshape(())}
