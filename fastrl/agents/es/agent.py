"""The ES agent: one iteration is one generation."""

import math
from typing import Any

import torch

from fastrl.agents.api import Agent, Context
from fastrl.agents.es.actor import EsActor
from fastrl.agents.es.options import EsOptions
from fastrl.agents.es.rollout import Outcome, make_rollout
from fastrl.agents.es.search import Search
from fastrl.backend.machine import free_memory, require_memory
from fastrl.errors import RunError, UsageError
from fastrl.nets.mlp import MlpModel
from fastrl.nets.population import Perturbation


class EsAgent(Agent):
    Options = EsOptions
    Actor = EsActor
    supports_ranks = True

    def __init__(self, options: EsOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = context.float_precision("es")
        source, device, self.ranks = context.source, context.backend.device, context.ranks
        own_pairs = self.ranks.share(options.population // 2 + 1, "pairs of members, counting the unperturbed policy")
        self._own = range(2 * own_pairs.start, min(2 * own_pairs.stop, options.population + 1))
        if (source.fixed_size or len(self._own)) < len(self._own):
            raise UsageError(
                f"A population of {options.population} needs {len(self._own)} envs, not {source.fixed_size}."
            )
        self.actor = EsActor(options, source.spec, context.backend.with_threads(1), context.seed)
        model = self.actor.model
        self.perturbation = Perturbation.of(model, options.rank)

        copies = 6 if callable(options.net) else 1  # a user's module runs on explicit weights
        pair_bytes = 4 * copies * self.perturbation.size + 64 * math.prod(source.spec.shape)
        pairs = min(len(own_pairs), options.chunk // 2 or max(1, free_memory(device) // 4 // pair_bytes))
        require_memory(pairs * pair_bytes, device, f"A chunk of {2 * pairs:,} members", "Lower --chunk, or set --rank.")
        self.search = Search(
            model.params, self.perturbation, options, context.seed, context.backend, pairs, self.phases
        )
        self.env = context.make_env(len(self._own))
        self.rollout = make_rollout(self.actor, self.perturbation, self.env, context, self._own)
        self.rollout.begin(0)
        # Idle torch threads spin, and would take the CPUs from envpool's threads and from the kernels'.
        self.threads = 1 if source.has_threads or isinstance(model, MlpModel) else context.backend.threads
        self.updates, self.cap = 0, options.episode_cap
        self.outcome: Outcome | None = None

    def iterate(self) -> None:
        self.phases.enter("env")
        self.rollout.begin(self.updates)
        own, size, steps = self._own, 2 * self.search.chunk_pairs, self.env.steps
        chunks = [
            self.rollout.play(index * size, self.search.noise(own[index * size] // 2), scales, self.cap)
            for index, scales in enumerate(self.search.scales[own.start : own.stop].split(size))
        ]
        self.phases.enter("learn")
        self.env.steps = steps  # a generation counts once every rank has played it
        returns, lengths, sums = zip(*chunks, strict=True)
        outcome = self._pooled(Outcome(torch.cat(returns), torch.cat(lengths), torch.stack(sums).sum(0)))
        self.env.steps += int(outcome.lengths.sum())
        self.learn(outcome)

    def _pooled(self, own: Outcome) -> Outcome:
        """The whole population's outcome, in one exchange. No weights or noise cross: each rank makes its own."""
        if self.ranks.size == 1:
            return own
        episodes = own.returns.new_zeros(2, len(self.search.scales))
        episodes[:, self._own.start : self._own.stop] = torch.stack([own.returns, own.lengths])
        message = self.ranks.sum(torch.cat([episodes.flatten(), own.sums.flatten()]))
        returns, lengths, sums = message.split([len(self.search.scales), len(self.search.scales), own.sums.numel()])
        return Outcome(returns, lengths.long(), sums.view_as(own.sums))

    def learn(self, outcome: Outcome) -> None:
        options = self.options
        if not outcome.returns.isfinite().all():
            member = int((~outcome.returns.isfinite()).nonzero()[0])
            raise RunError(f"Member {member} of generation {self.updates + 1} had a NaN or infinite return.")
        fitness = outcome.returns.sub(outcome.lengths, alpha=options.step_cost)
        self.search.update(fitness[:-1])
        if options.normalize:
            self.actor.normalizer.merge(outcome.lengths.sum(), outcome.sums)
        if options.adaptive_cap:
            self.cap = min(options.episode_cap, math.ceil(2 * outcome.lengths.double().mean()))
        self.updates, self.outcome = self.updates + 1, outcome

    def update_again(self) -> None:
        assert self.outcome
        self.learn(self.outcome)

    def metrics(self) -> dict[str, float]:
        assert self.outcome
        returns = self.outcome.returns.cpu().numpy()
        perturbed, unperturbed = returns[:-1], returns[-1]
        return {
            "episodes": self.updates * len(returns),
            "return_mean": float(perturbed.mean()),
            "return_variance": float(perturbed.var()),
            "return_best": float(perturbed.max()),
            "return_worst": float(perturbed.min()),
            "unperturbed_return": float(unperturbed),
            "unperturbed_rank": 1 + int((perturbed > unperturbed).sum()),
            "length_mean": float(self.outcome.lengths.double().mean()),
            "episode_cap": self.cap,
        }

    def state_dict(self) -> dict[str, Any]:
        """Nothing in it is a rank's own, so any number of ranks can go on from it."""
        parts = {"actor": self.actor.state_dict(), "optimizer": self.search.optimizer.state_dict()}
        return parts | {"env": {"steps": self.env.steps}, "counters": [self.updates, self.cap]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.actor.load_state_dict(state["actor"])
        self.search.optimizer.load_state_dict(state["optimizer"])
        self.env.resume_at(state["env"]["steps"])
        self.updates, self.cap = state["counters"]
        self.search.generation = self.updates
