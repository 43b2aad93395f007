"""The score of a saved policy or of a rule, and the env on which it is found."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastrl.agents.api import Actor
from fastrl.backend.machine import torch_threads, usable_cpus
from fastrl.config import code, options
from fastrl.config.run import RunOptions, ScoreOptions
from fastrl.config.values import holds_code
from fastrl.envs.options import EnvOptions
from fastrl.envs.source import EnvSource, find
from fastrl.errors import UsageError
from fastrl.runs import consent
from fastrl.runs.config import evaluated_env, find_other
from fastrl.runs.evaluate import MOST_ENVS, Episodes, step_limit_of
from fastrl.runs.evaluate import evaluate as play
from fastrl.runs.policy import Policy, load
from fastrl.runs.rule import Rule
from fastrl.runs.schedule import CHEAP, cheap_episodes, costs_of, episodes_at_once
from fastrl.runs.summary import describe_cut
from fastrl.seeding import derive


def evaluate(
    policy: Policy | str | os.PathLike[str] | Callable[..., Any],
    env: Any = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    env_kwargs: dict[str, Any] | None = None,
    info: str | Sequence[str] = (),
    threads: int | None = None,
) -> dict[str, Any]:
    """Scores a greedy policy, or a rule. With the same env, `episodes` and `seed`, all play the same episodes.

    Args:
        policy: A `Policy`, a `Run` or its folder; or a rule, which is a function from a batch of observations to their
            actions, both in the env's spaces. If the env has a mask, a rule may take it as a second argument.
        env: As `train` takes it. By default it is the one on which the policy's run evaluated.
        episodes: By default 20, or up to 1,000 where they are cheap.
        env_kwargs: For the env. They join those that the policy's run gave to it.
        info: Keys of each episode's last info to average; by default the run's.

    Returns:
        What `fastrl eval --json` prints: `eval_return` with its standard error `eval_return_se`, each episode's
        `returns`, and more.

    Example:
        score = fastrl.evaluate(lambda obs: obs[:, 2] + obs[:, 3] > 0, "CartPole-v1")
    """
    given = {"episodes": episodes, "seed": seed, "info": info, "threads": threads}
    config = options.build(ScoreOptions, options.check(given, ScoreOptions))
    with using_threads(config.threads) as threads:
        policy = load(policy) if isinstance(policy, str | os.PathLike) else policy
        if isinstance(getattr(policy, "__self__", None), Policy):  # Its `act` alone would never be reset.
            policy = policy.__self__  # type: ignore[union-attr]
        if isinstance(policy, Policy):
            with contextlib.closing(find_env(policy, env, env_kwargs, config.info)) as source:
                played = score(policy, source, config.episodes, config.seed, threads)
            policy.reset()
        elif callable(policy) and env is not None:
            reading = EnvOptions(info=config.info, dict_images=False)
            with contextlib.closing(find(env, "auto", env_kwargs, reading)) as source:
                played = _score_actor(Rule(policy, source.spec), source, config.episodes, config.seed, threads)
        else:
            raise UsageError("evaluate takes a policy or a run, or a function together with an env.")
    return figures(played)


@contextlib.contextmanager
def using_threads(wanted: int | None) -> Iterator[int]:
    """Gives the threads for an evaluation, and holds torch to them."""
    with torch_threads(threads := min(wanted or usable_cpus(), usable_cpus())):
        yield threads


def figures(played: Episodes) -> dict[str, Any]:
    """Returns what `evaluate` reports of some episodes."""
    returns = played.returns
    return {
        "episodes": len(returns),
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std()),
        "eval_return": float(returns.mean()),
        "eval_return_se": played.standard_error if len(returns) > 1 else None,
        "eval_cut_episodes": played.cut,
        "returns": returns.tolist(),
        "eval_info": {key: mean if math.isfinite(mean) else None for key, mean in played.info_means().items()},
    }


def find_env(
    policy: Policy, env: Any = None, env_kwargs: dict[str, Any] | None = None, info: tuple[str, ...] = ()
) -> EnvSource:
    """Returns `env`, or else the env on which the policy's run evaluated. `env_kwargs` join its saved arguments.

    It reports the keys `info`, or else those of the run.
    """
    if env is None:
        env, kwargs = evaluated_env(policy.settings)
        if not holds_code(env):
            consent.require_env(env, "env", "this run")
    else:
        kwargs = _saved_arguments(env, policy.settings)
    kwargs = kwargs | (env_kwargs or {})
    if holds_code([env, kwargs]):
        raise UsageError(
            "The env of this run was made by Python code. Name it with --env module:Name and --env-kwargs, "
            "or use the policy from Python, with fastrl.load."
        )
    return source_for(policy, env, kwargs, info)


def source_for(policy: Policy, env: Any, kwargs: dict[str, Any], info: tuple[str, ...] = ()) -> EnvSource:
    """Returns `env` with exactly these arguments, read as the policy read its own. Its spaces must be the policy's."""
    settings: dict[str, Any] = policy.settings | ({"info": info} if info else {})
    env_options = dataclasses.replace(options.build(EnvOptions, settings), saved_layout=policy.spec.observations)
    source = find_other(env, settings["backend"], kwargs, env_options, settings["env"])
    if difference := policy.spec.difference(source.spec):
        source.close()
        raise UsageError(f"{source.spec.name} does not suit this policy: {difference}.")
    return source


def _saved_arguments(env: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that a run gave to the env of this name, for training or else for evaluation.

    A name that the run does not know stands for its env that was Python code, if it had one.
    """
    saved = [(settings["env"], settings.get("env_kwargs") or {}), evaluated_env(settings)]
    named = [kwargs for name, kwargs in saved if name == (code.reference_to(env) if isinstance(env, type) else env)]
    return [*named, *(kwargs for name, kwargs in saved if holds_code(name)), {}][0]


def score(policy: Policy, source: EnvSource, episodes: int | None, seed: int, threads: int | None = None) -> Episodes:
    """Returns the outcomes of a policy's greedy episodes in an env. Without a number, it plays as many as are cheap."""
    return _score_actor(policy.actor, source, episodes, seed, threads, policy.settings.get("eval_step_limit"))


def _score_actor(
    actor: Actor, source: EnvSource, episodes: int | None, seed: int, threads: int | None, step_limit: int | None = None
) -> Episodes:
    """Does the work of `score`. Which episodes are played depends on the env, the seed and their number alone."""
    if not episodes and source.compiled and source.spec.kind == "vector":
        episodes = RunOptions.max_eval_episodes
    size = min(episodes_at_once(source, episodes or RunOptions.eval_episodes, may_add=not episodes), MOST_ENVS)
    costs, played, more = costs_of(source, "", on_gpu=False), None, episodes or size
    with source.make(size, derive(seed, "score"), threads=threads or usable_cpus(), allow_fewer=True) as env:
        limit = step_limit_of(env, step_limit)
        while more:
            added = play(actor, env, more, limit)
            assert added
            played = played.joined(added) if played else added
            more = 0 if episodes else cheap_episodes(played, env, costs, CHEAP, RunOptions.max_eval_episodes)
    assert played
    if played.cut:
        warnings.warn(describe_cut(played.cut, len(played.returns), limit), stacklevel=2)
    return played
