"""One Gymnasium env, seen through copies: nothing that it returns can change afterwards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from fastrl.envs import observations as layouts
from fastrl.envs.adapters import infos
from fastrl.envs.adapters.host import NO_MASK, View, unpacked
from fastrl.envs.spec import MASK_KEY, Spec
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


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Returns the `action_masks` method of an env or of one of its wrappers, if there is one."""
    found = next((getattr(layer, "action_masks") for layer in layers(env) if hasattr(layer, "action_masks")), None)  # noqa: B009
    return found if callable(found) else None


def layers(env: Any) -> list[Any]:
    """Returns the wrappers of a single or a vector env from the outside in, and then the env itself."""
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return [env, *layers(env.env)]
    return [env] if getattr(env, "unwrapped", env) is env else [env, env.unwrapped]


class Instance:
    """Steps one env. `time_limit` cuts its episodes, and `info_keys` are read from the info at their ends."""

    def __init__(self, env: gymnasium.Env, spec: Spec, time_limit: int | None, info_keys: tuple[str, ...]) -> None:
        self.env, self._spec, self._time_limit, self._info_keys = env, spec, time_limit, info_keys
        self._method, self._elapsed, self._offers_mask = mask_method(env), 0, False
        self._shape = tuple(spec.observations["shape"]) if "shape" in spec.observations else None

    def reset(self, seed: int | None) -> View:
        """Starts an episode."""
        obs, info = unpacked(self.env.reset() if seed is None else self.env.reset(seed=seed), "reset")
        self._elapsed = 0
        self._offers_mask = bool(self._method) or self._spec.mask_in(obs) is not None or MASK_KEY in info
        return self._view(obs, info, terminated=False, done=False)

    def offers_mask(self, _: None) -> bool:
        """Returns whether the latest reset came with an action mask."""
        return self._offers_mask

    def play(self, action: Any) -> Outcome:
        """Takes a step."""
        obs, reward, terminated, truncated, info = unpacked(self.env.step(action), "step")
        self._elapsed += 1
        if not (type(reward) is float and type(terminated) is type(truncated) is bool):
            reward, terminated = infos.number(reward, "A reward"), bool(infos.number(terminated, "`terminated`"))
            truncated = terminated or bool(infos.number(truncated, "`truncated`"))
        done = terminated or truncated or self._elapsed == self._time_limit
        view = self._view(obs, info, terminated, done)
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
            return View(copy)
        if (mask := spec.mask_in(obs)) is None and (mask := info.get(MASK_KEY)) is None:
            if terminated:  # nothing is legal, and an env may not expect to be asked
                return View(copy, np.zeros(spec.action_size, bool))
            if not self._method:
                if not done:
                    raise UsageError(NO_MASK)
                return View(copy)
            mask = self._method()
        if type(mask) is np.ndarray and mask.shape == (spec.action_size,):  # its values are checked with the batch's
            return View(copy, mask.copy())
        return View(copy, spec.encode_mask(mask, 1, check=False)[0])
