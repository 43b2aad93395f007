"""The loop of an on-policy agent: collect a batch, estimate advantages, improve the policy and fit the critic."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.agents.api import Agent, Context
from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.agents.onpolicy.critic import CriticTrainer
from fastrl.agents.onpolicy.fused import make_collector
from fastrl.agents.onpolicy.novelty import Novelty
from fastrl.agents.onpolicy.options import OnPolicyOptions
from fastrl.agents.onpolicy.rollout import Batch, Rollout
from fastrl.agents.onpolicy.sgd import MinibatchSgd
from fastrl.agents.onpolicy.stagger import envs_to_cut_short, envs_to_restart
from fastrl.agents.onpolicy.visits import Visits
from fastrl.backend.distributed import Average
from fastrl.backend.machine import require_memory
from fastrl.errors import Diverged, RunError
from fastrl.nets.mlp import MlpModel
from fastrl.nets.normalizers import Normalizer
from fastrl.nets.optim import Optimizer

_LARGEST_WEIGHT = 1e8  # only a runaway optimizer gets this far


class OnPolicyAgent(Agent):
    """A subclass implements `improve`, and sets `critic_trainer` if the actor has a critic."""

    Actor = ActorCritic
    supports_action_mask = True
    supports_ranks = True
    name: ClassVar[str]
    rate_flags: ClassVar[str]  # what to lower if training diverges
    actor: ActorCritic

    def __init__(self, options: OnPolicyOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = context.float_precision(self.name)
        spec, backend, fixed_size = context.spec, context.backend, context.source.fixed_size
        self.ranks = context.ranks
        num_envs = fixed_size or len(self.ranks.share(context.num_envs, "envs"))
        self._all_envs = context.num_envs * (self.ranks.size if fixed_size else 1)
        length = -(-options.batch_steps // self._all_envs)
        widest = max(sum(options.hidden), sum(options.of_critic().hidden))
        step_bytes = 24 * math.prod(spec.shape) + 16 * (widest + 2 * spec.action_size)
        size = length * (num_envs * step_bytes + 5000)
        require_memory(size, backend.device, "A batch", "Lower --batch-steps or --num-envs.")

        # Small networks gain more from training side by side than from sharing out each product. Ranks cannot do that,
        # because their exchanges must keep one order.
        small = options.critic and options.net == "mlp" and backend.kernels
        self._side_by_side = small and backend.threads > 1 and self.ranks.size == 1
        self.threads = backend.threads // 2 if self._side_by_side else backend.threads
        self.actor = ActorCritic(options, spec, backend.with_threads(self.threads), context.seed)
        if self.actor.critic and isinstance(self.actor.critic.model, MlpModel):  # it values a batch with all threads
            self.actor.critic.model.call_threads = backend.threads
        self._normalizer = next((part for part in self.actor.encode.modules() if isinstance(part, Normalizer)), None)
        self.critic_trainer: CriticTrainer | None = None
        self.stream = context.stream("explore")
        self.env = context.make_env(num_envs, time_limit=options.episode_cap)
        self.novelty = Novelty(self.actor, self.env, self.stream)
        self.rollout = Rollout(length, self.env, self.env.reset())
        self.visits = Visits(self.actor, options.count_visits)
        self.collector = make_collector(self.actor, self.env, self.rollout, self.phases, backend.threads)
        self._report: dict[str, Any] = {}

    def make_critic_trainer(self, epochs: int, minibatch: int, lr: float, **adam: float) -> CriticTrainer | None:
        """Returns a trainer of the actor's critic, or None if it has none. `adam` goes to its `Optimizer`."""
        if not (critic := self.actor.critic):
            return None
        optimizer = Optimizer("adam", critic.model.params, critic.model.grad, self.actor.backend, lr, **adam)
        sgd = MinibatchSgd(critic.model, optimizer, minibatch, self.context.stream("shuffle"), self.ranks)
        return CriticTrainer(critic, sgd, epochs)

    @abstractmethod
    def improve(self, batch: Batch, average: Average) -> dict[str, Any]:
        """Updates the policy on a batch with standardised advantages, and returns figures for the reports.

        `average` turns a mean over this rank's steps into the mean over those of all ranks.
        """

    def iterate(self) -> None:
        steps, totals = self.env.steps, self.env.episodes.totals.clone()
        self.collect()
        self.env.steps = steps + self.ranks.total(self.env.steps - steps)
        self.learn()
        self.check()
        episodes, returns, lengths = self.ranks.sum(self.env.episodes.totals - totals)[:3].tolist()
        self._report["batch_episodes"] = episodes
        self._report["batch_return"] = returns / episodes if episodes else math.nan
        self._report["batch_length"] = lengths / episodes if episodes else math.nan

    def collect(self) -> None:
        """Fills the rollout with steps of the present policy."""
        self.phases.enter("act")
        if not self.actor.critic:  # only whole episodes count, and none may have begun under an older policy
            self.rollout.begin_at(self.env.reset(), self.env.action_mask)
        elif (chosen := self._envs_to_restart()).any():
            obs = self.env.restart(torch.from_numpy(chosen).to(self.env.device))
            if obs is not None:
                self.rollout.begin_at(obs, self.env.action_mask)
        self.rollout.wrap_around()
        self.collector.collect(self.actor.exploration(self.stream, *self.rollout.done.shape))

    def _envs_to_restart(self) -> np.ndarray:
        options, length = self.options, len(self.rollout.done)
        chosen = envs_to_restart(self.env, length) if options.stagger else np.zeros(self.env.num_envs, bool)
        if 0 < options.short_episodes < (self.env.time_limit or math.inf):
            chosen |= envs_to_cut_short(self.env, length, options.short_episodes)
        return chosen

    def learn(self) -> None:
        """Updates the policy, the critic and the observation statistics from the rollout."""
        self.phases.enter("advantages")
        # An untrained policy all but ignores its inputs, so their units may change under it. Later they change only
        # after the update, which must see the inputs that the policy acted on.
        untrained = self._normalizer is not None and not self.updates and not self._normalizer.count
        if untrained:
            self._update_normalizer()
        batch = self.batch()
        average = self.ranks.averaging(len(batch.inputs))
        samples = (batch.advantage, batch.returns, batch.returns - batch.value)
        of_advantages, of_returns, of_errors = maths.moments(*samples, average=average)
        report: dict[str, Any] = {"explained_variance": math.nan}
        if self.actor.critic and of_returns.variance:
            report["explained_variance"] = 1 - of_errors.variance / of_returns.variance

        def improve_policy() -> None:
            actor, options, advantage = self.actor, self.options, of_advantages.standardize(batch.advantage)
            if batch.bonus is not None:
                advantage.add_(batch.bonus)
            if options.bound_cost and not actor.groups:
                inwards = maths.bound_advantage(batch.outputs, batch.action, *actor.action_scale.bounds)
                advantage.add_(inwards, alpha=options.bound_cost)
            report.update(self.improve(batch._replace(advantage=advantage), average))
            actor.log_std.clamp_(options.min_log_std, options.max_log_std)
            self.phases.enter("normalise")
            if self._normalizer is not None and not untrained:
                self._update_normalizer()
            self.phases.enter("critic")

        def fit_critic() -> None:
            if self._side_by_side and torch.get_num_threads() != self.threads:  # each thread has its own count
                torch.set_num_threads(self.threads)
            if self.critic_trainer:
                self.critic_trainer.critic.change_units(of_returns, of_errors.mean)
                self.critic_trainer.fit(batch.inputs, batch.returns)

        tasks = (improve_policy, fit_critic)
        if self._side_by_side:
            kernels.parallel(lambda part: tasks[part](), len(tasks))
        else:
            for task in tasks:
                task()
        self._report = report
        self.updates += 1

    def _update_normalizer(self) -> None:
        encoder: Any = self.actor.encode
        seen = self.rollout.obs[1:]
        encoder.merge(len(seen) * self._all_envs, self.ranks.sum(encoder.sums(seen.flatten(0, 1))))

    def batch(self) -> Batch:
        """Returns the rollout's usable steps, with their advantages."""
        options, rollout, encode, critic = self.options, self.rollout, self.collector.encode, self.actor.critic
        inputs, usable = encode(rollout.obs.flatten(0, 1)), rollout.valid
        if critic:
            values = critic(inputs).view(-1, self.env.num_envs)
            value, next_value = values[:-1], values[1:]
            lambdas = [options.gae_lambda] + ([] if options.critic_lambda is None else [options.critic_lambda])
            timeout = rollout.done > rollout.terminated
            if self.actor.backend.static_shapes:
                final_value = critic(encode(rollout.final_obs.flatten(0, 1))).view_as(value)
                next_value = torch.where(timeout, final_value, next_value)
            elif timeout.any():
                next_value = next_value.masked_scatter(timeout, critic(encode(rollout.final_obs[timeout])))
        else:
            value = next_value = torch.zeros_like(rollout.reward)
            lambdas, finished = [1.0], maths.in_finished_episode(rollout.done)
            usable = finished if usable is None else usable & finished
        outcomes = (rollout.reward, value, next_value, rollout.terminated, rollout.done)
        advantages = [maths.advantages(*outcomes, options.gamma, lam, self.actor.backend) for lam in lambdas]
        batch = Batch(
            inputs=inputs[: value.numel()],
            action_mask=None if rollout.action_mask is None else rollout.action_mask[:-1].flatten(0, 1),
            outputs=rollout.outputs.flatten(0, 1),
            action=rollout.action.flatten(0, 1),
            value=value.flatten(),
            returns=(value + advantages[-1]).flatten(),
            advantage=advantages[0].flatten(),
            bonus=self._exploration_bonus(inputs),
        )
        if usable is None:
            return batch
        if not usable.any():
            cause = "The envs did nothing but reset" if critic else "No episode finished"
            raise RunError(
                f"{cause} in a batch of {len(usable):,} steps for each env, which leaves nothing to learn from. "
                f"Raise --batch-steps or lower --num-envs{'' if critic else ', or set --episode-cap'}."
            )
        return batch.take(usable.flatten())

    def _exploration_bonus(self, inputs: Tensor) -> Tensor | None:
        """Returns what to add to the rollout's standardised advantages [T * N], or None if there is nothing."""
        bonus, weight = self.visits.advantages(self.rollout), self.options.novelty_bonus
        if weight and (novelty := self.novelty.advantages(self.rollout, inputs)) is not None:
            return weight * novelty if bonus is None else bonus.add_(novelty, alpha=weight)
        return bonus

    def update_again(self) -> None:
        self.learn()

    def metrics(self) -> dict[str, float]:
        return self.env.episodes.metrics() | {name: float(value) for name, value in self._report.items()}

    def check(self) -> None:
        actor, critic = self.actor, self.actor.critic
        limits = [(actor.model.params, _LARGEST_WEIGHT)]
        if critic:  # its last layer follows the rewards, so it may be of any size
            limits += [(critic.hidden_params, _LARGEST_WEIGHT), (critic.model.params, math.inf)]
        largest = torch.stack([tensor.abs().max() for tensor, _ in limits]).tolist()
        sane = all(value < limit for value, (_, limit) in zip(largest, limits, strict=True))
        if not sane or (critic and not math.isfinite(critic.mean + critic.spread)):
            raise self.diverged()

    def diverged(self) -> Diverged:
        """Returns the error that ends a run whose weights have gone bad."""
        return Diverged(
            f"Training diverged at step {self.env.steps:,}: the weights or their gradients have overflowed. "
            f"Lower {self.rate_flags}, or look for a huge reward or observation."
        )

    def start_from(self, actor_state: dict[str, Any]) -> None:
        """Takes over the policy, its normalizer and, if it was saved with one, its critic."""
        self.actor.load_state_dict(self.actor.state_dict() | actor_state)
        self.visits.active = False  # with empty counts, it would drive a trained policy off its path

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"ranks": self.ranks.size, "stream": self.stream.state_dict()}
        state |= {"novelty": self.novelty.state_dict(), "visits": self.visits.state_dict()}
        return state | ({"critic": self.critic_trainer.sgd.state_dict()} if self.critic_trainer else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In format 1 the critic's weights lie beside its optimizer, and not in the actor.
        self.actor.load_state_dict({"critic": state.get("critic")} | state["actor"])
        if self.critic_trainer:
            self.critic_trainer.sgd.load_state_dict(state["critic"])
        for name in ("stream", *self.saved):
            getattr(self, name).load_state_dict(state[name])
        if "novelty" in state:  # format 1 has none
            self.novelty.load_state_dict(state["novelty"])
        self.visits.load_state_dict(state.get("visits", {}))
        self.updates = state["updates"]
        if state.get("ranks", 1) == self.ranks.size == 1:
            obs = self.env.load_state_dict(state["env"])
        else:  # only rank 0's envs and random numbers were saved
            obs, log = None, self.env.episodes
            self.env.resume_at(state["env"]["steps"])
            log.load_state_dict(state["env"]["episodes"] | {"running": log.running})
            self.stream.branch(self.ranks.rank)
        self.rollout.begin_at(self.env.reset() if obs is None else obs, self.env.action_mask)
