import numpy as np
import pytest

from judge_generate.evaluation.intervals import paired_drop


@pytest.mark.parametrize(("lost", "gained", "prompts"), [(0.1, 0.07, 100), (0.02, 0, 40), (0.3, 0.05, 60)])
def test_the_paired_interval_covers_the_true_drop(lost, gained, prompts):
    draws = np.random.default_rng(0).choice(3, (1000, prompts), p=[lost, gained, 1 - lost - gained])
    intervals = [paired_drop((draw != 1).tolist(), (draw != 0).tolist())[1] for draw in draws]
    assert np.mean([low <= lost - gained <= high for low, high in intervals]) >= 0.93


def test_the_paired_interval_of_a_worked_example():
    drop, interval = paired_drop([True] * 10 + [False] * 88, [False] * 10 + [True] * 4 + [False] * 84)
    assert drop == 6 / 98
    assert interval == pytest.approx((0.06 - 0.0775, 0.06 + 0.0775), abs=1e-4)
