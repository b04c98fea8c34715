"""95% intervals."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

Z = NormalDist().inv_cdf(0.975)


def paired_drop(before: Sequence[bool], after: Sequence[bool]) -> tuple[float, tuple[float, float]]:
    """The fall in the share that is right, and its interval.

    This is Bonett and Price's adjusted Wald interval: one imagined pair of each discordant kind keeps it from
    shrinking to nothing when few pairs differ.
    """
    pairs = list(zip(before, after, strict=True))
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    size = len(pairs) + 2
    centre = (lost - gained) / size
    half_width = Z * math.sqrt(((lost + gained + 2) / size - centre**2) / size)
    return (lost - gained) / len(pairs), (max(-1.0, centre - half_width), min(1.0, centre + half_width))


def bootstrap(statistic: Callable[[np.ndarray], float], prompts: int, resamples: int = 1000) -> tuple[float, float]:
    """A percentile interval. `statistic` gets the indices of resampled prompts, and gives NaN where undefined."""
    draws = np.random.default_rng(0).integers(prompts, size=(resamples, prompts))
    low, high = np.nanquantile([statistic(draw) for draw in draws], [0.025, 0.975])
    return float(low), float(high)
