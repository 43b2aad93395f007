"""The Q-learning agent: act, step the envs while learning, store."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastrl.agents.api import Agent, Context, Stateful
from fastrl.agents.dqn import driver, schedule
from fastrl.agents.dqn.columns import Columns
from fastrl.agents.dqn.compact import CompactModel
from fastrl.agents.dqn.exploration import Explorer
from fastrl.agents.dqn.learner import Learner
from fastrl.agents.dqn.network import QFunction
from fastrl.agents.dqn.options import CONVOLUTIONAL, QOptions
from fastrl.agents.dqn.prior import PriorCache
from fastrl.agents.dqn.rewards import RewardUnit, require_learnable
from fastrl.agents.dqn.visits import Visits
from fastrl.backend import Backend
from fastrl.backend.machine import gains_from_bf16, require_memory
from fastrl.envs.base import BatchedEnv, Step
from fastrl.errors import Diverged
from fastrl.nets.images import Blocks
from fastrl.replay import RankSampler, ReplayBuffer
from fastrl.replay.storage import Change

_CALIBRATION_SAMPLE = 1024
_LARGEST_VALUE = 1e15  # the gradient of an error much beyond this overflows float32


class QAgent(Agent):
    """The methods here are the algorithm in torch. Where `driver.can_serve`, one kernel stands in for them."""

    Options = QOptions
    Actor = QFunction
    supports_action_mask = True
    saved = ("learner", "replay", "explorer", "visits", "ties", "reward_unit", "calibrated")

    def __init__(self, options: QOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = _precision(options, context)
        self.overlap, self.threads = _share_threads(options, context)
        backend, dtype = (
            context.backend.with_threads(self.threads),
            torch.bfloat16 if self.precision == "bf16" else torch.float32,
        )
        activations = 32 * options.batch_size * options.heads * (sum(options.hidden) + context.spec.action_size)
        require_memory(activations, backend.device, "One update", "Lower --batch-size, --hidden or --heads.")

        self.replay = _replay(options, context, backend)
        self.actor = QFunction(options, context.spec, backend, context.seed, dtype)
        self.ties = self.actor.ties
        self.learner = Learner(self.actor, Columns.of(self.replay))
        self.prior = PriorCache(self.actor, self.replay)
        self.reward_unit = RewardUnit(self.actor.reward_scale, bool(options.prior_scale))
        self.explorer = Explorer(options, context, self.replay)
        self.visits = Visits(options, context, self.replay, self.actor.reward_scale)
        self.plan = schedule.Schedule.of(options, context.num_envs)
        self.calibrated = False  # whether the encoder has been fitted
        env_threads = context.backend.threads
        if isinstance(self.actor.online, CompactModel):
            # An emulator's step and an update on it take turns at being the longer, so each may use the other's core.
            self.threads = 1  # idle torch threads would spin, and the learner has its own
        elif self.overlap:
            env_threads = max(1, env_threads - self.threads)
        self.env = context.make_env(threads=env_threads, life_loss=options.life_loss)

        self._driver = None
        if driver.can_serve(self.learner):
            parts = (self.learner, self.replay, self.explorer, self.visits, self.plan, self.env.kernel)
            self._driver = driver.KernelDriver(*parts, self.phases, self._do_task)
        self._capture()
        self._start_episodes()

    def _capture(self) -> None:
        """Wraps the parts that a GPU replays as graphs. A graph keeps to the branches that it was captured with."""
        graphs = self.actor.backend.graphs
        self._choose_actions = graphs(self._choose_actions_eagerly)
        self._train = graphs(lambda: self.learner.update(self.visits.shape(self.replay.gather())), trains=True)
        self._write = graphs(self._write_eagerly) if self.replay.resident else self._write_eagerly

    @property
    def updates(self) -> int:  # type: ignore[override]
        return int(self.plan.counts[schedule.UPDATES])

    @property
    def epsilon(self) -> float:
        return schedule.epsilon(self.plan, self.env.steps)

    def advance(self, steps: float) -> None:
        try:
            if self._driver and self.env.kernel is not None:
                self.phases.enter("learn")
                self._driver.iterate(self.env, steps)
            else:
                self._iterate_stepwise()
        except FloatingPointError:
            raise self._diverged() from None

    def iterate(self) -> None:
        self.advance(0)

    def _iterate_stepwise(self) -> None:
        """Learning comes before storing, so that the envs can step meanwhile with no change to the result."""
        self.phases.enter("act")
        action, steps = self._act(), self.env.steps
        self.phases.enter("env")
        action = action.cpu() if self.context.source.on_host else action  # the env and the replay share one download
        self.env.send(action)
        step = None if self.overlap else self.env.recv()
        self.phases.enter("learn")
        self._learn(steps)
        self.phases.enter("env")
        step = step or self.env.recv()
        self.phases.enter("store")
        self._store(action, step)
        self._obs = step.obs

    def _act(self) -> Tensor:
        if self._driver:
            return self._driver.act(self._obs, self.env.steps)
        self.explorer.epsilon.fill_(self.epsilon)
        return self._choose_actions(self._obs)

    def _choose_actions_eagerly(self, obs: Tensor) -> Tensor:
        return self.visits.steer(self.explorer.choose(self.actor.expected(self.actor.online(self.actor.encode(obs)))))

    def _learn(self, steps: int, plan: schedule.Schedule | None = None) -> None:
        if self._driver:
            return self._driver.learn(steps, plan)
        self.replay.synchronize()
        while (due := schedule.next_task(plan or self.plan, steps))[0] != schedule.NOTHING:
            self._do_task(*due)

    def _do_task(self, task: int, steps: int) -> None:
        if task == schedule.UPDATE:
            self._update(steps)
        elif task == schedule.COPY_TARGET:
            self.learner.copy_target()
        elif task == schedule.SORT:
            assert isinstance(self.replay.sampler, RankSampler)
            self.replay.sampler.sort()
        else:
            self._review(steps)

    def _update(self, steps: int) -> None:
        """Takes one gradient step, with the schedules as they stand at `steps`."""
        self.phases.enter("sample")
        self.replay.choose(schedule.linear(self.plan.beta, steps))
        self.phases.enter("learn")
        if self.options.lr_halving:
            self.learner.optimizer.lr.fill_(schedule.learning_rate(self.plan, steps))
        errors = self._train()
        if self.replay.prioritized:
            self.phases.enter("priorities")
            self.replay.update(errors)

    def _review(self, steps: int) -> None:
        """Brings up to date the encoder, the horizon, the unit of the rewards and the way of exploring."""
        storage, counts = self.replay.storage, self.plan.counts
        if not self.calibrated:
            self._calibrate()
        if steps == counts[schedule.BEGAN_AT] and self.visits.begin_if_useful():
            self._capture()
        if self.options.n_step_start or self.options.gamma_start:
            storage.set_horizon(*schedule.horizon(self.options, steps))
        if self.options.scale_rewards:
            self.reward_unit.review(storage.reward[: storage.used])
        if self.visits.active:
            self.visits.review(storage.reward[: storage.used])
        if counts[schedule.EPSILON_FALLS_FROM] < 0 and (self.visits.active or self._has_seen_an_outcome()):
            counts[schedule.EPSILON_FALLS_FROM] = steps - counts[schedule.BEGAN_AT]

    def _has_seen_an_outcome(self) -> bool:
        """Returns whether replay holds anything to prefer: two different rewards, or an end to equal ones."""
        storage, slots = self.replay.storage, self.replay.drawable()
        rewards = storage.reward[slots]
        return bool((rewards != rewards[:1]).any() or rewards[storage.terminated[slots]].any())

    def _calibrate(self) -> None:
        """Fits the encoder to the warm-up's observations, once."""
        slots, self.calibrated = self.replay.drawable(), True
        self.actor.encode.update(self.replay.observations(slots[:: -(-len(slots) // _CALIBRATION_SAMPLE)]))
        if self.actor.encode.state_dict():
            self.prior.rebuild()

    def _store(self, action: Tensor, step: Step) -> None:
        if self._driver:
            return self._driver.store(step)
        self.replay.register(*self._write(action, *step))

    def _write_eagerly(self, action: Tensor, *parts: Any) -> tuple[Change, Tensor | None]:
        """Takes a step in its parts, as a captured function must. Returns what the sampler has to hear of it."""
        step = Step(*parts)
        self.explorer.bootstrap(step.done)
        change = self.replay.store(action, step, self.env.on_host(step) if self.context.source.on_host else None)
        self.prior.follow(step, change)
        self.visits.arrive(step, change.final)
        return change, self._entry_errors(change)

    def _entry_errors(self, change: Change) -> Tensor | None:
        """Returns the TD errors of `change.entered`, if transitions enter at those."""
        if self.options.entry == "max" or not self.replay.prioritized:
            return None
        if self.replay.backend.static_shapes:
            return self.learner.errors(self.replay.read(change.entered.view(-1).clamp(min=0))).view(2, -1)
        errors, real = torch.zeros(change.entered.shape), change.entered >= 0
        if real.any():
            errors[real] = self.learner.errors(self.replay.read(change.entered[real]))
        return errors

    def _start_episodes(self) -> None:
        self._obs = self.env.reset()
        change = self.replay.restart(self._obs, self.env.action_mask)
        self.prior.write(self.replay.current, self._obs)
        self.replay.register(change, self._entry_errors(change))

    def metrics(self) -> dict[str, float]:
        if self.learner.optimizer.skipped > 0:
            raise self._diverged()
        return self.env.episodes.metrics() | {"loss": float(self.learner.loss), "epsilon": self.epsilon}

    def check(self) -> None:
        if self.learner.optimizer.skipped > 0 or not self.actor.scaled_q(self._obs).abs().max() < _LARGEST_VALUE:
            raise self._diverged()
        storage = self.replay.storage
        if self.reward_unit.fitted if self.options.scale_rewards else self.options.loss != "huber":
            require_learnable(float(storage.reward[: storage.used].abs().max()), float(self.actor.reward_scale))

    def _diverged(self) -> Diverged:
        return Diverged(f"TD errors stopped being finite by step {self.env.steps:,}. Lower --lr, or scale the rewards.")

    def update_again(self) -> None:
        self._learn(self.env.steps, self.plan.with_one_update_due(self.env.steps))

    def start_from(self, actor_state: dict[str, Any]) -> None:
        self.actor.load_state_dict(actor_state)
        self.calibrated = self.reward_unit.fitted = True
        self.learner.copy_target()
        self.prior.rebuild()

    @contextlib.contextmanager
    def lend_env(self) -> Iterator[BatchedEnv]:
        """Saves only the env's state meanwhile, because a copy of the replay could be very large."""
        state = copy.deepcopy(self.env.state_dict())
        try:
            yield self.env
        finally:
            self._resume_env(state)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"counts": self.plan.counts.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        first_format = "memory" in state
        state = self._from_format_1(state) if first_format else state
        self.actor.load_state_dict(state["actor"])
        Stateful.load_state_dict(self, {"visits": {}} | state)
        self._capture()
        self.plan.counts[:] = state["counts"]
        self.learner.optimizer.lr.fill_(self.options.lr)
        self.replay.storage.set_horizon(*schedule.horizon(self.options, max(0, state["counts"][schedule.REVIEWED_AT])))
        if first_format:  # it left the newest observations' prior values to the next iteration
            self.prior.write(self.replay.current, self.replay.observations(self.replay.current))
        self._resume_env(state["env"])

    def _resume_env(self, state: dict[str, Any]) -> None:
        if (obs := self.env.load_state_dict(state)) is None:
            self._start_episodes()
        else:
            self._obs = obs

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        *counts, began_at = state["counters"]
        columns = {"prior": state["learner"]["prior"], "head_mask": state["memory"]["storage"]["mask"]}
        return state | {
            "replay": state["memory"] | {"columns": columns},
            "explorer": {"stream": state["stream"], "heads": state["heads"], "held": self.explorer.held},
            "ties": self.ties.state_dict(),
            "calibrated": began_at is not None,
            "reward_unit": self.reward_unit.state_dict(),
            "counts": [*counts, *[-1 if began_at is None else began_at] * 2, 0],
        }


def _replay(options: QOptions, context: Context, backend: Backend) -> ReplayBuffer:
    return ReplayBuffer(
        context.spec,
        context.num_envs,
        options.capacity,
        options.batch_size,
        sampler=options.replay,
        alpha=options.alpha,
        n_step=options.longest_window,
        gamma=options.gamma,
        columns=Columns.wanted(options, context.spec),
        reward_limit=1 if options.clip_rewards else math.inf,
        priority_limit=options.priority_clip or math.inf,
        auto_sort=not options.sort_every,
        seed=context.seed,
        backend=backend,
        envs_on_host=context.source.on_host,
    )


def _precision(options: QOptions, context: Context) -> str:
    if options.net not in CONVOLUTIONAL:
        return context.float_precision("This network")
    in_kernels = options.net == "compact" and Blocks.has_kernels(context.spec, context.backend)  # see `CompactModel`
    gains = gains_from_bf16(context.backend.device) and not in_kernels
    return context.precision.replace("auto", "bf16" if gains else "float32")


def _share_threads(options: QOptions, context: Context) -> tuple[bool, int]:
    """Returns whether the envs step while the agent learns, and the learner's share of the threads."""
    threads = context.backend.threads
    if context.backend.device.type == "cuda":
        return context.source.on_host, 1
    overlap = options.overlap and context.source.has_threads and threads > 1
    return overlap, threads // 2 if overlap else threads
