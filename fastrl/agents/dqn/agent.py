"""The Q-learning agent: act, step the envs while learning, store."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fastrl.agents.api import Context, Stateful
from fastrl.agents.dqn import driver, resources, schedule
from fastrl.agents.dqn.agenda import Agenda
from fastrl.agents.dqn.behaviour import Explorer
from fastrl.agents.dqn.columns import Columns
from fastrl.agents.dqn.learner import Learner
from fastrl.agents.dqn.network import QFunction
from fastrl.agents.dqn.options import QOptions
from fastrl.agents.dqn.prior import PriorCache
from fastrl.agents.dqn.rewards import RewardUnit, require_learnable
from fastrl.agents.offpolicy import OffPolicyAgent
from fastrl.agents.replay_bonus import ReplayBonus
from fastrl.backend import TORCH_CPU, Backend
from fastrl.backend.machine import require_memory
from fastrl.envs.base import Step
from fastrl.envs.card import CardEnv
from fastrl.errors import Diverged, RunError
from fastrl.replay import ReplayBuffer
from fastrl.replay.storage import Change

_CALIBRATION_SAMPLE = 1024
_ITERATIONS_AHEAD = 32  # that one call sends to a GPU
_LARGEST_VALUE = 1e15  # the gradient of an error much beyond this overflows float32


class QAgent(OffPolicyAgent):
    """The methods here string the algorithm's steps together, on any device.

    With the env on a GPU, an iteration of them is one graph. Where `driver.can_serve`, one kernel stands in for them.
    """

    Options = QOptions
    Actor = QFunction
    supports_action_mask = True
    saved = ("learner", "replay", "prior", "explorer", "bonus", "ties", "reward_unit")

    def __init__(self, options: QOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = resources.precision(options, context)
        self.overlap, threads = resources.share_threads(options, context)
        backend = context.backend.with_threads(threads)
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        activations = 32 * options.batch_size * options.heads * (sum(options.hidden) + context.spec.action_size)
        require_memory(activations, backend.device, "One update", "Lower --batch-size, --hidden or --heads.")

        self.replay = _replay(options, context, backend)
        self.actor = QFunction(options, context.spec, backend, context.seed, dtype)
        self.ties = self.actor.ties
        self.learner = Learner(self.actor, Columns.of(self.replay))
        self.prior = PriorCache(self.actor, self.replay)
        self.reward_unit = RewardUnit(self.actor.reward_scale)
        self.bonus = ReplayBonus(options, context, self.replay, self.actor.reward_scale)
        self.plan = schedule.UpdatePlan.of(options, context.num_envs)
        self.agenda = Agenda(self.plan, context.num_envs, backend.device)
        self.explorer = Explorer(options, context, self.replay, self.agenda.epsilons)
        self.threads, env_threads = resources.settle_threads(self.actor, threads, context.backend.threads, self.overlap)
        self.env = context.make_env(threads=env_threads, life_loss=options.life_loss)

        self._driver = None
        if driver.can_serve(self.learner):
            parts = (self.learner, self.replay, self.explorer, self.bonus, self.plan, self.env.kernel)
            self._driver = driver.KernelDriver(*parts, self.phases, self._do_chore)
        self._graphs = graphs = backend.graphs
        self._choose, self._train = graphs(self._choose_eagerly), graphs.variants(self._train_eagerly)
        self._write = graphs(self._write_eagerly) if self.replay.resident else self._write_eagerly
        self._whole = None  # the iteration as one graph
        if isinstance(self.env, CardEnv) and self.replay.self_contained:
            self.env.checks_each_step, self._whole = False, graphs.variants(self._iterate_on_card)
        self._start_episodes()

    @property
    def updates(self) -> int:  # type: ignore[override]
        return int(self.plan.counts[schedule.UPDATES])

    @property
    def epsilon(self) -> float:
        return sum(schedule.epsilons(self.plan, self.env.steps)) / 2

    def advance(self, steps: float) -> None:
        try:
            if self._driver and self.env.kernel is not None:
                self.phases.enter("learn")
                self._driver.iterate(self.env, steps)
            elif self._whole:
                self._advance_on_card(steps)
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
        action = action if self.replay.resident else action.cpu()  # the env and the replay share one download
        self.env.send(action)
        step = None if self.overlap else self.env.recv()
        self.phases.enter("learn")
        self._learn(steps)
        self.phases.enter("env")
        step = step or self.env.recv()
        self.phases.enter("store")
        self._store(action, step)
        self.obs = step.obs

    def _advance_on_card(self, until: float) -> None:
        assert self._whole
        for _ in range(_ITERATIONS_AHEAD):
            steps, counting = self.env.steps, self.bonus.beta(self.age) > 0
            self.agenda.set_epsilons(self.plan, steps)
            tasks, with_bonus = self.agenda.due(self.plan, steps)
            self.agenda.send()
            if schedule.RECALIBRATE in tasks:  # it reads back, ever more seldom
                self._graphs.run(functools.partial(self._iterate_on_card, tasks, counting, with_bonus))
            else:
                self._whole(tasks, counting, with_bonus)
            self.env.steps = steps + self.env.num_envs
            if self.env.steps >= until:
                break
        self._graphs.keep_pace()

    def _iterate_on_card(self, tasks: bytes, counting: bool, with_bonus: bool) -> None:
        env: Any = self.env
        self.phases.enter("act")
        action = self._choose(self.obs, env.actions)
        if counting:
            self.bonus.count_step(self.obs, action)
        self.phases.enter("env")
        env.send(env.actions)
        env.steps += env.num_envs  # a chore may look for a fault, which compares this with the card's own count
        self._do_tasks(tasks, with_bonus)
        self.phases.enter("store")
        self._store(action, env.latest)

    def _act(self) -> Tensor:
        if self._driver:
            return self._driver.act(self.obs, self.env.steps)
        self.agenda.set_epsilons(self.plan, self.env.steps)
        self.agenda.send()
        action = self._choose(self.obs)
        if self.bonus.beta(self.age):
            self.bonus.count_step(self.obs, action)
        return action

    def _choose_eagerly(self, obs: Tensor, env_action: Tensor | None = None) -> Tensor:
        return self.explorer.choose(self.actor.expected(self.actor.online(self.actor.encode(obs))), env_action)

    def _learn(self, steps: int, plan: schedule.UpdatePlan | None = None) -> None:
        if self._driver:
            return self._driver.learn(steps, plan)
        self.replay.synchronize()
        due = self.agenda.due(plan or self.plan, steps)
        self.agenda.send()
        self._do_tasks(*due)

    def _do_tasks(self, tasks: bytes, with_bonus: bool) -> None:
        updates = itertools.count()
        for task in tasks:
            if task == schedule.UPDATE:
                self._update(next(updates), with_bonus)
            else:
                self._do_chore(task, self.agenda.steps)

    def _do_chore(self, task: int, steps: int) -> None:
        if task == schedule.COPY_TARGET:
            self.learner.copy_target()
        elif task == schedule.SORT:
            self.replay.sort()
        else:
            self._check_env()
            self._recalibrate(steps)

    def _update(self, index: int, with_bonus: bool) -> None:
        """Takes one gradient step, at the rates in a row of the agenda."""
        self.phases.enter("sample")
        rates = self.agenda.rates if self.replay.self_contained else self.agenda.on_host
        self.replay.choose(rates[index, schedule.BETA, None])
        self.phases.enter("learn")
        errors = self._train(index, with_bonus)
        if self.replay.prioritized:
            self.phases.enter("priorities")
            self.replay.update(errors)

    def _train_eagerly(self, index: int, with_bonus: bool) -> Tensor:
        batch, rates = self.replay.gather(), self.agenda.rates[index, :, None]
        if with_bonus:
            self.bonus.add_to(batch, rates[schedule.BONUS])
        return self.learner.update(batch, rates[schedule.LR])

    def _recalibrate(self, steps: int) -> None:
        """Brings up to date what follows the data or anneals in coarse steps."""
        storage, counts = self.replay.storage, self.plan.counts
        if steps == counts[schedule.BEGAN_AT]:
            self._calibrate()
        storage.set_horizon(*schedule.horizon(self.options, age := schedule.age(self.plan, steps)))
        if self.options.scale_rewards:
            # While it explores a grid, a prior stands for a prize in an unseen cell, and must outweigh the way's costs.
            exploring = age < self.options.exploration_steps and len(self.env.spec.shape) > 1
            exploring &= not self.env.spec.entities
            self.reward_unit.recalibrate(storage.reward[: storage.used], exploring and self.options.prior_scale > 0)
        if counts[schedule.EPSILON_FALLS_FROM] < 0 and self._has_seen_an_outcome():
            counts[schedule.EPSILON_FALLS_FROM] = steps - counts[schedule.BEGAN_AT]

    def _has_seen_an_outcome(self) -> bool:
        """Returns whether replay holds anything to prefer: two different rewards, or an end to equal ones."""
        storage, slots = self.replay.storage, self.replay.drawable()
        rewards = storage.reward[slots]
        return bool((rewards != rewards[:1]).any() or rewards[storage.terminated[slots]].any())

    def _calibrate(self) -> None:
        """Fits the bonus's grid to the warm-up's observations, and the encoder too unless it came with the policy."""
        slots = self.replay.drawable()
        sample = self.replay.observations(slots[:: -(-len(slots) // _CALIBRATION_SAMPLE)])
        if self.bonus.beta(self.age):
            self.bonus.count_replay(sample)
        if self.init_age is None and self.actor.encode.state_dict():
            self.actor.encode.calibrate(sample)
            self.prior.rebuild()

    def _store(self, action: Tensor, step: Step) -> None:
        if self._driver:
            return self._driver.store(step)
        self.replay.register(*self._write(action, *step))

    def _write_eagerly(self, action: Tensor, *parts: Any) -> tuple[Change, Tensor | None]:
        """Takes a step in its parts, as a captured function must. Returns what the sampler has to hear of it."""
        step = Step(*parts)
        self.explorer.bootstrap(step.done)
        change = self._add_to_replay(action, step)
        self.prior.follow(step, change)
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
        self.obs = self.env.reset()
        change = self.replay.restart(self.obs, self.env.action_mask)
        self.prior.write(self.replay.current, self.obs)
        self.replay.register(change, self._entry_errors(change))

    def _check_env(self) -> None:
        """Raises a fault that the env has had on a GPU, once the schedule is back at where it was then."""
        try:
            self.env.check()
        except RunError:
            counts, steps = self.plan.counts, self.env.steps
            counts[schedule.UPDATES] = int(self.learner.optimizer.steps)
            counts[schedule.TARGET_COPIES] = min(counts[schedule.TARGET_COPIES], steps // self.plan.target_every)
            for began in (schedule.BEGAN_AT, schedule.RECALIBRATED_AT):
                counts[began] = counts[began] if counts[began] < steps else -1
            raise

    def metrics(self) -> dict[str, float]:
        self._check_env()
        if self.learner.optimizer.skipped > 0:
            raise self._diverged()
        own = {"loss": float(self.learner.loss.sum()), "epsilon": self.epsilon}
        return self.env.episodes.metrics() | own | self.bonus.metrics(self.age)

    def check(self) -> None:
        self._check_env()
        if self.learner.optimizer.skipped > 0 or not self.actor.scaled_q(self.obs).abs().max() < _LARGEST_VALUE:
            raise self._diverged()
        storage = self.replay.storage
        if self.reward_unit.fitted if self.options.scale_rewards else self.options.loss not in ("huber", "munchausen"):
            require_learnable(float(storage.reward[: storage.used].abs().max()), float(self.actor.reward_scale))

    def _diverged(self) -> Diverged:
        return Diverged(f"TD errors stopped being finite by step {self.env.steps:,}. Lower --lr, or scale the rewards.")

    def update_again(self) -> None:
        self._learn(self.env.steps, self.plan.with_one_update_due(self.env.steps))

    def start_from(self, actor_state: dict[str, Any]) -> None:
        self.actor.load_state_dict(actor_state)
        self.reward_unit.fitted = True
        self.plan.counts[schedule.INIT_AGE] = self.init_age = self.init_age or 0
        if self.init_age:
            self.plan.counts[schedule.EPSILON_FALLS_FROM] = 0
        self.learner.copy_target()
        self.prior.rebuild()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"counts": self.plan.counts.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.actor.load_state_dict(state["actor"])
        Stateful.load_state_dict(self, state)
        self.plan.counts[:], self.init_age = state["counts"], state["init_age"]
        recalibrated_at = schedule.age(self.plan, max(0, state["counts"][schedule.RECALIBRATED_AT]))
        self.replay.storage.set_horizon(*schedule.horizon(self.options, recalibrated_at))
        if not self.prior.complete:
            self.prior.rebuild()
        self._resume_env(state["env"])

    def workload(self, steps: int, updates: int) -> dict[str, tuple[float, str]]:
        options, actor, obs = self.options, self.actor, self.replay.observations(self.replay.batch.slot)
        if options.net == "fruit" and actor.backend.kernels:  # torch counts only the products that it does itself
            actor = QFunction(options, actor.spec, TORCH_CPU)
        flops, frame_bytes = actor.online.flops(actor.encode(obs)), obs[0].nbytes // actor.spec.stack
        return {
            "act": (steps * flops, "FLOP"),
            "store": (steps * flops, "FLOP") if options.prior_scale else (steps * frame_bytes, "B"),
            "sample": (updates * 2 * obs.nbytes, "B"),
            "learn": (updates * options.batch_size * flops * (4 + options.double), "FLOP"),  # a backward counts as two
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
        envs_on_host=backend.static_shapes and not context.source.steps_on(backend.device),
    )
