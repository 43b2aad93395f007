"""The Q-learning agent: act, step the envs while learning, store."""

from typing import Any

import torch
from torch import Tensor

from fastrl.agents.api import Agent, Context
from fastrl.agents.dqn import maths
from fastrl.agents.dqn.learner import Learner
from fastrl.agents.dqn.memory import Memory
from fastrl.agents.dqn.network import QFunction
from fastrl.agents.dqn.options import QOptions
from fastrl.backend.machine import gains_from_bf16
from fastrl.envs.base import Step
from fastrl.errors import RunError
from fastrl.nets import torsos
from fastrl.replay import RankSampler
from fastrl.replay.storage import Change

_CALIBRATION_SAMPLE = 1024


class QAgent(Agent):
    Options = QOptions
    Actor = QFunction

    def __init__(self, options: QOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = _precision(options, context)
        self.overlap, self.threads = _share_threads(options, context)
        backend = context.backend.with_threads(self.threads)
        spec, device, num_envs = context.source.spec, context.backend.device, context.num_envs
        self.memory = Memory(options, spec, num_envs, backend, context.seed)
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        self.actor = QFunction(options, spec, backend, context.seed, dtype)
        self.learner = Learner(self.actor, self.memory.storage.layout.slots)

        env_threads = max(1, context.backend.threads - self.threads) if self.overlap else context.backend.threads
        self.env = context.make_env(num_envs, threads=env_threads, life_loss=options.life_loss)

        self._static = backend.static_shapes  # on a GPU, doing needless work beats asking whether it is needed
        self._act, self._step_learner = (
            context.backend.graphs(self._choose),
            context.backend.graphs(self._train_on_batch, trains=True),
        )
        self._store = context.backend.graphs(self._remember) if self.memory.resident else self._remember

        self._stream = context.stream("explore")
        self._epsilon = torch.zeros((), device=device)
        self._envs = torch.arange(num_envs, device=device)
        self._heads = self._stream.integers(options.heads, num_envs)
        self._all_heads = torch.ones(num_envs, options.heads, dtype=torch.bool, device=device)
        self.updates = self.target_copies = self._sorts = 0
        self._learning_since: int | None = None
        self._start()

    def _start(self) -> None:
        self._obs = self.env.reset()
        change = self.memory.start(self._obs)
        self.memory.register(change, self._entry_errors(change, self._obs))

    def iterate(self) -> None:
        self.phases.enter("act")
        self._epsilon.fill_(self.epsilon)
        action = self._act(self._obs)
        self.phases.enter("env")
        self.env.send(action)
        steps = self.env.steps
        step = None if self.overlap else self.env.recv()
        try:
            self._learn(steps)
            self.phases.enter("env")
            step = step or self.env.recv()
            self.phases.enter("store")
            self._obs = step.obs
            self.memory.register(*self._store(action, *step))
        except FloatingPointError:
            raise self._diverged() from None

    @property
    def epsilon(self) -> float:
        options = self.options
        return maths.linear(options.epsilon_start, options.epsilon_end, options.epsilon_steps, self.env.steps)

    def _choose(self, obs: Tensor) -> Tensor:
        """Each env follows its head, epsilon-greedily. The value stream cannot change the choice, so it is left out."""
        options, function, actions = self.options, self.actor, self.actor.spec.action_size
        x = function.encode(obs)
        q = function.online(x).view(obs.shape[0], options.heads, -1)[:, :, :actions]
        if function.prior:
            prior = self.learner.prior[self.memory.head] = function.prior_q(x)
            q = q + prior
        greedy = (q[self._envs, self._heads] if options.heads > 1 else q[:, 0]).argmax(-1)
        if not (options.epsilon_start or options.epsilon_end):
            return greedy
        explore = self._stream.uniform(obs.shape[0]) < self._epsilon
        return torch.where(explore, self._stream.integers(actions, obs.shape[0]), greedy)

    def _remember(self, action: Tensor, *parts: Any) -> tuple[Change, Tensor | None]:
        """Stores a step, given in its parts. Returns what the sampler must hear of it."""
        options, function, step, mask = self.options, self.actor, Step(*parts), self._all_heads
        if options.mask_probability < 1:
            mask = self._stream.uniform(*mask.shape) < options.mask_probability
        if options.heads > 1:
            self._heads.copy_(torch.where(step.done, self._stream.integers(options.heads, len(action)), self._heads))
        stored = step if self.memory.resident else self.env.on_host(step)
        if options.clip_rewards:
            stored = stored._replace(reward=stored.reward.clamp(-1, 1))
        change = self.memory.add(action, mask, stored)
        if function.prior and (self._static or change.final.max() >= 0):
            self.learner.prior[change.final] = function.prior_q(function.encode(step.final_obs))
        return change, self._entry_errors(change, step.obs)

    def _entry_errors(self, change: Change, obs: Tensor) -> Tensor | None:
        """The TD errors of `change.entered`, if transitions enter at those."""
        if self.options.entry == "max" or self.options.replay == "uniform":
            return None
        if self.actor.prior:
            self.learner.prior[self.memory.head] = self.actor.prior_q(self.actor.encode(obs))
        if self._static:
            return self.learner.errors(self.memory.read(change.entered.view(-1).clamp(min=0))).view(2, -1)
        errors, real = torch.zeros(change.entered.shape), change.entered >= 0
        if real.any():
            errors[real] = self.learner.errors(self.memory.read(change.entered[real]))
        return errors

    def _learn(self, steps: int) -> None:
        """Runs the updates and target copies that are due by `steps`, in the order of their own times."""
        options = self.options
        self.phases.enter("priorities" if self._static else "learn")
        self.memory.mailbox.deliver()
        if self._learning_since is None and steps >= options.warmup_steps and len(slots := self.memory.drawable()):
            self._learning_since = steps
            self._calibrate(slots)
        if self._learning_since is not None:
            while (due := self._learning_since + self.updates * options.batch_size / options.replay_ratio) <= steps:
                self._copy_target(int(due))
                self._update(int(due))
        self._copy_target(steps)

    def _copy_target(self, steps: int) -> None:
        if steps // self.options.target_every > self.target_copies:
            self.phases.enter("learn")
            self.target_copies = steps // self.options.target_every
            self.learner.copy_target()

    def _update(self, steps: int) -> None:
        """One gradient step, with the schedules as they stand at `steps`."""
        options, sampler = self.options, self.memory.sampler
        self.phases.enter("sample")
        if options.sort_every and steps // options.sort_every > self._sorts and isinstance(sampler, RankSampler):
            self._sorts = steps // options.sort_every
            sampler.sort()
        self.memory.choose(maths.linear(options.beta_start, options.beta_end, options.beta_steps, steps))
        if not self._static:
            self.memory.gather()
        self.phases.enter("learn")
        if options.lr_halving:
            self.learner.optimizer.lr.fill_(options.lr / (1 + steps / options.lr_halving))
        errors = self._step_learner()
        self.updates += 1
        if options.replay != "uniform":
            self.phases.enter("priorities")
            self.memory.prioritize(errors)

    def _train_on_batch(self) -> Tensor:
        """On a GPU the gather is part of the same graph."""
        return self.learner.update(self.memory.gather() if self._static else self.memory.batch, self.memory.weight)

    def _calibrate(self, drawable: Tensor) -> None:
        """Fits the encoder to the warm-up's observations, once, and re-evaluates the prior on its new inputs."""
        function, memory = self.actor, self.memory
        function.encode.update(memory.observations(drawable[:: -(-len(drawable) // _CALIBRATION_SAMPLE)]))
        if function.prior and function.encode.state_dict():
            for slots in torch.arange(memory.storage.used, device=memory.device).split(_CALIBRATION_SAMPLE):
                self.learner.prior[slots] = function.prior_q(function.encode(memory.observations(slots)))

    def _diverged(self) -> RunError:
        return RunError(f"TD errors stopped being finite by step {self.env.steps:,}. Lower --lr, or scale the rewards.")

    def update_again(self) -> None:
        self.memory.mailbox.deliver()
        self._update(self.env.steps)

    def workload(self, steps: int, updates: int) -> dict[str, tuple[float, str]]:
        options, obs = self.options, self.memory.batch.obs
        flops = self.actor.online.flops(self.actor.encode(obs))
        return {
            "act": (steps * flops * (1 + bool(options.prior_scale)), "FLOP"),
            "store": (steps * self.memory.storage.frame[0].nbytes, "B"),
            "sample": (updates * 2 * obs.nbytes, "B"),
            "learn": (updates * options.batch_size * flops * (4 + options.double), "FLOP"),  # a backward counts as two
        }

    def metrics(self) -> dict[str, float]:
        if self.learner.optimizer.skipped > 0:
            raise self._diverged()
        return self.env.episodes.metrics() | {"loss": float(self.learner.loss), "epsilon": self.epsilon}

    def _parts(self) -> dict[str, Any]:
        return {"actor": self.actor, "learner": self.learner, "memory": self.memory, "stream": self._stream}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "env": self.env.state_dict(),
            "heads": self._heads,
            "counters": [self.updates, self.target_copies, self._sorts, self._learning_since],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._heads.copy_(state["heads"])
        self.updates, self.target_copies, self._sorts, self._learning_since = state["counters"]
        if (obs := self.env.load_state_dict(state["env"])) is None:
            self._start()
        else:
            self._obs = obs


def _precision(options: QOptions, context: Context) -> str:
    if options.net not in torsos.BUILT_IN:
        return context.float_precision("This network")
    return context.precision.replace("auto", "bf16" if gains_from_bf16(context.backend.device) else "float32")


def _share_threads(options: QOptions, context: Context) -> tuple[bool, int]:
    """Whether the envs step while the agent learns, and torch's share of the threads."""
    if context.backend.device.type == "cuda":
        return context.source.on_host, 1
    overlap = options.overlap and context.source.has_threads and context.backend.threads > 1
    return overlap, context.backend.threads // 2 if overlap else context.backend.threads
