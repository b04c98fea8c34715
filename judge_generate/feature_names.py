"""The names of what a head can read. `features.Mismatches` defines each."""

from collections.abc import Sequence

STATES = ("target_state", "draft_state")
TARGET_SIGNALS = ("margin", "rank", "entropy")
DRAFT_SIGNALS = ("kl", "draft_confidence")
SIGNALS = TARGET_SIGNALS + DRAFT_SIGNALS
FEATURES = STATES + SIGNALS
DRAFT_FEATURES = frozenset({"draft_state", *DRAFT_SIGNALS})
TARGET_FEATURES = tuple(name for name in FEATURES if name not in DRAFT_FEATURES)
TRAIN_TARGET_ONLY = f"Train a target-only judge, with `features={list(TARGET_FEATURES)}`"


def check_feature_names(names: Sequence[str]) -> None:
    if not names or not set(names) <= set(FEATURES) or len(set(names)) < len(names):
        raise ValueError(f"`features` must be distinct names from {FEATURES}, got {names!r}.")
