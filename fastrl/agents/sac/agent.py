"""Soft actor-critic (Haarnoja et al., 2018, arXiv 1812.05905): act, step the envs while learning, store.

An update draws n-step windows (s, a, R, discount, s') from replay, and actions b ~ pi(s) and b' ~ pi(s'). It descends

    critics:      (Q_i(s, a) - R - discount * (min_i Q'_i(s', b') - [T log pi(b' | s')]))^2 / 2
    policy:       T log pi(b | s) - min_i Q_i(s, b)
    temperature:  log T * (-log pi(b | s) - target entropy)

and then moves each target Q' by the share tau towards its Q. The term in brackets needs `backup_entropy`. Without it,
as in RLPD (Ball et al., 2023, arXiv 2302.02948), values are the env's own, and entropy never pays for staying alive or
for dying. The target entropy falls as the run goes on, so the policy's objective too tends to the env's return.

As in SimbaV2 (Lee et al., 2025, arXiv 2502.15280), inputs are standardised, rewards are scaled, and there is a second
critic only where episodes terminate. Elsewhere its pessimism slows learning.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastrl.agents.api import Context, Stateful
from fastrl.agents.offpolicy import OffPolicyAgent
from fastrl.agents.replay_bonus import ReplayBonus
from fastrl.agents.sac import fused
from fastrl.agents.sac.actor import SacActor
from fastrl.agents.sac.behaviour import Explorer
from fastrl.agents.sac.learner import Learner
from fastrl.agents.sac.losses import BETA, BONUS
from fastrl.agents.sac.options import SacOptions
from fastrl.agents.schedules import inverse_time, linear, warm_up
from fastrl.backend.machine import require_memory
from fastrl.backend.transfer import copy_to
from fastrl.envs.base import Step
from fastrl.envs.card import CardEnv
from fastrl.errors import Diverged, RunError
from fastrl.kernels import in_background
from fastrl.kernels.rows import copy_rows
from fastrl.nets.normalizers import Normalizer
from fastrl.replay import ReplayBuffer
from fastrl.replay.storage import Change

_GAP, _SHARE = 128, 16  # recalibrations lie this many steps apart, or this fraction of the steps so far
_SAMPLE = 2048  # observations that one of them reads, at most
_REWARD_SIZE = 0.1  # the root mean square of scaled rewards, which gives values of about 10
_WARM_UP = 1000  # updates, in a run that starts from a trained policy


class SacAgent(OffPolicyAgent):
    """With the env on a GPU, an iteration is one graph. So the rates that change between iterations are a tensor."""

    Options = SacOptions
    Actor = SacActor
    saved = ("learner", "replay", "bonus", "explorer", "recalibrated_at")
    actor: SacActor

    def __init__(self, options: SacOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = context.float_precision("sac")
        spec, backend, source, graphs = context.spec, context.backend, context.source, context.backend.graphs
        activations = 64 * options.batch_size * sum((*options.hidden, *options.critic_hidden))
        require_memory(activations, backend.device, "One update", "Lower --batch-size or --critic-hidden.")
        self.replay = ReplayBuffer(
            *(spec, context.num_envs, options.capacity, options.batch_size),
            sampler=options.replay,
            alpha=options.alpha,
            n_step=options.n_step,
            gamma=options.gamma,
            columns={"bucket": ((), torch.int64)} if options.exploration_bonus else {},
            seed=context.seed,
            backend=backend,
            envs_on_host=backend.static_shapes and not source.steps_on(backend.device),
        )
        self.actor = SacActor(options, spec, backend, context.seed)
        self._rates_here = torch.zeros(5, dtype=torch.float64)
        self._rates = self._rates_here.to(backend.device)
        self.learner = Learner(self.actor, context.stream("learn"), self._rates)
        self.bonus = ReplayBonus(options, context, self.replay, self.actor.reward_scale)
        self.explorer, self.recalibrated_at = Explorer(self.actor, context, self._rates), 0
        self._first_update = max(options.warmup_steps, options.n_step * context.num_envs)  # a window is full by then

        self._fused = fused.updater(self.learner, self.replay, self.bonus) if self.actor.in_kernels else None
        largest = self.actor.torso or self.actor.critics[0]
        self.threads = 1 if self._fused else largest.useful_threads(spec.shape, options.batch_size)
        # Envs with threads or processes step by themselves. Beside those of this thread, the updates take another.
        by_itself = source.has_threads or context.subprocesses
        has_spare_cpu = backend.device.type == "cpu" and backend.threads > 1
        self._in_background = has_spare_cpu and not by_itself and not source.compiled
        self.overlap = by_itself or self._in_background or not source.steps_on(backend.device)
        self.env = context.make_env()

        self._explore = graphs(self.explorer.choose)
        self._train = graphs.variants(self._train_eagerly)
        self._write = graphs(self._write_eagerly) if self.replay.resident else self._write_eagerly
        self._whole = None  # the iteration as one graph
        if isinstance(self.env, CardEnv) and self.replay.self_contained:
            self.env.checks_each_step, self._whole = False, graphs.variants(self._iterate)
        self._start_episodes()

    def iterate(self) -> None:
        steps = self.env.steps
        gap = max(_GAP, steps // _SHARE) if self.recalibrated_at else self._first_update
        if steps - self.recalibrated_at >= gap:
            self.phases.enter("normalise")
            self._recalibrate()
        due, with_bonus = self._updates_by(steps) - self.updates, self._set_rates()
        if self._whole:
            self._whole(due, with_bonus)
            self.env.steps, self.updates = steps + self.env.num_envs, self._updates_by(steps)
            self.actor.backend.graphs.keep_pace()
        else:
            self._iterate(due, with_bonus)

    def _updates_by(self, steps: int) -> int:
        ahead = steps - self._first_update
        return int(ahead * self.options.replay_ratio / self.options.batch_size) + 1 if ahead >= 0 else 0

    def _set_rates(self) -> bool:
        """Sets the rates of the next updates, and returns whether those get a bonus."""
        options, age = self.options, self.age
        warmed = 1.0 if self.init_age is None else warm_up(self.updates, _WARM_UP)
        lr = options.lr * warmed * inverse_time(age, options.lr_halving)
        beta = linear((options.beta_start, 1.0, options.beta_steps), age)
        bonus = self.bonus.beta(age) * (_REWARD_SIZE if options.scale_rewards else 1)
        drift = linear((options.drift, 0.0, options.exploration_steps), age)
        entropy = options.target_entropy + math.log(inverse_time(age, options.noise_halving))
        self._rates_here.numpy()[:] = lr, beta, bonus, drift, entropy * self.env.spec.action_size
        if self._rates is not self._rates_here:
            copy_to(self._rates, self._rates_here)
        return bonus > 0

    def _iterate(self, updates: int, with_bonus: bool) -> None:
        """Learning comes before storing, so that the envs can step meanwhile with no change to the result."""
        env: Any = self.env
        self.phases.enter("act")
        action = self._explore(self.obs)
        if with_bonus:
            self.bonus.count_step(self.obs)
        for_env = self.actor.action_scale(action)
        if not self.replay.resident:  # a later download would wait for the updates
            action, for_env = action.cpu(), for_env.cpu()
        elif self._whole:  # after a fault this copies nothing, so the env can still say which action caused it
            copy_rows(env.actions, for_env)
        self.phases.enter("env")
        env.send(env.actions if self._whole else for_env)
        if not updates:
            step = env.recv()
        elif self._in_background:
            with in_background(lambda: self._learn(updates, with_bonus)):
                step = env.recv()
                self.phases.enter("learn")
        else:
            self.phases.enter("learn")
            self._learn(updates, with_bonus)
            self.phases.enter("env")
            step = env.recv()
        self.phases.enter("store")
        self.replay.register(self._write(action, *step))
        self.obs = step.obs

    def _learn(self, updates: int, with_bonus: bool) -> None:
        self.updates += updates
        if self._fused:
            return self._fused(updates)
        if self._in_background and torch.get_num_threads() != self.threads:  # each thread has its own count
            torch.set_num_threads(self.threads)
        try:
            self.replay.synchronize()
            for _ in range(updates):
                self.replay.choose((self._rates if self.replay.self_contained else self._rates_here)[BETA, None])
                self._train(with_bonus)
                self.replay.update(self.learner.errors)
        except FloatingPointError:
            raise self._diverged() from None

    def _train_eagerly(self, with_bonus: bool) -> None:
        batch = self.replay.gather()
        if with_bonus:
            self.bonus.add_to(batch, self._rates[BONUS, None])
        self.learner.update(batch)

    def _write_eagerly(self, action: Tensor, *parts: Any) -> Change:
        """Takes a step in its parts, as a captured function must."""
        return self._add_to_replay(action, Step(*parts))

    def _recalibrate(self) -> None:
        """Fits to the data the statistics of the inputs, the unit of rewards and, at first, the number of critics."""
        self._check_env()
        actor, storage, options = self.actor, self.replay.storage, self.options
        new_steps, first = self.env.steps - self.recalibrated_at, not self.recalibrated_at
        sample, self.recalibrated_at = self.replay.latest(new_steps, _SAMPLE), self.env.steps
        if first and self.bonus.beta(self.age):
            self.bonus.count_replay(sample)
        if first and self.init_age is None:
            actor.encode.calibrate(sample)
            terminates = bool(storage.terminated[: storage.used].any())
            actor.critics_used = {"always": 2, "never": 1, "auto": 1 + terminates}[options.twin_critics]
        if any(isinstance(part, Normalizer) for part in actor.encode.modules()):
            encoder: Any = actor.encode
            encoder.merge(new_steps, encoder.sums(sample) * (new_steps / len(sample)))
        if options.scale_rewards and (size := storage.reward_rms()):
            self.learner.scale_rewards(_REWARD_SIZE / max(size, 1e-30))

    def _start_episodes(self) -> None:
        self.obs = self.env.reset()
        self.replay.start(self.obs)

    def metrics(self) -> dict[str, float]:
        self.check()
        learner, size = self.learner, self.env.spec.action_size
        own = {"loss": float(learner.errors.square().mean()) / 2, "entropy": -float(learner.log_prob.mean()) / size}
        own = own if self.updates else dict.fromkeys(own, math.nan)
        own["temperature"] = float(self.actor.log_temperature.exp())
        return self.env.episodes.metrics() | own | self.bonus.metrics(self.age)

    def _check_env(self) -> None:
        """Raises a fault that the env has had on a GPU, once the count of updates is back at where it was then."""
        try:
            self.env.check()
        except RunError:
            self.updates = int(self.learner.optimizers[0].steps)
            raise

    def check(self) -> None:
        self._check_env()
        if any(optimizer.skipped for optimizer in self.learner.optimizers):
            raise self._diverged()

    def _diverged(self) -> Diverged:
        return Diverged(
            f"The gradients stopped being finite by step {self.env.steps:,}. "
            "Lower --lr, or look for a huge reward or observation."
        )

    def update_again(self) -> None:
        self._learn(1, self._set_rates())

    def start_from(self, actor_state: dict[str, Any]) -> None:
        """Takes over the policy, its temperature and its critics, but not its replay."""
        self.actor.load_state_dict(actor_state)
        self.actor.critics_used = {"always": 2, "never": 1}.get(self.options.twin_critics, self.actor.critics_used)
        self.init_age = self.init_age or 0
        self.learner.copy_targets()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.actor.load_state_dict(state["actor"])
        Stateful.load_state_dict(self, state)
        self.updates, self.init_age = state["updates"], state["init_age"]
        self._resume_env(state["env"])

    def workload(self, steps: int, updates: int) -> dict[str, tuple[float, str]]:
        actor, used = self.actor, self.actor.critics_used
        torso = actor.torso.flops(actor.encode(self.obs)) if actor.torso else 0
        policy, critic = 2 * actor.policy.size, 2 * actor.critics[0].size
        learning = 4 * (torso + policy) + 6 * used * critic  # a backward pass counts as two, or to the inputs as one
        return {
            "act": (steps * (torso + policy), "FLOP"),
            "learn": (updates * len(self.learner.errors) * learning, "FLOP"),
        }
