"""The Q-learning agent: act, step the envs while learning, store."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.base import Context, generator_state, load_generator_state
from fastrl.agents.dqn import maths
from fastrl.agents.dqn.config import QConfig
from fastrl.agents.dqn.learner import Learner
from fastrl.agents.dqn.network import QFunction
from fastrl.envs.base import Step
from fastrl.errors import RunError
from fastrl.machine import gains_from_bf16, require_memory
from fastrl.nets import torsos
from fastrl.replay import ProportionalSampler, RankSampler, UniformSampler
from fastrl.replay.sampler import Sampler
from fastrl.replay.storage import Change, Layout, Storage
from fastrl.seeding import derive

Actor = QFunction

_CALIBRATION_SAMPLE = 1024


class Agent:
    def __init__(self, config: QConfig, context: Context) -> None:
        self.config, self.phases, self.device = config, context.phases, context.device
        spec, device, num_envs = context.source.spec, context.device, context.num_envs
        layout = Layout.of(spec, num_envs, config.capacity, config.n_step)
        each = (
            Storage.bytes_per_slot(spec, config.heads)
            + 20
            + 4 * config.heads * spec.action_size * bool(config.prior_scale)
        )
        require_memory(layout.slots * each, device, f"A replay of {config.capacity:,} steps", "Lower --capacity.")
        require_memory(config.batch_size * each * 16 * spec.stack, device, "One batch", "Lower --batch-size.")

        self.precision = _precision(config, context)
        self.actor = QFunction(
            config, spec, device, context.seed, torch.bfloat16 if self.precision == "bf16" else torch.float32
        )
        self.learner = Learner(self.actor, layout.slots)
        self.storage = Storage(spec, layout, config.heads, config.gamma, device)
        self.sampler = _sampler(config, layout.slots, derive(context.seed, "replay"))
        self._batch = self.storage.empty_batch(config.batch_size)

        self.overlap = config.overlap and context.source.backend == "envpool" and context.threads > 1
        self.threads = context.threads // 2 if self.overlap else context.threads
        env_threads = context.threads - self.threads if self.overlap else context.threads
        self.env = context.make_env(num_envs, threads=env_threads, life_loss=config.life_loss)

        self._generator = context.generator("explore")
        self._envs = torch.arange(num_envs, device=device)
        self._heads = self._draw_heads()
        self._all_heads = torch.ones(num_envs, config.heads, dtype=torch.bool, device=device)
        self.updates = self.target_copies = self._sorts = 0
        self._learning_since: int | None = None
        self._start()

    def _start(self) -> None:
        self._obs = self.env.reset()
        self._register(self.storage.start(self._obs), None)

    def iterate(self) -> None:
        self.phases.enter("act")
        action = self._act()
        self.phases.enter("env")
        self.env.send(action)
        steps = self.env.steps
        step = None if self.overlap else self.env.recv()
        self._learn(steps)
        self.phases.enter("env")
        step = step or self.env.recv()
        self.phases.enter("store")
        self._store(action, step)

    @property
    def epsilon(self) -> float:
        return maths.linear(
            self.config.epsilon_start, self.config.epsilon_end, self.config.epsilon_steps, self.env.steps
        )

    def _draw_heads(self) -> Tensor:
        return torch.randint(self.config.heads, self._envs.shape, generator=self._generator, device=self.device)

    def _act(self) -> Tensor:
        """Each env follows its head, epsilon-greedily. The value stream cannot change the choice, so it is left out."""
        function, actions = self.actor, self.env.spec.action_size
        x = function.encode(self._obs)
        q = function.online(x).view(self.env.num_envs, self.config.heads, -1)[:, :, :actions]
        if function.prior:
            prior = self.learner.prior[self.storage.head] = function.prior_q(x)
            q = q + prior
        greedy = (q[self._envs, self._heads] if self.config.heads > 1 else q[:, 0]).argmax(-1)
        if not (epsilon := self.epsilon):
            return greedy
        # One uniform serves twice: below epsilon it explores, and rescaled it picks the action.
        pick = torch.rand(greedy.shape, generator=self._generator, device=self.device).mul_(actions / epsilon)
        return torch.where(pick < actions, pick.long(), greedy)

    def _store(self, action: Tensor, step: Step) -> None:
        config, mask = self.config, self._all_heads
        if config.mask_probability < 1:
            mask = torch.rand(mask.shape, generator=self._generator, device=self.device) < config.mask_probability
        if config.heads > 1:
            self._heads = torch.where(step.done, self._draw_heads(), self._heads)
        if config.clip_rewards:
            step = step._replace(reward=step.reward.clamp(-1, 1))
        self._obs = step.obs
        self._register(self.storage.add(action, mask, step), step.final_obs)

    def _register(self, change: Change, final_obs: Tensor | None) -> None:
        """Brings the prior's table and the sampler up to date with the storage."""
        function = self.actor
        if function.prior and final_obs is not None and change.final.max() >= 0:
            self.learner.prior[change.final] = function.prior_q(function.encode(final_obs))
        entered, evicted = change.entered.cpu().numpy(), change.evicted.cpu().numpy()
        entered = entered[entered >= 0]
        self.sampler.remove(evicted[evicted >= 0])
        if self.config.entry == "max" or self.config.replay == "uniform" or not len(entered):
            self.sampler.insert(entered)
            return
        if function.prior:
            self.learner.prior[self.storage.head] = function.prior_q(function.encode(self._obs))
        batch = self.storage.empty_batch(len(entered))
        batch.slot.copy_(torch.from_numpy(entered))
        self._prioritize(entered, self.learner.errors(self.storage.gather(batch)))

    def _learn(self, steps: int) -> None:
        """Runs the updates and target copies that are due by `steps`, in the order of their own times."""
        config = self.config
        if self._learning_since is None and steps >= config.warmup_steps and len(self.sampler):
            self._learning_since = steps
            self._calibrate()
        if self._learning_since is not None:
            while (due := self._learning_since + self.updates * config.batch_size / config.replay_ratio) <= steps:
                self._copy_target(int(due))
                self._update(int(due))
        self._copy_target(steps)

    def _copy_target(self, steps: int) -> None:
        if steps // self.config.target_every > self.target_copies:
            self.target_copies = steps // self.config.target_every
            self.learner.copy_target()

    def _update(self, steps: int) -> None:
        """One gradient step, with the schedules as they stand at `steps`."""
        config = self.config
        self.phases.enter("sample")
        if config.sort_every and steps // config.sort_every > self._sorts and isinstance(self.sampler, RankSampler):
            self._sorts = steps // config.sort_every
            self.sampler.sort()
        beta = maths.linear(config.beta_start, config.beta_end, config.beta_steps, steps)
        slots, weights = self.sampler.sample(config.batch_size, beta)
        self._batch.slot.copy_(torch.from_numpy(slots))
        self.storage.gather(self._batch)
        self.phases.enter("learn")
        if config.lr_halving:
            self.learner.optimizer.lr.fill_(config.lr / (1 + steps / config.lr_halving))
        errors = self.learner.update(self._batch, torch.from_numpy(weights).to(self.device))
        self.updates += 1
        if config.replay != "uniform":
            self.phases.enter("priorities")
            self._prioritize(slots, errors)

    def _prioritize(self, slots: np.ndarray, errors: Tensor) -> None:
        host = errors.cpu().numpy()
        try:
            self.sampler.update(
                slots, np.minimum(host, self.config.priority_clip) if self.config.priority_clip else host
            )
        except ValueError:
            raise self._diverged() from None

    def _calibrate(self) -> None:
        """Fits the encoder to the warm-up's observations, once, and re-evaluates the prior on its new inputs."""
        function, storage = self.actor, self.storage
        slots = torch.from_numpy(self.sampler.sample(min(_CALIBRATION_SAMPLE, len(self.sampler)))[0]).to(self.device)
        function.encode.update(storage.observations(slots))
        if function.prior and function.encode.state_dict():
            for slots in torch.arange(storage.used, device=self.device).split(_CALIBRATION_SAMPLE):
                self.learner.prior[slots] = function.prior_q(function.encode(storage.observations(slots)))

    def _diverged(self) -> RunError:
        return RunError(
            f"The TD errors stopped being finite by step {self.env.steps:,}. Lower --lr, or scale the rewards."
        )

    def update_again(self) -> None:
        self._update(self.env.steps)

    def workload(self, steps: int, updates: int) -> dict[str, tuple[float, str]]:
        config, obs = self.config, self._batch.obs
        flops = self.actor.online.flops(self.actor.encode(obs))
        return {
            "act": (steps * flops * (1 + bool(config.prior_scale)), "FLOP"),
            "store": (steps * self.storage.frame[0].nbytes, "B"),
            "sample": (updates * 2 * obs.nbytes, "B"),
            "learn": (updates * config.batch_size * flops * (4 + config.double), "FLOP"),  # a backward counts as two
        }

    def metrics(self) -> dict[str, float]:
        if self.learner.optimizer.skipped > 0:
            raise self._diverged()
        return self.env.episodes.metrics() | {"loss": float(self.learner.loss), "epsilon": self.epsilon}

    def _parts(self) -> dict[str, Any]:
        return {"actor": self.actor, "learner": self.learner, "storage": self.storage, "sampler": self.sampler}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "env": self.env.state_dict(),
            "generator": generator_state(self._generator),
            "heads": self._heads,
            "counters": [self.updates, self.target_copies, self._sorts, self._learning_since],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        obs = self.env.load_state_dict(state["env"])
        load_generator_state(self._generator, state["generator"], self.env.steps)
        self._heads.copy_(state["heads"])
        self.updates, self.target_copies, self._sorts, self._learning_since = state["counters"]
        if obs is None:
            self._start()
        else:
            self._obs = obs


def _precision(config: QConfig, context: Context) -> str:
    if config.net not in torsos.BUILT_IN:
        return context.float_precision("This network")
    return context.precision.replace("auto", "bf16" if gains_from_bf16(context.device) else "float32")


def _sampler(config: QConfig, slots: int, seed: int) -> Sampler:
    if config.replay == "rank":
        return RankSampler(slots, config.alpha, seed, auto_sort=not config.sort_every)
    return UniformSampler(slots, seed) if config.replay == "uniform" else ProportionalSampler(slots, config.alpha, seed)
