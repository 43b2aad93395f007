import pytest

from fastrl.sweeps.statistics import spread


def test_the_interquartile_mean_ignores_the_outer_quarters():
    figures = spread([1000, 1, 2, 4, 9, -1000, 0, 20])
    assert (figures["iqm"], figures["median"], figures["range"]) == (4, 3, [-1000, 1000])
    assert figures["interval"][0] < 4 < figures["interval"][1]


def test_the_interval_narrows_with_more_seeds_and_needs_two():
    assert spread([0, 1])["interval"] == [0, 1] and spread([5])["interval"] is None
    assert spread(list(range(101)))["interval"] == pytest.approx([50 - 7.4, 50 + 7.4], abs=0.8)
