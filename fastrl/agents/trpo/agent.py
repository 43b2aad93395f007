"""The TRPO agent: collect a batch from all envs, take one policy step, fit the critic."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from fastrl import kernels
from fastrl.agents.api import Agent, Context
from fastrl.agents.trpo import maths, update
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.agents.trpo.policy import Critic, TrpoActor
from fastrl.backend.distributed import Average, local_mean
from fastrl.backend.machine import require_memory
from fastrl.errors import RunError
from fastrl.nets.inputs import Normalizer


class Rollout:
    """Time-major buffers of T steps of N envs, allocated once."""

    def __init__(self, steps: int, obs: Tensor, actions: int, discrete: bool) -> None:
        shape = (steps, len(obs))
        self.obs = obs.new_zeros(steps + 1, *obs.shape)
        self.final_obs = torch.zeros_like(self.obs[1:])
        self.action = obs.new_zeros(
            shape if discrete else (*shape, actions), dtype=torch.int64 if discrete else torch.float32
        )
        self.reward = obs.new_zeros(shape, dtype=torch.float32)
        self.terminated, self.done = (obs.new_zeros(shape, dtype=torch.bool) for _ in range(2))
        self.valid: Tensor | None = None  # only envs that spend steps on resetting have invalid rows
        written = (self.action, self.obs[1:], self.reward, self.terminated, self.done, self.final_obs)  # as in a Step
        self.rows = [(self.obs[t], [x[t] for x in written]) for t in range(steps)]
        self.obs[-1] = obs


class TrpoAgent(Agent):
    Options = TrpoOptions
    Actor = TrpoActor
    supports_ranks = True

    def __init__(self, options: TrpoOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = context.float_precision("trpo")
        spec, device, self.ranks = context.source.spec, context.backend.device, context.ranks
        num_envs = context.source.fixed_size or len(self.ranks.share(context.num_envs, "envs"))
        self._all_envs = context.num_envs * (self.ranks.size if context.source.fixed_size else 1)
        length = -(-options.batch_steps // self._all_envs)
        each = 24 * math.prod(spec.shape) + 16 * (sum(options.hidden) + spec.action_size)
        require_memory(length * (num_envs * each + 5000), device, "A batch", "Lower --batch-steps or --num-envs.")
        self.env = context.make_env(num_envs, time_limit=options.episode_cap)
        self.rollout = Rollout(length, self.env.reset(), spec.action_size, spec.discrete)
        # Small networks gain more from training side by side than from sharing out each product.
        small = options.critic and options.net == "mlp" and context.backend.kernels
        self._side_by_side = (
            small and context.backend.threads > 1 and self.ranks.size == 1
        )  # exchanges must keep one order
        self.threads, self.updates = context.backend.threads // (1 + self._side_by_side), 0
        backend = context.backend.with_threads(self.threads)
        self.actor = TrpoActor(options, spec, backend, context.seed)
        self.critic = Critic(options, self.actor.shape, context, backend) if options.critic else None
        self._stream, self._sample = context.stream("explore"), context.backend.graphs(self.actor.explore)
        self._average: Average = local_mean  # over the present batch
        self._natural_step = (
            context.backend.graphs(self._find_step, trains=True) if self.ranks.size == 1 else self._find_step
        )
        self._report: dict[str, Any] = {}

    def iterate(self) -> None:
        steps, before = self.env.steps, self.env.episodes.totals.clone()
        self.collect()
        self.env.steps = steps + self.ranks.total(self.env.steps - steps)
        self.learn()
        episodes, returns, lengths = self.ranks.sum(self.env.episodes.totals - before)
        self._report |= {
            "batch_episodes": episodes,
            "batch_return": returns / episodes,
            "batch_length": lengths / episodes,
        }

    def collect(self) -> None:
        actor, rollout, phases = self.actor, self.rollout, self.phases
        phases.enter("act")
        # Without a critic only whole episodes count, and none may have begun under an older policy.
        rollout.obs[0] = rollout.obs[-1] if self.critic else self.env.reset()
        noises = actor.family.noise(self._stream, actor.log_std, *rollout.done.shape, self.env.spec.action_size)
        for t, ((obs, row), noise) in enumerate(zip(rollout.rows, noises, strict=True)):
            phases.enter("act")
            action, sent = self._sample(obs, noise)
            phases.enter("env")
            step = self.env.step(sent)
            phases.enter("store")
            torch._foreach_copy_(row, (action, *step[:5]))
            if step.valid is not None:
                rollout.valid = torch.ones_like(rollout.done) if rollout.valid is None else rollout.valid
                rollout.valid[t] = step.valid

    def learn(self) -> None:
        self.phases.enter("advantages")
        if not self.updates:  # the untrained policy all but ignores its inputs, so their units may change under it
            self._update_normalizer()
        x, action, advantage, value = self.samples()
        average = self._average = self.ranks.averaging(len(x))
        explained = maths.explained_variance(value, value + advantage, average) if self.critic else math.nan
        self._report = {"explained_variance": explained}

        def improve_policy() -> None:
            self._report |= self.improve(x, action, maths.standardize(advantage, average))._asdict()
            self.phases.enter("critic")

        def fit_critic() -> None:
            if self.critic:
                self.critic.fit(x, value + advantage, value, average)

        if self._side_by_side:
            kernels.parallel(lambda part: (improve_policy, fit_critic)[part](), 2)
        else:
            improve_policy()
            fit_critic()
        self.phases.enter("normalise")
        if self.updates:
            self._update_normalizer()
        self.updates += 1

    def _update_normalizer(self) -> None:
        if isinstance(normalizer := self.actor.encode, Normalizer):
            seen = self.rollout.obs[1:]
            normalizer.merge(len(seen) * self._all_envs, self.ranks.sum(normalizer.sums(seen.flatten(0, 1))))

    def improve(self, x: Tensor, action: Tensor, advantage: Tensor) -> update.Report:
        self.phases.enter("natural gradient")
        fisher_x = x[self._stream.permutation(len(x))[: math.ceil(self.options.fisher_fraction * len(x))]]
        old, step = self._natural_step(x, action, advantage, fisher_x)
        self.phases.enter("line search")
        options = self.options
        if 0 < options.delta_hold < self.env.steps:
            slowing = min(10, self.env.steps / options.delta_hold)
            options, step = dataclasses.replace(options, delta=options.delta / slowing), step / math.sqrt(slowing)
        return update.line_search(self.actor, options, x, action, advantage, old, step, self._average)

    def _find_step(self, x: Tensor, action: Tensor, advantage: Tensor, fisher_x: Tensor) -> tuple[Any, Tensor]:
        return update.natural_step(self.actor, self.options, x, action, advantage, fisher_x, self._average)

    def samples(self) -> tuple[Tensor, ...]:
        """Inputs, actions, advantages and values of the steps to learn from, flat."""
        options, rollout, encode = self.options, self.rollout, self.actor.encode
        x, usable = encode(rollout.obs.flatten(0, 1)), rollout.valid
        if self.critic:
            values = self.critic(x).view(-1, self.env.num_envs)
            value, next_value, lam = values[:-1], values[1:].clone(), options.gae_lambda
            if (timeout := rollout.done & ~rollout.terminated).any():
                next_value[timeout] = self.critic(encode(rollout.final_obs[timeout]))
        else:
            value, next_value, lam = torch.zeros_like(rollout.reward), torch.zeros_like(rollout.reward), 1.0
            usable = maths.in_finished_episode(rollout.done) & (True if usable is None else usable)
        advantage = maths.advantages(
            rollout.reward,
            value,
            next_value,
            rollout.terminated,
            rollout.done,
            options.gamma,
            lam,
            self.context.backend,
        )
        flat = (x[: value.numel()], rollout.action.flatten(0, 1), advantage.flatten(), value.flatten())
        if usable is None:
            return flat
        if not usable.any():
            raise RunError(
                f"No episode finished in a batch of {len(usable):,} steps for each env, which leaves nothing to learn "
                "from. Raise --batch-steps, lower --num-envs, or set --episode-cap."
            )
        return tuple(tensor[usable.flatten()] for tensor in flat)

    def update_again(self) -> None:
        self.learn()

    def workload(self, steps: int, updates: int) -> dict[str, tuple[float, str]]:
        """In forward passes: a backward counts as two, and so does a tangent pass."""
        options, x = self.options, self.actor.encode(self.rollout.obs[0])
        policy, critic = self.actor.model.flops(x), self.critic.model.flops(x) if self.critic else 0
        passes = {
            "act": policy,
            "advantages": critic,
            "natural gradient": policy * (3 + options.fisher_fraction * (5 + 4 * options.cg_iterations)),
            "line search": policy,
            "critic": critic * 3 * options.critic_epochs,
        }
        return {phase: (steps * flops, "FLOP") for phase, flops in passes.items() if flops}

    def metrics(self) -> dict[str, float]:
        return self.env.episodes.metrics() | {name: float(value) for name, value in self._report.items()}

    def _parts(self) -> dict[str, Any]:
        return {"actor": self.actor, "stream": self._stream} | ({"critic": self.critic} if self.critic else {})

    def state_dict(self) -> dict[str, Any]:
        state = {"env": self.env.state_dict(), "updates": self.updates, "ranks": self.ranks.size}
        return state | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        if state.get("ranks", 1) == self.ranks.size == 1:
            obs = self.env.load_state_dict(state["env"])
        else:  # only rank 0's envs and random numbers were saved
            obs, log = None, self.env.episodes
            self.env.resume_at(state["env"]["steps"])
            log.load_state_dict(state["env"]["episodes"] | {"running": log.running})
            self._stream.branch(self.ranks.rank)
        self.rollout.obs[-1] = self.env.reset() if obs is None else obs
        self.updates = state["updates"]
