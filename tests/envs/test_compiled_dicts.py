"""Compiled envs with Dict observations."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import fastrl
from fastrl import RunError, UsageError
from fastrl.envs.options import EnvOptions
from fastrl.envs.source import find
from tests.toys import Shelf


@pytest.mark.parametrize("net", [pytest.param("mixed", marks=pytest.mark.slow), "mlp"])
@pytest.mark.slow
def test_every_kind_of_part_is_encoded_as_a_gymnasium_envs_would_be(net):
    options = [EnvOptions(dict_images=net == "mixed", uncompiled=uncompiled) for uncompiled in (False, True)]
    batches = [find(Shelf, options=x).make(3, 7) for x in options]
    single, spec = fastrl.to_gymnasium(Shelf, uncompiled=True), batches[0].spec
    assert (spec.kind == "mixed") == (net == "mixed")
    raw, found = single.reset(seed=7)[0], [batch.reset() for batch in batches]
    for turn in range(4):
        assert raw["turn"] == turn and raw["more"]["picture"][turn, 1].tolist() == [0, 0, 200]
        assert found[0].equal(found[1]) and np.array_equal(found[0][0], spec.encode(spec.batch(raw)[0])[0])
        raw, found = single.step(turn)[0], [batch.step(torch.full((3,), turn)).obs for batch in batches]


@pytest.mark.slow
def test_its_frames_stack():
    single, stacked = (fastrl.make_envs(Shelf, 2, frame_stack=frames) for frames in (1, 2))
    first, _ = single.reset().clone(), stacked.reset()
    assert stacked.step(torch.ones(2)).obs.equal(torch.cat([first, single.step(torch.ones(2)).obs], 1))


@pytest.mark.slow
def test_it_passes_gymnasiums_checker():
    check_env(fastrl.to_gymnasium(Shelf), skip_render_check=True)


class Base(fastrl.CompiledEnv):
    observation_space = spaces.Dict(level=spaces.Box(0, 1, (2,)), gear=spaces.Discrete(3))
    action_space, state = spaces.Discrete(2), {"x": np.float64}

    def reset(self, rng):
        self.x = 0.0

    def step(self, action, rng):
        return 0.0, False


class Misspelt(Base):
    def observe(self, obs):
        obs["levle"][0] = 1


class MisspeltStore(Base):
    def observe(self, obs):
        obs["gaer"] = 1


class Indexed(Base):
    def observe(self, obs):
        obs[0] = 1


class Outside(Base):
    def observe(self, obs):
        obs["gear"] = 3


class Infinite(Base):
    def observe(self, obs):
        obs["level"][1] = np.inf


class TooLong(Base):
    def observe(self, obs):
        obs["level"] = np.ones(3)


class Beyond(Base):
    def observe(self, obs):
        obs["level"][2] = 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [
        (Misspelt, UsageError, r"no part 'levle'. Its parts are obs\['level'\], obs\['gear'\]"),
        (MisspeltStore, UsageError, "no part 'gaer'"),
        (Indexed, UsageError, "must be written out as a string"),
        (Outside, RunError, r"gave \[3\], outside its observation space"),
        (Infinite, RunError, r"NaN or infinite observation, in obs\['level'\]\[1\]\."),
        (TooLong, RunError, "ValueError"),
        (Beyond, RunError, "IndexError"),
    ],
)
def test_a_mistake_gives_its_line(kind, error, words):
    with pytest.raises(error, match=words) as caught:
        fastrl.make_envs(kind).reset()
    assert f"dicts.py:{kind.observe.__code__.co_firstlineno + 1}:" in str(caught.value)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"name": spaces.Text(4)}, r"observation_space\['name'\] must be a Box"),
        ({"action_mask": spaces.MultiBinary(2)}, "by the method action_mask"),
        ({0: spaces.Discrete(2)}, "must be names"),
    ],
)
def test_a_dict_that_cannot_be_compiled_is_refused(parts, words):
    with pytest.raises(UsageError, match=words):
        fastrl.make_envs(type("Odd", (Outside,), {"observation_space": spaces.Dict(parts)}))
