"""One Gymnasium env, seen through copies: nothing that it returns can change afterwards."""

from typing import Any, NamedTuple

import gymnasium
import numpy as np

from fastrl.envs import masks
from fastrl.envs import observations as layouts
from fastrl.envs.adapters import infos
from fastrl.envs.adapters.host import View, unpacked
from fastrl.envs.options import EnvOptions
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError


class Outcome(NamedTuple):
    """One step. Its views hold raw observations."""

    view: View  # its mask is None if the episode is over and the env gave none
    reward: float
    terminated: bool
    done: bool
    first: View | None = None  # of the next episode, if one was started
    info: list[float] | None = None  # if done, the values of the keys that `info=` names
    offered: tuple[str, ...] = ()  # and all the keys of that info


def layers(env: Any) -> list[Any]:
    """Returns the wrappers of a single or a vector env from the outside in, and then the env itself."""
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return [env, *layers(env.env)]
    return [env] if getattr(env, "unwrapped", env) is env else [env, env.unwrapped]


class Instance:
    """Steps one env. `time_limit` cuts its episodes, and `life_loss` makes a fall in `info["lives"]` terminal."""

    def __init__(
        self, env: gymnasium.Env, spec: Spec, time_limit: int | None, options: EnvOptions, life_loss: bool
    ) -> None:
        self.env, self._spec, self._time_limit, self._info_keys = env, spec, time_limit, options.info
        self._methods, self._elapsed = masks.methods(layers(env)), 0
        self._life_loss, self._lives = life_loss, 0
        self._expects_no_mask = options.action_mask is None and bool(spec.action_groups)
        self._shape = tuple(spec.observations["shape"]) if "shape" in spec.observations else None

    def reset(self, seed: int | None) -> View:
        """Starts an episode."""
        obs, info = unpacked(self.env.reset() if seed is None else self.env.reset(seed=seed), "reset")
        self._elapsed, self._lives = 0, info.get("lives", 0) if self._life_loss else 0
        return self._view(obs, info, terminated=False, done=False)

    def play(self, action: Any) -> Outcome:
        """Takes a step."""
        obs, reward, terminated, truncated, info = unpacked(self.env.step(action), "step")
        self._elapsed += 1
        if not (type(reward) is float and type(terminated) is type(truncated) is bool):
            reward, terminated = infos.number(reward, "A reward"), bool(infos.number(terminated, "`terminated`"))
            truncated = terminated or bool(infos.number(truncated, "`truncated`"))
        done = terminated or truncated or self._elapsed == self._time_limit
        view = self._view(obs, info, terminated, done)
        if self._life_loss and "lives" in info:
            terminated, self._lives = terminated or bool(info["lives"] < self._lives), info["lives"]
        if done and self._info_keys:
            return Outcome(view, reward, terminated, done, None, infos.values(info, self._info_keys), tuple(info))
        return Outcome(view, reward, terminated, done)

    def step(self, action: Any) -> Outcome:
        """Takes a step, and starts the next episode if it ended one."""
        outcome = self.play(action)
        return outcome._replace(first=self.reset(None)) if outcome.done else outcome

    def render(self, _: None) -> Any:
        """Returns the env's picture."""
        return self.env.render()

    def _view(self, obs: Any, info: Any, terminated: bool, done: bool) -> View:
        spec = self._spec
        usual = type(obs) is np.ndarray and obs.shape == self._shape
        copy = obs.copy() if usual else layouts.copy_of(spec.observations, obs)
        if not spec.masked:
            if self._expects_no_mask and info and masks.in_info(info):
                raise UsageError(masks.LATE_MASK)
            return View(copy)
        found = masks.given(obs, info)
        if not terminated:  # otherwise nothing is legal, and an env may not expect to be asked
            found += [method() for method in self._methods]
        if not found:
            if not done:
                raise UsageError(masks.NO_MASK)
            return View(copy, np.zeros(spec.action_size, bool) if terminated else None)
        if len(found) == 1 and type(mask := found[0]) is np.ndarray and mask.shape == (spec.action_size,):
            return View(copy, mask.copy())  # its values are checked with the batch's
        return View(copy, masks.intersect(spec, found, 1)[0])
