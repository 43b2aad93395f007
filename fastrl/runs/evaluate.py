"""Greedy evaluation over whole episodes."""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.api import Actor
from fastrl.backend.transfer import upload
from fastrl.config.run import UNLIMITED_STEPS
from fastrl.envs.base import BatchedEnv
from fastrl.envs.card import CardEnv
from fastrl.envs.episodes import mean_of_known

MOST_ENVS = 256
_SAMPLED_ROWS = 16
_STEPS_BETWEEN_READS = 32  # on a GPU


@dataclasses.dataclass(frozen=True)
class Episodes:
    """The outcomes of some greedy episodes."""

    returns: np.ndarray
    info: dict[str, np.ndarray]  # for each key of `info=`, its value at the end of each episode, or NaN
    steps: int = 0
    calls: int = 0  # to the env, each of which steps all the episodes that are still going
    sample: tuple[Tensor, Tensor | None] | None = None  # a few of their observations, and the masks of those
    cut: int = 0  # how many had not ended at the step limit, and count with their returns until then

    @property
    def standard_error(self) -> float:
        """That of the mean return. It is NaN for a single episode."""
        count = len(self.returns)
        return float(self.returns.std()) / math.sqrt(count - 1) if count > 1 else math.nan

    def joined(self, more: "Episodes") -> "Episodes":
        """Returns these episodes and `more` together."""
        info = {key: np.concatenate([values, more.info[key]]) for key, values in self.info.items()}
        returns = np.concatenate([self.returns, more.returns])
        work = self.steps + more.steps, self.calls + more.calls
        return Episodes(returns, info, *work, more.sample, self.cut + more.cut)

    def info_means(self) -> dict[str, float]:
        """Returns the mean of each key over the episodes that gave it."""
        return {key: mean_of_known(values) for key, values in self.info.items()}


def step_limit_of(env: BatchedEnv, given: int | None) -> int:
    """Returns the length at which evaluation cuts an episode. Unless it is `given`, the env's time limit holds."""
    return given or max(env.time_limit or 0, UNLIMITED_STEPS)


def greedy(actor: "Actor | _RowPlayer", obs: Tensor, action_mask: Tensor | None) -> Tensor:
    """Returns the actor's actions. One that knows nothing of masks is never passed the argument."""
    return actor.act(obs) if action_mask is None else actor.act(obs, action_mask)


@torch.no_grad()
def evaluate(
    actor: Actor,
    env: BatchedEnv,
    episodes: int,
    step_limit: int,
    cancelled: Callable[[], bool] = bool,
    give_up: bool = False,
) -> Episodes | None:
    """Plays `episodes` episodes of at most `step_limit` steps, and returns their outcomes, or None if cancelled.

    Each env plays one episode a round. Taking the first ones to finish would favour short episodes. With `give_up`,
    a round in which an episode is cut is the last.
    """
    returns = env.episodes.running.new_zeros(episodes)  # float64, and on the host unless the envs step on a GPU
    info = returns.new_full((episodes, len(env.info_keys)), math.nan)
    tally, cut = _Tally(step_limit, cancelled), 0
    for first in range(0, episodes, env.num_envs):
        chosen = slice(first, first + env.num_envs)
        play = _play_on_card if isinstance(env, CardEnv) else _play
        if (unfinished := play(actor, env, returns[chosen], info[chosen], tally)) is None:
            return None
        cut += unfinished
        if cut and give_up:
            returns, info = returns[: chosen.stop], info[: chosen.stop]
            break
    by_key = dict(zip(env.info_keys, info.cpu().numpy().T, strict=True))
    sample = torch.cat(tally.seen), torch.cat(tally.seen_masks) if tally.seen_masks else None
    return Episodes(returns.cpu().numpy(), by_key, tally.steps, tally.calls, sample, cut)


@dataclasses.dataclass
class _Tally:
    """An evaluation's limits, its work so far, and a sample of what it has seen."""

    step_limit: int
    cancelled: Callable[[], bool]
    steps: int = 0
    calls: int = 0
    seen: list[Tensor] = dataclasses.field(default_factory=list)
    seen_masks: list[Tensor] = dataclasses.field(default_factory=list)

    def see(self, obs: Tensor, mask: Tensor | None) -> None:
        self.seen.append(obs[:_SAMPLED_ROWS].clone())
        self.seen_masks += [] if mask is None else [mask[:_SAMPLED_ROWS].clone()]


def _play(actor: Actor, env: Any, returns: Tensor, info: Tensor, tally: _Tally) -> int | None:
    """Plays an episode for each of `returns`. Returns how many were cut at the limit, or None if cancelled."""
    rows = torch.arange(len(returns), device=returns.device)
    playing = upload(rows, env.device)
    obs = env.reset()[playing]
    mask = None if env.action_mask is None else env.action_mask[playing]
    player = _player(_RowPlayer, actor, env) if env.device.type == "cuda" and _is_built_in(actor) else actor
    player.reset()
    for _ in range(tally.step_limit):
        if tally.cancelled():
            return None
        tally.steps, tally.calls = tally.steps + rows.shape[0], tally.calls + 1
        if not tally.calls & (tally.calls - 1):  # at each power of two
            tally.see(obs, mask)
        step = env.step_rows(greedy(player, obs, mask), rows)
        obs, mask = step.obs, env.action_mask
        returns.index_add_(0, rows, step.reward.double())
        if step.done.any():
            if step.info is not None:
                info[rows[step.done]] = step.info[step.done]
            playing = (~step.done).nonzero()[:, 0]
            rows, playing = rows[playing], upload(playing, env.device)
            obs, mask = obs[playing], None if mask is None else mask[playing]
            player.keep(playing)
            if not len(rows):
                break
    return len(rows)


def _play_on_card(actor: Actor, env: Any, returns: Tensor, info: Tensor, tally: _Tally) -> int | None:
    """Does `_play` in graphs of many steps. The actor acts in every env, and those that have ended ignore it."""
    player, rounds, playing = _player(_CardPlayer, actor, env), 0, len(returns)
    env.reset()
    env.begin_playing(slice(0, len(returns)), tally.step_limit)
    player.reset()
    while playing:
        if tally.cancelled():
            return None
        if not rounds & (rounds - 1):
            tally.see(env.latest.obs[env.chosen], None if env.action_mask is None else env.action_mask[env.chosen])
        player.advance(len(returns), min(_STEPS_BETWEEN_READS, env.time_limit or _STEPS_BETWEEN_READS))
        (steps, playing), rounds = env.progress(), rounds + 1
    returns[:], lengths, info[:], ended = env.end_playing()
    env.steps, tally.steps, tally.calls = env.steps + steps, tally.steps + steps, tally.calls + int(lengths.max())
    return int((~ended).sum())


def _is_built_in(actor: Actor) -> bool:
    """Only such an actor is captured, because a user's own may keep state in Python."""
    return actor._averaged_model is not None


class _Player:
    """An actor on a GPU, with any recurrent state in one tensor that a graph can hold."""

    def __init__(self, actor: Actor, env: BatchedEnv) -> None:
        self._actor = actor
        self._state = actor.blank_state(env.num_envs) if _is_built_in(actor) else None

    def reset(self) -> None:
        self._actor.reset()
        if self._state is not None:
            self._state.zero_()

    def _decide(self, obs: Tensor, mask: Tensor | None) -> Tensor:
        if self._state is None:
            return greedy(self._actor, obs, mask)
        actions, self._state[: len(obs)] = self._actor.decide(obs, self._state[: len(obs)], mask)  # type: ignore[assignment]
        return actions


class _CardPlayer(_Player):
    """Plays in the envs of a GPU, with many steps in each graph."""

    def __init__(self, actor: Actor, env: CardEnv) -> None:
        super().__init__(actor, env)
        self._env: Any = weakref.proxy(env)  # which keeps this player alive
        self.advance = env.backend.graphs.variants(self._advance) if _is_built_in(actor) else self._advance

    def _advance(self, rows: int, steps: int) -> None:
        obs, mask = self._env.latest.obs[:rows], None if self._env.action_mask is None else self._env.action_mask[:rows]
        for _ in range(steps):
            self._env.play_step(self._decide(obs, mask))


class _RowPlayer(_Player):
    """Stands in for the actor in `_play`. Its batch keeps its size as episodes end, so one graph serves every step."""

    def __init__(self, actor: Actor, env: BatchedEnv) -> None:
        super().__init__(actor, env)
        spec, rows = env.spec, env.num_envs
        self._obs = torch.zeros(rows, *spec.shape, dtype=getattr(torch, spec.dtype), device=env.device)
        self._mask = self._obs.new_ones(rows, spec.action_size, dtype=torch.bool) if spec.masked else None
        self._decide_all = env.backend.graphs(lambda: self._decide(self._obs, self._mask))

    def act(self, obs: Tensor, mask: Tensor | None = None) -> Tensor:
        self._obs[: len(obs)] = obs
        if self._mask is not None and mask is not None:
            self._mask[: len(obs)] = mask
        return self._decide_all()[: len(obs)]

    def keep(self, rows: Tensor) -> None:
        if self._state is not None:
            self._state[: len(rows)] = self._state[rows]


_PLAYERS: weakref.WeakKeyDictionary[BatchedEnv, _Player] = weakref.WeakKeyDictionary()


def _player(kind: type[_Player], actor: Actor, env: BatchedEnv) -> Any:
    """Returns the player of an actor in an env. It is kept, so that later evaluations replay its graphs."""
    if env not in _PLAYERS or _PLAYERS[env]._actor is not actor:
        _PLAYERS[env] = kind(actor, env)
    return _PLAYERS[env]
