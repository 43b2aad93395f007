"""Python's side of the kernels in `fused.py`: it lays out their memory, and does the tasks that they hand back."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.agents.dqn import fused
from fastrl.agents.dqn.exploration import Explorer
from fastrl.agents.dqn.learner import Learner
from fastrl.agents.dqn.loss_kernel import Outputs
from fastrl.agents.dqn.schedule import NOTHING, Schedule
from fastrl.envs.base import BatchedEnv, Step
from fastrl.kernels.laps import new_laps
from fastrl.kernels.simd import aligned
from fastrl.nets.mlp import MlpModel
from fastrl.nets.normalizers import encoder_arrays
from fastrl.phases import Phases
from fastrl.replay import ReplayBuffer
from fastrl.replay.sampler_kernels import SamplerArrays
from fastrl.replay.storage import batch_arrays
from fastrl.replay.storage_kernels import StepArrays

_SECONDS_PER_CALL = 0.02  # of the fused loop, so that progress, budgets and Ctrl-C do not wait


def can_serve(learner: Learner) -> bool:
    """Returns whether the run has a loss kernel, and an MLP over floats that is too small to be worth two threads."""
    online, floats = learner.function.online, learner.function.spec.dtype == "float32"
    small = isinstance(online, MlpModel) and len(online.shares(learner.options.batch_size)) == 1
    return learner.rule is not None and floats and small


class KernelDriver:
    """Runs each phase of an iteration in one call, or on a compiled env, many iterations in one.

    `do_task` is called with REVIEW and SORT. A TD error or a gradient that is not finite raises FloatingPointError.
    """

    def __init__(
        self,
        learner: Learner,
        replay: ReplayBuffer,
        explorer: Explorer,
        plan: Schedule,
        phases: Phases,
        do_task: Callable[[int, int], None],
    ) -> None:
        self._plan, self._explorer, self._phases, self._do_task = plan, explorer.arrays, phases, do_task
        envs = len(replay.current)
        self._networks, self._learning = _networks(learner, envs), _learning(learner)
        self._replay = _replay(learner, replay)
        self._action = np.zeros(envs, np.int64)
        self._laps = new_laps(len(fused.PHASES), phases.timed)
        self._iterations_per_call = 1
        self._entry_points: dict[Any, Callable[..., Any]] = {}

    def _call(self, kernel: Any, *arguments: Any) -> Any:
        if kernel not in self._entry_points:
            self._entry_points[kernel] = kernels.entry_point(kernel, *arguments)
        return self._entry_points[kernel](*arguments)

    def act(self, obs: Tensor, epsilon: float) -> Tensor:
        flat = np.ascontiguousarray(obs.numpy()).reshape(len(self._action), -1)
        self._call(fused.act, self._networks, self._explorer, self._replay.columns, flat, epsilon, self._action)
        return torch.from_numpy(self._action)

    def learn(self, plan: Schedule, steps: int) -> None:
        while task := self._call(fused.learn, self._networks, self._learning, self._replay, plan, steps, self._laps):
            self._serve(task, steps)
        self._report_laps()

    def store(self, step: Step) -> None:
        state = (self._networks, self._learning, self._replay, self._explorer)
        if not self._call(fused.store, *state, self._action, StepArrays.of(step)):
            raise FloatingPointError

    def iterate(self, env: BatchedEnv, until: float) -> None:
        """Runs at least one iteration on a compiled env, and stops at `until` steps or when it is time to return."""
        state = (self._networks, self._learning, self._replay, self._explorer, self._plan)
        loop = functools.partial(self._call, fused.iterate, *state, env.kernel, _step_of(env), self._action, self._laps)
        allowed = env.steps + self._iterations_per_call * env.num_envs
        last, started = max(env.steps + 1, math.ceil(min(until, allowed))), time.perf_counter()
        task, env.steps = loop(env.steps, last, False)
        while task != NOTHING:
            if task == fused.ENV_FAULT:
                env.raise_fault()
            self._serve(task, env.steps)
            task, env.steps = loop(env.steps, last, True)
        self._report_laps()
        if time.perf_counter() - started > _SECONDS_PER_CALL:
            self._iterations_per_call = max(1, self._iterations_per_call // 2)
        elif env.steps == allowed:
            self._iterations_per_call *= 2

    def _serve(self, task: int, steps: int) -> None:
        if task == fused.DIVERGED:
            raise FloatingPointError
        self._do_task(task, steps)

    def _report_laps(self) -> None:
        if len(self._laps) and self._laps[:-1].any():
            self._phases.split(
                {name: ticks for name, ticks in zip(fused.PHASES, self._laps.tolist(), strict=False) if ticks}
            )
        self._laps[:] = 0


def _networks(learner: Learner, envs: int) -> fused.Networks:
    function: Any = learner.function
    online, size = function.online, math.prod(function.spec.shape)
    return fused.Networks(
        encoder_arrays(function.encode, size),
        online.net,
        (function.prior or online).net,
        online.workspace(learner.options.batch_size),
        function.options.prior_scale,
        aligned(envs, size),
        aligned(envs, online.outputs),
    )


def _learning(learner: Learner) -> fused.Learning:
    assert learner.rule and isinstance(learner.target, MlpModel)
    rows, double = learner.options.batch_size, learner.options.double
    online, next_select, next_target, grad_out = (aligned(rows, learner.target.outputs) for _ in range(4))
    return fused.Learning(
        learner.rule,
        double,
        learner.target.net,
        learner.optimizer.arrays,
        learner.torso_grad.numpy(),
        learner.loss.numpy(),
        Outputs(online, next_select if double else next_target, next_target),
        grad_out,
        aligned(rows),
    )


def _replay(learner: Learner, replay: ReplayBuffer) -> fused.Replay:
    assert replay.sampler is not None
    envs = len(replay.current)
    return fused.Replay(
        replay.storage.arrays,
        SamplerArrays.of(replay.sampler),
        learner.columns.arrays(),
        batch_arrays(replay.batch),
        replay.prioritized,
        replay.prioritized and learner.options.entry == "td",
        float(replay.priority_limit),
        np.zeros(2 * envs, np.int64),
        np.zeros(max(learner.options.batch_size, 2 * envs)),
    )


def _step_of(env: BatchedEnv) -> StepArrays:
    """Returns the buffers in which a compiled env leaves each step."""
    buffers = {name: getattr(env.kernel, name) for name in StepArrays._fields if name != "valid"}
    return StepArrays(valid=np.empty(0, bool), **buffers)
