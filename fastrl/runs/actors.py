"""Builds the actor of any agent, and checks that a user's agent has all its parts."""

import contextlib
from typing import Any

import torch

from fastrl.agents.api import Actor, Agent
from fastrl.agents.registry import Family
from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.nets.model import seeded
from fastrl.runs import archive
from fastrl.seeding import derive


def build_actor(chosen: Family, config: Any, spec: Spec, backend: Backend) -> Actor:
    """Returns a new actor of an agent, to load saved state into."""
    with seeded_if_own(chosen, 0):
        return chosen.load().Actor(config, spec, backend)


def seeded_if_own(chosen: Family, seed: int) -> contextlib.AbstractContextManager:
    """A user's modules draw their first weights from torch's global generator, so it is seeded while they are built."""
    return seeded(derive(seed, "weights")) if chosen.own else contextlib.nullcontext()


def check_own(agent: Agent) -> None:
    """Finds now the mistakes in a user's agent that would otherwise show only when it is first saved."""
    name = type(agent).__name__
    if not hasattr(agent, "context"):
        raise UsageError(f"{name}.__init__ must call super().__init__(options, context).")
    for part, how in (("env", "context.make_env()"), ("actor", "self.Actor(options, context.spec, context.backend)")):
        if not hasattr(agent, part):
            raise UsageError(f"{name}.__init__ must set self.{part}, as in self.{part} = {how}.")
    state = agent.actor.state_dict()
    unsaved = [key for key, part in vars(agent.actor).items() if isinstance(part, torch.nn.Module)]
    if unsaved and not state:
        raise UsageError(f"{type(agent.actor).__name__} saves nothing. Name its state, as in saved = {tuple(unsaved)}.")
    archive.check({"actor": state, "agent": agent.state_dict()})
