"""The least time that a phase could take on this machine, where that can be measured."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fastrl.agents.api import Agent, Context
from fastrl.backend import machine
from fastrl.envs.adapters.pool import PoolEnv
from fastrl.envs.base import OnlyOneInstance
from fastrl.kernels.dense import matmul
from fastrl.kernels.simd import aligned
from fastrl.kernels.team import Task, Team, shared
from fastrl.perf import measure
from fastrl.perf.cases import first_legal, random_actions
from fastrl.perf.measure import Work

_SECONDS = 0.15
_CACHED_SIDE = 192


class Ceiling(NamedTuple):
    what: str
    rate: float
    unit: str
    seconds: float  # that the phase's work would take at that rate


@contextlib.contextmanager
def bare_env(context: Context, agent: Agent) -> Iterator[Work]:
    """Gives a function that steps the envs with random actions and no agent. For envpool it calls only its `step`."""
    with contextlib.ExitStack() as stack:
        try:
            env = stack.enter_context(context.make_env(agent.env.num_envs, "bare", allow_fewer=True))
        except OnlyOneInstance:
            env = agent.env
        env.reset()
        supply = random_actions(env.spec, env.num_envs)
        pool: Any = env.pool if isinstance(env, PoolEnv) else None

        def work() -> int:
            actions = next(supply) if env.action_mask is None else first_legal(env.spec, env.action_mask)
            pool.step(actions.numpy()) if pool else env.step(actions.to(env.device))
            return env.num_envs

        yield work


def matrix_rate(device: torch.device, precision: str) -> float:
    """Returns the FLOP/s of a large product on torch's threads: the better of torch's and, on the CPU, our own.

    A BLAS that does not know a CPU's widest vectors reaches only half its rate.
    """
    side = 1024 if device.type == "cpu" else 8192
    a = torch.ones(side, side, device=device, dtype=torch.bfloat16 if precision == "bf16" else None)
    products: list[Work] = [lambda: len(a @ a) * 2 * side**2]
    if device.type == "cpu" and precision != "bf16":
        products.append(_own_products(Team(torch.get_num_threads())))
    return max(_best(product, device) for product in products)


def _own_products(team: Team) -> Work:
    """Returns a function that has each thread multiply matrices that stay in its cache, as a layer's do."""
    out, a = aligned(team.threads, _CACHED_SIDE, _CACHED_SIDE), aligned(_CACHED_SIDE, _CACHED_SIDE)
    a[:], tasks = 1, 32 * team.threads

    def work() -> int:
        _square(team.muster(tasks), tasks, 1, out, a)
        return tasks * 2 * _CACHED_SIDE**3

    return work


@shared
def _square(task: Task, out: np.ndarray, a: np.ndarray) -> None:
    matmul(out[task.member], a[:0], a, a)


def copy_rate(device: torch.device) -> float:
    source, target = torch.ones(2, 2**26, dtype=torch.uint8, device=device)
    return _best(lambda: len(target.copy_(source)), device)


def _best(work: Work, device: torch.device) -> float:
    return max(measure.rates(work, 2, _SECONDS, device))


def ceilings(context: Context, agent: Agent, steps: int, updates: int) -> dict[str, Ceiling]:
    """Returns the ceiling of each phase that has one, for a stretch of training with this many steps and updates."""
    with machine.torch_threads(context.backend.threads):
        with bare_env(context, agent) as work:
            bare = statistics.median(measure.rates(work, 3, 2 * _SECONDS, context.backend.device))
        copies, products = copy_rate(context.backend.device), matrix_rate(context.backend.device, agent.precision)
    found = {"env": Ceiling("bare env", bare, "steps/s", steps / bare)}
    for phase, (amount, unit) in agent.workload(steps, updates).items():
        what, rate = ("matrix product", products) if unit == "FLOP" else ("memory copy", copies)
        found[phase] = Ceiling(what, rate, f"{unit}/s", amount / rate)
    return found
