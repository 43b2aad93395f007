"""Saved policies: loading one, and asking it for actions and values."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastrl.agents.api import Actor, Agent
from fastrl.agents.carried import CarriedState
from fastrl.agents.registry import family, saved_agent
from fastrl.backend import Backend
from fastrl.backend.machine import pick_device
from fastrl.config import code, options
from fastrl.config.values import holds_code
from fastrl.envs import masks
from fastrl.envs.observations import to_numpy
from fastrl.envs.spec import Spec
from fastrl.envs.stacking import blank_stacks, stacked
from fastrl.errors import UsageError
from fastrl.runs import policy_file
from fastrl.runs.actors import build_actor
from fastrl.runs.config import check_given
from fastrl.runs.evaluate import greedy
from fastrl.seeding import Stream, derive


class Policy:
    """A trained policy. It takes an env's raw observations, and gives actions that the env accepts.

    Each method takes a batch, a list of observations or one observation. For one, its result has no batch axis.

    With `memory` or `frame_stack`, `act` carries each env's past on to its next call, until `reset`. The other methods
    take their observations as the next ones too, but leave that past as it is.

    Attributes:
        actor: The agent's `Actor`, which works on tensors.
        spec: The spaces of the env that it was trained on.
        settings: The options of its run.
    """

    def __init__(
        self, actor: Actor, saved: policy_file.SavedPolicy, backend: Backend, takes_masks: bool, seed: int
    ) -> None:
        self.actor, self.spec, self.settings = actor, saved.spec, saved.settings
        self._takes_masks = takes_masks
        self._device, self._stream = backend.device, Stream(derive(seed, "sample"), backend)
        self._frames = CarriedState(functools.partial(blank_stacks, shape=saved.spec.shape, device=backend.device))

    def act(self, observations: Any, action_mask: ArrayLike | None = None, deterministic: bool = True) -> Any:
        """Returns an action for each observation.

        Args:
            observations: As the env gives them.
            action_mask: [N, actions], true where an action is legal. A policy that was trained with masks needs one,
                unless the observations are Dicts that hold it.
            deterministic: Whether to take the best action. Otherwise it is sampled, as in training.
        """

        def choose(obs: Tensor, mask: Tensor | None) -> Tensor:
            self.actor._inform_critic(obs)
            return greedy(self.actor, obs, mask) if deterministic else self.actor.sample(obs, mask, self._stream)

        actions, single = self._ask(choose, observations, action_mask, acting=True)
        actions = self.spec.sized_for(observations).decode(actions, len(actions))
        return actions[0] if single else actions

    def q_values(self, observations: Any) -> np.ndarray:
        """Returns the Q-values [N, heads, actions] of the observations, priors included."""
        values, single = self._ask(lambda obs, _: self.actor.q_values(obs), observations, None)
        return values[0] if single else values

    def probabilities(self, observations: Any, action_mask: ArrayLike | None = None) -> np.ndarray:
        """Returns the probability [N, actions] of each action at the observations; 0 where `action_mask` forbids it."""
        chances, single = self._ask(self.actor.probabilities, observations, action_mask)
        return chances[0] if single else chances

    def value(self, observations: Any, action_mask: ArrayLike | None = None) -> np.ndarray:
        """Returns the expected discounted return [N] of the observations, in the env's reward units.

        For a Q-learner that is the value of the best action that `action_mask` allows.
        """
        values, single = self._ask(self.actor.value, observations, action_mask)
        return values[0] if single else values

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Clears the memory and the stack, in the rows where `mask` is set or in all. Other policies ignore it."""
        rows = None if mask is None else torch.tensor(np.atleast_1d(mask) != 0, device=self._device)
        self.actor.reset(rows)
        self._frames.reset(rows)

    @torch.no_grad()
    def _ask(
        self, method: Callable[..., Tensor], observations: Any, action_mask: Any, acting: bool = False
    ) -> tuple[np.ndarray, bool]:
        """Returns what `method` of the actor gives for a batch, and whether the batch is a single observation."""
        spec = self.spec.unstacked.sized_for(observations)
        raw, single = spec.batch(observations)
        _refuse_one_hot(spec, raw)
        encoded = spec.encode(raw)
        if not np.isfinite(spec.floats(encoded)).all():
            raise UsageError("The observations hold a NaN or an infinity.")
        rows, mask = len(encoded), None
        if action_mask is None and spec.masked:
            action_mask = masks.in_observation(raw)
        if not rows:  # a network may not take an empty batch, so one blank row stands in to give the shape
            encoded = np.zeros((1, *spec.shape), encoded.dtype)
        elif action_mask is not None:
            if not spec.action_groups:
                raise UsageError("An action mask needs discrete actions, and this policy's are continuous.")
            if not self._takes_masks:
                raise UsageError(f"{self.settings['agent']} does not use action masks.")
            mask = torch.tensor(masks.encode(spec, action_mask, rows), device=self._device)
        elif spec.masked and acting:
            raise UsageError(
                "This policy was trained with action masks, so it needs one: act(obs, info['action_mask'])."
            )
        obs, frames = torch.tensor(encoded, device=self._device), None
        if self.spec.frame_stack > 1:
            obs, frames = stacked(obs, self._frames.of(len(obs)))
        result = method(obs, mask)
        if acting:
            self._frames.value = frames
        if not rows:
            self.reset()
        return (result.float() if result.dtype == torch.bfloat16 else result).cpu().numpy()[:rows].copy(), single


def _refuse_one_hot(spec: Spec, raw: Any) -> None:
    """A one-hot row of floats would pass for a batch of the observations 0 and 1."""
    if spec.observations["type"] in ("box", "parts") or spec.observations.get("shape"):
        return
    row = to_numpy(raw)
    if row.dtype.kind in "fb" and row.shape == spec.shape and (row == 0).sum() == len(row) - 1 and row.sum() == 1:
        raise UsageError(f"This looks like a one-hot row. Give the Discrete observation as an integer: {row.argmax()}.")


def load(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str = "cpu",
    net: Callable[..., Any] | str | None = None,
    agent: str | type[Agent] | None = None,
    seed: int = 0,
    **functions: Callable[..., Any] | str,
) -> Policy:
    """Returns the policy of a run. No code is saved with it, and none is imported unless it is named here.

    Args:
        path: A `Run`, a run folder, or a policy file.
        best: Whether to take the policy that evaluated best, and not the latest.
        device: "cpu", "cuda" or "auto".
        net: The function that built the network, if the run had its own.
        agent: The agent's class or "module:Class", if it is the user's own and has not been imported.
        seed: Seeds the actions that the policy samples.
        functions: Any other options that were functions, and that the actor calls.
    """
    backend = Backend.of(pick_device(device), torch.get_num_threads())
    return load_on(backend, path, best, agent, functions | {"net": net}, seed)


def load_on(
    backend: Backend,
    path: str | os.PathLike[str],
    best: bool = False,
    agent: str | type[Agent] | None = None,
    functions: dict[str, Any] | None = None,
    seed: int = 0,
) -> Policy:
    """Does the work of `load`, for any code path."""
    saved = policy_file.read(path, best)
    chosen = family(saved_agent(saved.settings["agent"], agent, saved.path))
    fields = options.fields(chosen.options)
    functions = {name: value for name, value in (functions or {}).items() if value is not None}
    if wrong := [name for name in functions if name not in fields or not options.takes_code(fields[name])]:
        raise UsageError(f"{saved.settings['agent']} has no option {wrong[0]} that takes a function.")
    given, _ = check_given(functions, chosen)
    stored = {name: value for name, value in saved.settings.items() if name in fields and name not in given}
    for name, value in stored.items():
        if options.takes_code(fields[name]) and (holds_code(value) or code.is_reference(value)):
            stored[name] = _missing_function(name, saved.path)
            if name == "net":
                stored[name]()
    config: Any = options.build(chosen.options, options.check(stored, chosen.options) | given)
    actor = build_actor(chosen, config, saved.spec, backend)
    with policy_file.fitting(f"The weights in {saved.path} do not fit the network."):
        actor.load_state_dict(saved.actor)
    return Policy(actor, saved, backend, chosen.load().supports_action_mask, seed)


def _missing_function(name: str, where: object) -> Callable[..., Any]:
    """Returns a stand-in for a function that was not saved. Most, such as a loss, are never called by an actor."""

    def refuse(*_: Any, **__: Any) -> None:
        what = "network" if name == "net" else name
        raise UsageError(f"{where} was trained with its own {what}. Pass that function again: load(path, {name}=...).")

    return refuse
