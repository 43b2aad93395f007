import numpy as np
import pytest
from gymnasium import spaces

from fastrl import UsageError
from fastrl.envs.spec import Spec

TWO = spaces.Discrete(2)


def test_nested_observations_are_laid_side_by_side():
    space = spaces.Dict(a=spaces.Discrete(3, start=5), b=spaces.Tuple([spaces.Box(0, 9, (2, 1), np.int64), TWO]))
    spec = Spec.of("toy", space, TWO)
    encoded = spec.encode({"b": (np.array([[[7], [8]]]), np.array([0])), "a": np.array([6])})
    assert spec.shape == (7,) and encoded.dtype == np.float32 and encoded.tolist() == [[0, 1, 0, 7, 8, 1, 0]]


def test_a_value_outside_its_space_is_named_with_its_part():
    spec = Spec.of("toy", spaces.Dict(a=TWO, b=spaces.Tuple([TWO, TWO])), TWO)
    with pytest.raises(UsageError, match=r"among 2 values from 0, not 5. That is in obs\['b'\]\[1\].$"):
        spec.encode({"a": [0, 1, 0], "b": ([1, 1, 1], [0, 5, 1])})


def test_images_arrive_channels_first():
    spec = Spec.of("toy", spaces.Box(0, 255, (8, 9, 3), np.uint8), TWO)
    raw = np.random.default_rng(0).integers(0, 256, (2, 8, 9, 3), np.uint8)
    assert spec.shape == (3, 8, 9) and spec.pixels
    np.testing.assert_array_equal(spec.encode(raw)[:, 2], raw[..., 2])


def test_other_images_are_divided_by_a_large_bound():
    spec = Spec.of("toy", spaces.Box(0, 4000, (1, 5, 5), np.uint16), TWO)
    assert (spec.encode(np.full((2, 1, 5, 5), 1000)) == 0.25).all()


def test_actions_are_shifted_or_clipped():
    assert Spec.of("toy", TWO, spaces.Discrete(3, start=-1)).decode(np.array([0, 2]), 2).tolist() == [-1, 1]
    box = spaces.Box(np.float32([0, -3, -np.inf]), np.float32([5, -1, np.inf]))
    assert Spec.of("toy", TWO, box).decode(np.array([[9.0, -9, 99]]), 1).tolist() == [[5, -3, 99]]


def test_a_single_observation_is_not_mistaken_for_a_batch():
    with pytest.raises(UsageError, match=r"\(N, 4\)"):
        Spec.of("toy", spaces.Box(0, 1, (4,)), TWO).encode(np.zeros(4))


@pytest.mark.parametrize(
    ("observations", "actions", "named"),
    [(spaces.Text(3), TWO, "Text"), (TWO, spaces.Tuple([TWO, TWO]), "Tuple")],
)
def test_other_spaces_are_refused_by_name(observations, actions, named):
    with pytest.raises(UsageError, match=named):
        Spec.of("toy", observations, actions)
