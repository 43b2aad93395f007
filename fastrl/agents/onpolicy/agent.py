"""The loop of an on-policy agent: collect a batch, estimate advantages, improve the policy and fit the critic."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastrl.agents.api import Agent, Context, Stateful
from fastrl.agents.exploration import CountBonus
from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.agents.onpolicy.collectors import make_collector
from fastrl.agents.onpolicy.critic import CriticTrainer
from fastrl.agents.onpolicy.estimates import Estimates, estimate
from fastrl.agents.onpolicy.memory import Chain, SequenceSgd
from fastrl.agents.onpolicy.options import OnPolicyOptions
from fastrl.agents.onpolicy.rollout import Rollout, Samples
from fastrl.agents.onpolicy.sgd import MinibatchSgd
from fastrl.agents.onpolicy.stagger import envs_to_restart
from fastrl.agents.schedules import inverse_time, warm_up
from fastrl.backend.distributed import Average
from fastrl.backend.machine import require_memory
from fastrl.envs.card import CardEnv
from fastrl.errors import Diverged, OutOfTime, RunError
from fastrl.kernels.rows import copy_rows
from fastrl.nets.gru_passes import GruModel
from fastrl.nets.mlp import MlpModel
from fastrl.nets.model import Model
from fastrl.nets.normalizers import Normalizer
from fastrl.nets.optim import Optimizer
from fastrl.nets.set_model import SetModel

_LARGEST_WEIGHT = 1e8  # only a runaway optimizer gets this far
_WARM_UP = 16  # batches
_LEAST_PART = 0.25  # of a batch; a smaller part would give a noisy last update


class OnPolicyAgent(Agent):
    """A subclass implements `improve` and `set_rates`, and sets `critic_trainer` if the actor has a critic.

    With the env on a GPU, an iteration is one graph. So what changes between iterations is held in tensors.
    """

    Actor = ActorCritic
    supports_action_mask = True
    supports_ranks = True
    saved: ClassVar[tuple[str, ...]] = ("stream", "bonus")
    name: ClassVar[str]
    rate_flags: ClassVar[str]  # what to lower if training diverges
    actor: ActorCritic
    chain: Chain | None = None  # of each batch's steps, which a subclass with a memory sets

    def __init__(self, options: OnPolicyOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = context.float_precision(self.name)
        spec, backend, fixed_size = context.spec, context.backend, context.source.fixed_size
        self.ranks = context.ranks
        num_envs = fixed_size or len(self.ranks.share(context.num_envs, "envs"))
        self._all_envs = context.num_envs * (self.ranks.size if fixed_size else 1)
        length = -(-options.batch_steps // self._all_envs)
        widest = max(sum(options.hidden), sum(options.of_critic().hidden))
        step_bytes = 24 * math.prod(spec.shape) + 16 * (widest + 2 * spec.action_size + 6 * options.state_size)
        size = length * (num_envs * step_bytes + 5000)
        require_memory(size, backend.device, "A batch", "Lower --batch-steps or --num-envs.")

        self.actor = ActorCritic(options, spec, backend, context.seed)
        self._team, self._side_by_side = backend.team, False
        if backend.kernels:
            self._share_threads(length * num_envs)
        self._normalizer = next((part for part in self.actor.encode.modules() if isinstance(part, Normalizer)), None)
        self.critic_trainer: CriticTrainer | None = None
        self.stream = context.stream("explore")
        self.env = context.make_env(num_envs, time_limit=options.episode_cap)
        self.rollout = Rollout(length, self.env, self.env.reset(), options.state_size)
        self.bonus = CountBonus(options, context, math.prod(spec.shape))
        self.collector = make_collector(self.actor, self.env, self.rollout, self.phases)
        self._report: dict[str, Any] = {}
        self._beta = torch.zeros((), device=backend.device)

        self._whole = None  # the iteration as one graph
        if isinstance(self.env, CardEnv) and options.critic and self.ranks.size == 1 and not self.reads_back:
            self.env.checks_each_step, self._whole = False, backend.graphs.variants(self._iterate_on_card)
            assert self.actor.critic
            # Row kernels do nothing after a fault. These change in torch, so each iteration keeps a copy to go back to.
            in_torch = [self.actor.critic.model.params, self.actor.critic.units, *self.actor.encode.buffers()]
            self._before_fault = [(tensor, tensor.clone()) for tensor in in_torch]

    def _share_threads(self, samples: int) -> None:
        """A minibatch that is too small to share is learned from by both networks at once, each on its own thread.

        Ranks cannot do that, because their exchanges must keep one order.
        """
        model, critic, rows = self.actor.model, self.actor.critic, min(self.options.minibatch, samples)
        in_kernels = isinstance(model, MlpModel | GruModel | SetModel)
        self.threads = 1 if in_kernels else model.useful_threads(self.context.spec.shape, rows)
        if in_kernels and critic and self.ranks.size == 1 and (threads := self._team.threads) > 1:
            small = isinstance(critic.model, MlpModel) and critic.model.room().shares(rows) <= 2
            self._side_by_side = small or (isinstance(critic.model, GruModel | SetModel) and threads < 4)

    @property
    def _untrained(self) -> bool:
        return not self.updates and self.init_age is None

    @property
    def reads_back(self) -> bool:
        """Whether `improve` waits for the device."""
        return False

    def make_sgd(self, model: Model, states: Tensor, optimizer: Optimizer, purpose: str) -> MinibatchSgd:
        """Returns the epochs of a network with these states in the rollout. `purpose` chooses their order."""
        arguments = model, optimizer, self.options.minibatch, self.context.stream(purpose), self.ranks
        return SequenceSgd(self.chain, states, *arguments) if self.chain else MinibatchSgd(*arguments)

    def make_critic_trainer(self, lr: float, **adam: Any) -> CriticTrainer | None:
        """Returns a trainer of the actor's critic, or None if it has none. `adam` goes to its `Optimizer`."""
        if not (critic := self.actor.critic):
            return None
        optimizer = Optimizer("adam", critic.model.params, critic.model.grad, lr, team=self._team, **adam)
        sgd = self.make_sgd(critic.model, self.rollout.critic_state, optimizer, "shuffle")
        return CriticTrainer(critic, sgd, self.options.epochs)

    @abstractmethod
    def set_rates(self, factor: float) -> None:
        """Takes the factor that the schedule puts on the size of the next steps."""

    @abstractmethod
    def improve(self, batch: Samples, average: Average) -> dict[str, Any]:
        """Updates the policy on a batch with standardised advantages, and returns metrics for the reports.

        `average` turns a mean over this rank's steps into the mean over those of all ranks.
        """

    def improve_both(self, batch: Samples, targets: Tensor, average: Average) -> dict[str, Any]:
        """Does `improve`, and fits any critic to its targets."""
        report: dict[str, Any] = {}

        def improve_policy() -> None:
            report.update(self.improve(batch, average))
            self.phases.enter("critic")

        def fit_critic() -> None:
            if self._side_by_side and torch.get_num_threads() != self.threads:  # each thread has its own count
                torch.set_num_threads(self.threads)
            if self.critic_trainer:
                self.critic_trainer.fit(batch.inputs, targets)
            if self._side_by_side and not self._untrained:  # the critic's is the shorter task
                self._update_normalizer()

        if self._side_by_side:
            self._team.side_by_side(improve_policy, fit_critic)
        else:
            improve_policy()
            fit_critic()
        return report

    def iterate(self) -> None:
        steps = self.env.steps
        if self._whole:
            self.env.steps = steps = steps + self.rollout.done.numel()
            self._report = self._whole(self._follow_schedules())
            self.env.steps, self.updates = steps, self.updates + 1
            self.actor.backend.graphs.keep_pace()
            return
        self._synchronize()
        try:
            ended = self.collect()
        except OutOfTime:
            self._learn_from_part()
            raise
        self.env.steps = steps + self.ranks.total(self.env.steps - steps)
        self.learn()
        self.check()
        self._report["ended"] = self.ranks.sum(ended)

    def _learn_from_part(self) -> None:
        """Learns from a batch that the run's seconds have cut short. On a slow env it may be the only one."""
        whole, filled = self.rollout, self.collector.filled
        if self.actor.critic and filled >= max(2, _LEAST_PART * len(whole.done)):
            self.rollout = whole.head(filled)
            try:
                self.learn()
            finally:
                self.rollout = whole
            self.check()

    def _synchronize(self) -> None:
        """Adam's moments are left alone, as they are running means of pooled gradients and so cannot drift."""
        actor, critic = self.actor, self.actor.critic
        of_critic = (critic.model.params, critic.units) if critic else ()
        self.ranks.synchronize(actor.model.params, *actor.encode.buffers(), *of_critic)

    def _iterate_on_card(self, with_bonus: bool) -> dict[str, Any]:
        for tensor, copy in self._before_fault:
            copy_rows(copy, tensor)
        ended = self.collect()
        return self._learn(with_bonus) | {"ended": ended}

    def _follow_schedules(self) -> bool:
        """Sets the rates for the batch that ends at the present step. Returns whether it gets a bonus."""
        warmed = 1.0 if self.init_age is None else warm_up(self.updates, _WARM_UP)
        self.set_rates(warmed * inverse_time(self.age, self.options.lr_halving))
        if beta := self.bonus.beta(self.age):
            self._beta.fill_(beta)
        return beta > 0

    def collect(self) -> Tensor:
        """Fills the rollout with steps of the present policy. Returns the totals of the episodes that ended."""
        self.phases.enter("act")
        totals = self.env.episodes.gathered()[0].clone()
        if not self.actor.critic:  # only whole episodes count, and none may have begun under an older policy
            self.rollout.begin_at(self.env.reset(), self.env.action_mask)
        elif self.options.stagger:
            chosen = envs_to_restart(self.env, len(self.rollout.done))
            if self._whole or chosen.any():
                chosen = chosen.to(self.env.device)
                if (obs := self.env.restart(chosen)) is not None:
                    self.rollout.begin_at(obs, self.env.action_mask, chosen)
        self.rollout.wrap_around()
        self.collector.collect(self.actor.exploration(self.stream, *self.rollout.done.shape))
        return self.env.episodes.gathered()[0] - totals

    def learn(self) -> None:
        """Updates the policy, the critic and the observation statistics from the rollout."""
        self._report = self._learn(self._follow_schedules())
        self.updates += 1

    def _learn(self, with_bonus: bool) -> dict[str, Any]:
        self.phases.enter("advantages")
        # An untrained policy all but ignores its inputs, so their units may change under it. Later they change only
        # after the update, which must see the inputs that the policy acted on.
        if self._untrained:
            self.actor.encode.calibrate(self.rollout.obs.flatten(0, 1))
            self.actor.encode.load_state_dict(self.ranks.from_leader(self.actor.encode.state_dict()))
            self._update_normalizer()
        batch, value, returns, usable = self.batch()
        if self.chain:
            self.chain.arrange(self.rollout, usable)
        average = self.ranks.averaging(len(batch.inputs))
        of_advantages, of_returns, of_errors = maths.moments(batch.advantage, returns, returns - value, average=average)
        advantage = of_advantages.standardize(batch.advantage)
        if with_bonus:
            advantage.add_(self._intrinsic_advantages()[usable])
        if trainer := self.critic_trainer:
            trainer.critic.change_units(*of_returns, of_errors.mean)
            returns = trainer.targets(returns)
        report = self.improve_both(batch._replace(advantage=advantage), returns, average)
        if self.options.scale_actions:  # wider noise would be clipped, and an entropy bonus would widen it for ever
            self.actor.log_std.clamp_(max=max(0.0, self.options.log_std))
        self.phases.enter("normalise")
        if not self._untrained and not self._side_by_side:
            self._update_normalizer()
        return report | {"variances": (of_errors.variance, of_returns.variance)}

    def _update_normalizer(self) -> None:
        if self._normalizer is None:
            return
        encoder: Any = self.actor.encode
        seen = self.rollout.obs[1:]
        encoder.merge(len(seen) * self._all_envs, self.ranks.sum(encoder.sums(seen.flatten(0, 1))))

    def batch(self) -> Estimates:
        """Returns the rollout's usable steps, with their advantages."""
        return estimate(self.actor, self.rollout, self.collector.encode, self.ranks.sum)

    def _intrinsic_advantages(self) -> Tensor:
        """Counts the rollout's visits, and returns what to add to its standardised advantages."""
        rollout = self.rollout
        obs, action = (rollout.obs[:-1], rollout.action) if self.actor.groups else (rollout.obs[1:], None)
        bonus = self.bonus.rewards(obs.flatten(0, 1), action, self._beta).view_as(rollout.reward)
        return self._beta * maths.intrinsic_advantages(bonus, rollout.valid)

    def update_again(self) -> None:
        self.learn()

    def metrics(self) -> dict[str, float]:
        if self._whole:
            self.check()
        report, own = dict(self._report), {}
        if report:
            of_errors, of_returns = map(float, report.pop("variances"))
            episodes, returns, lengths = report.pop("ended", torch.zeros(3)).tolist()
            own = {"explained_variance": 1 - of_errors / of_returns if self.actor.critic and of_returns else math.nan}
            own |= {name: float(value) for name, value in report.items()} | {"batch_episodes": episodes}
            own |= {"batch_return": returns / (episodes or math.nan), "batch_length": lengths / (episodes or math.nan)}
        return self.env.episodes.metrics() | own | self.bonus.metrics(self.age)

    def _check_env(self) -> None:
        """Raises a fault that the env has had on a GPU, once the agent is back at where it was then."""
        counted = self.env.steps
        try:
            self.env.check()
        except RunError:
            self.updates -= -((self.env.steps - counted) // self.rollout.done.numel())
            for tensor, copy in self._before_fault:
                tensor.copy_(copy)
            raise

    def check(self) -> None:
        if self._whole:
            self._check_env()
        actor, critic = self.actor, self.actor.critic
        limits = [(actor.model.params, _LARGEST_WEIGHT)]
        if critic:  # its last layer follows the rewards, so it may be of any size
            limits += [(critic.hidden_params, _LARGEST_WEIGHT), (critic.model.params, math.inf)]
        largest = torch.stack([tensor.abs().max() for tensor, _ in limits]).tolist()
        sane = all(value < limit for value, (_, limit) in zip(largest, limits, strict=True))
        if not sane or (critic and not math.isfinite(critic.units.sum())):
            raise self.diverged()

    def diverged(self) -> Diverged:
        """Returns the error that ends a run whose weights have gone bad."""
        return Diverged(
            f"Training diverged at step {self.env.steps:,}: the weights or their gradients have overflowed. "
            f"Lower {self.rate_flags}, or look for a huge reward or observation."
        )

    def start_from(self, actor_state: dict[str, Any]) -> None:
        """Takes over the policy, its normalizer and, if it was saved with one, its critic."""
        self.actor.load_state_dict(actor_state | {"critic": actor_state["critic"] or self.actor.state_dict()["critic"]})
        self.init_age = self.init_age or 0

    def state_dict(self) -> dict[str, Any]:
        critic = self.critic_trainer and self.critic_trainer.sgd.state_dict()
        memory = {"memory": [state[-1] for state in self.rollout.states]} if self.chain else {}
        return super().state_dict() | {"ranks": self.ranks.size, "critic": critic} | memory

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.actor.load_state_dict(state["actor"])
        Stateful.load_state_dict(self, state)
        if self.critic_trainer:
            self.critic_trainer.sgd.load_state_dict(state["critic"])
        self.updates, self.init_age = state["updates"], state["init_age"]
        if state["ranks"] == self.ranks.size == 1:
            obs = self.env.load_state_dict(state["env"])
        else:  # only rank 0's envs and random numbers were saved
            obs, log = None, self.env.episodes
            self.env.resume_at(state["env"]["steps"])
            log.load_state_dict(state["env"]["episodes"] | {"running": log.running})
            self.stream.branch(self.ranks.rank)
        self.rollout.begin_at(self.env.reset() if obs is None else obs, self.env.action_mask)
        if self.chain and obs is not None:
            for states, saved in zip(self.rollout.states, state["memory"], strict=True):
                states[-1].copy_(saved)

    def workload_of(self, steps: int, policy_passes: dict[str, float]) -> dict[str, tuple[float, str]]:
        """Returns `workload`, given the subclass's own phases in forward passes a step. A backward counts as two."""
        inputs = self.actor.encode(self.rollout.obs[0])
        policy = self.actor.model.flops(inputs)
        flops = {phase: passes * policy for phase, passes in ({"act": 1} | policy_passes).items()}
        if trainer := self.critic_trainer:
            critic = trainer.critic.model.flops(inputs)
            flops |= {"advantages": critic, "critic": 3 * trainer.epochs * critic}
        return {phase: (steps * amount, "FLOP") for phase, amount in flops.items() if amount}
