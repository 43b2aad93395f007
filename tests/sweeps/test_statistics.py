import numpy as np
import pytest

from fastrl.sweeps.statistics import describe, spread


def test_the_interquartile_mean_ignores_the_outer_quarters():
    figures = spread([1000, 1, 2, 4, 9, -1000, 0, 20])
    assert (figures["iqm"], figures["median"], figures["range"]) == (4, 3, [-1000, 1000])
    assert figures["interval"][0] < 4 < figures["interval"][1]


def test_the_interval_narrows_with_more_seeds_and_needs_two():
    assert spread([0, 1])["interval"] == pytest.approx([0.5 - 12.706 / 2, 0.5 + 12.706 / 2], abs=1e-3)
    assert spread([5])["interval"] is None
    assert spread(list(range(101)))["interval"] == pytest.approx([50 - 8.3, 50 + 8.3], abs=0.2)


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_the_interval_holds_the_true_value_as_often_as_it_says(seeds):
    intervals = np.array([spread(row)["interval"] for row in np.random.default_rng(0).normal(size=(400, seeds))])
    assert (intervals.prod(1) < 0).mean() == pytest.approx(0.95, abs=0.035)


@pytest.mark.parametrize(
    ("unit", "words"), [(1e-4, "median 0.0002123 (0.0001 to 0.0003)"), (1e5, "median 212,346 (100,000 to 300,000)")]
)
def test_returns_of_any_size_keep_their_digits(unit, words):
    figures = spread([unit, 2.123456 * unit, 3 * unit])
    assert words in describe({"eval_return": figures, "train_seconds": figures, "eval_info": {}, "seeds": 3})
