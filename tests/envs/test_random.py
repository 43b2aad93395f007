"""The `rng` of a compiled env draws as numpy's generators do, and the same in compiled code as in Python."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from fastrl.envs.compiler.random import Random


@pytest.fixture
def rng():
    generator = Random()
    generator.stream, generator.counter = 12345, 0
    return generator


@pytest.mark.parametrize(
    ("draw", "arguments", "mean", "variance"),
    [
        ("random", (), 0.5, 1 / 12),
        ("uniform", (2, 8), 5, 3),
        ("integers", (-1, 3), 0.5, 1.25),
        ("integers", (2,), 0.5, 0.25),
        ("normal", (3, 2), 3, 4),
        ("standard_normal", (), 0, 1),
        ("exponential", (2,), 2, 4),
        ("lognormal", (1, 0.25), 2.80457, 0.50729),
        ("gamma", (3, 2), 6, 12),
        ("gamma", (0.5,), 0.5, 0.5),
        ("beta", (2, 6), 0.25, 1 / 48),
        ("beta", (0.001, 0.003), 0.25, 0.18675),
        ("binomial", (10, 0.3), 3, 2.1),
        ("binomial", (10**9, 0.25), 2.5e8, 1.875e8),
        ("geometric", (0.2,), 5, 20),
        ("poisson", (5,), 5, 5),
        ("poisson", (200,), 200, 200),
        ("choice", ([1, 3, 8],), 4, 26 / 3),
    ],
)
def test_draws_have_numpys_meanings(rng, draw, arguments, mean, variance):
    values = getattr(rng, draw)(*arguments, size=(200, 100))
    assert values.mean() == pytest.approx(mean, abs=0.03 * variance**0.5)
    assert values.var() == pytest.approx(variance, rel=0.06)
    rng.counter = 0
    assert [getattr(rng, draw)(*arguments) for _ in range(5)] == values[0, :5].tolist()


@pytest.mark.parametrize(
    ("draw", "arguments"),
    [
        ("gamma", (0.3, 2)),
        ("gamma", (1.2,)),
        ("beta", (0.5, 3)),
        ("binomial", (33, 0.5)),
        ("binomial", (500, 0.004)),
        ("geometric", (0.6,)),
    ],
)
def test_whole_distributions_are_numpys(rng, draw, arguments):
    ours, theirs = (np.sort(getattr(x, draw)(*arguments, size=200_000)) for x in (rng, np.random.default_rng(0)))
    gaps = np.searchsorted(ours, ours, "right") - np.searchsorted(theirs, ours, "right")
    assert abs(gaps).max() < 0.006 * len(ours)  # Kolmogorov and Smirnov's bound at p = 0.002


def test_the_ends_of_a_range_are_exact_and_what_lies_beyond_is_refused(rng):
    assert [rng.binomial(n, p) for n, p in [(0, 0.5), (999, 0), (999, 1)]] == [0, 0, 999]
    assert (rng.gamma(0), rng.geometric(1), rng.lognormal(0, 0)) == (0, 1, 1)
    for draw, *arguments in [
        ("lognormal", 0, -1),
        ("gamma", np.nan),
        ("beta", 0, 1),
        ("binomial", 2.5, 0.5),
        ("binomial", 2, 1.5),
        ("geometric", 0),
    ]:
        with pytest.raises(ValueError, match=f"rng.{draw} needs"):
            getattr(rng, draw)(*arguments)


def test_arrays_as_arguments_give_independent_draws(rng):
    values = np.array([rng.uniform(np.zeros(2), [1, 10]) for _ in range(2000)])
    assert values.mean(0) == pytest.approx([0.5, 5], rel=0.05) and abs(np.corrcoef(values.T)[0, 1]) < 0.07


def test_choices_follow_their_probabilities_with_and_without_replacement(rng):
    p = [0.5, 0, 0.3, 0.2]
    assert np.bincount(rng.choice(4, 5000, p=p)) / 5000 == pytest.approx(p, abs=0.025)
    pairs = np.array([rng.choice(4, 2, replace=False, p=p) for _ in range(3000)])
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert (pairs[:, 1] == 0).mean() == pytest.approx(0.3 * 0.5 / 0.7 + 0.2 * 0.5 / 0.8, abs=0.03)
    for arguments in ({"p": [0.5, 0.4, 0, 0]}, {"size": 5, "replace": False}, {"size": 4, "replace": False, "p": p}):
        with pytest.raises(ValueError, match=r"rng\.choice"):
            rng.choice(4, **arguments)


@pytest.mark.parametrize("draw", [lambda rng: rng.permutation(3), lambda rng: rng.choice(3, 3, replace=False)])
def test_all_orders_are_equally_likely(rng, draw):
    _, counts = np.unique([draw(rng) for _ in range(3000)], axis=0, return_counts=True)
    assert counts == pytest.approx([500] * 6, abs=75)


class Draws(fastrl.CompiledEnv):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (10, 3)), spaces.Discrete(2)
    state = {"x": (np.float64, (10, 3))}
    parameters = {"high": np.array([1.0, 2.0, 3.0])}

    def reset(self, rng):
        self.x[0], self.x[1] = rng.uniform(0, self.high), rng.integers(2, 9, size=3)
        self.x[2:4] = rng.normal(self.high, 1.0, (2, 3))
        self.x[4], self.x[5] = rng.permutation(3), rng.choice(self.high, 3, replace=False, p=(0.2, 0.3, 0.5))
        self.x[6] = rng.choice(5), rng.choice((-1, 1)), rng.choice([0.5, 2.0], p=[0.9, 0.1])
        self.x[6] += rng.choice(((0, 1, 2), (3, 4, 5)))
        cards = [1, 2, 3]
        rng.shuffle(cards)
        self.x[7], self.x[8], self.x[9] = cards, rng.random(3), rng.choice(9, size=3)
        self.x[0] += rng.lognormal() + rng.gamma(self.high) + rng.beta(0.5, 2, 3)
        self.x[1] += rng.binomial(100, self.high / 4) + rng.geometric(0.1)
        rng.shuffle(self.x)

    def step(self, action, rng):
        return 0.0, False

    def observe(self, obs):
        obs[:] = self.x


@pytest.mark.slow
def test_compiled_code_draws_what_python_does():
    compiled, plain = (fastrl.make_envs(Draws, 20, uncompiled=choice).reset() for choice in (False, True))
    assert torch.equal(compiled, plain) and len(compiled.unique(dim=0)) == 20
