"""The ES agent. One iteration is one generation: every member plays an episode, and the search takes a step."""

import math
import warnings
from typing import Any

import numpy as np
import torch

from fastrl.agents.api import Agent, Context
from fastrl.agents.es import maths
from fastrl.agents.es.actor import EsActor
from fastrl.agents.es.allowance import Allowance, OutOfBudget
from fastrl.agents.es.options import EsOptions
from fastrl.agents.es.outcome import Outcome
from fastrl.agents.es.rollout import make_rollout
from fastrl.agents.es.search import SIGMA_RANGE, Search
from fastrl.backend.machine import free_memory, require_memory
from fastrl.errors import Diverged, RunError, UsageError
from fastrl.nets.mlp import MlpModel
from fastrl.nets.population import Perturbation, check_mappable

_LARGEST_WEIGHT = 1e9  # beyond this, float32 rounds any sensible perturbation away
_SHORT_TIME_LIMIT = 1000  # a generation may always finish episodes that are known to be no longer
_STEPS_OF_GRACE = 64  # for each member past the budget, where episodes may be of any length


class EsAgent(Agent):
    Options = EsOptions
    Actor = EsActor
    supports_action_mask = True
    supports_ranks = True

    def __init__(self, options: EsOptions, context: Context) -> None:
        super().__init__(options, context)
        self.precision = context.float_precision("es")
        # This process's members. The unperturbed policy is one more member, the last, in a pair of its own.
        pairs = context.ranks.share(options.population // 2 + 1, "pairs of members, counting the unperturbed policy")
        self._own = range(2 * pairs.start, min(2 * pairs.stop, options.population + 1))
        needed, available = len(self._own), context.source.fixed_size
        if available and available < needed:
            raise UsageError(f"A population of {options.population} needs {needed} envs, not {available}.")

        self.actor = EsActor(options, context.spec, context.backend.with_threads(1), context.seed)
        model = self.actor.model
        if callable(options.net):
            check_mappable(model, context.spec.shape)
        perturbation = Perturbation.of(model, options.rank)
        chunk_pairs = self._pairs_that_fit(perturbation, len(pairs))
        self.search = Search(
            model.params,
            perturbation,
            options,
            context.seed,
            context.backend,
            chunk_pairs,
            self.phases,
            self.actor.sigma_scale,
        )
        self.env = context.make_env(needed)
        self.rollout = make_rollout(self.actor, self.search, self.env, context, self._own)
        if context.source.has_threads or isinstance(model, MlpModel):
            self.threads = 1  # idle torch threads spin, and would take the CPUs from envpool's and the kernel's

        self.cap = options.episode_cap
        self.outcome: Outcome | None = None  # of the latest generation
        self._abandoned_steps = 0  # the part of `env.steps` that went into a generation that was given up

    def _pairs_that_fit(self, perturbation: Perturbation, pairs: int) -> int:
        """Returns how many pairs play at once."""
        device = self.context.backend.device
        # The kernels read the noise alone. Torch builds each member's weights from it, and vmap builds them twice.
        copies = 6 if not self.options.perturbs_layers else 1 if self.context.backend.kernels else 5
        pair_bytes = 4 * copies * perturbation.size + 64 * math.prod(self.context.spec.shape)
        pairs = min(pairs, self.options.chunk // 2 or max(1, free_memory(device) // 4 // pair_bytes))
        require_memory(pairs * pair_bytes, device, f"A chunk of {2 * pairs:,} members", "Lower --chunk, or set --rank.")
        return pairs

    def iterate(self) -> None:
        """Plays a generation and learns from it.

        A generation that runs far past the budget is given up. Its steps count until a later call plays it again from
        its start, and then they are replaced, so a resumed run still equals an unbroken one.
        """
        counted = self.env.steps
        start = counted - self._abandoned_steps
        allowance = Allowance(self._most_steps(start), self.context)
        try:
            outcome = self._play(allowance)
        except OutOfBudget:
            outcome = None
        finally:
            self.env.steps = counted  # steps count only once every process has reported its own
        if outcome is None:
            self._abandon(start, allowance.total)
            return
        self.learn(outcome)
        self.env.steps, self._abandoned_steps = start + allowance.total, 0

    def _most_steps(self, start: int) -> float:
        """Returns the steps that the next generation may take: what is left of the budget, and some grace."""
        longest = min(self.cap, self.env.time_limit or self.cap)
        grace = (self.options.population + 1) * (longest if longest <= _SHORT_TIME_LIMIT else _STEPS_OF_GRACE)
        mean_generation = start // max(1, self.updates)
        return self.context.budget.steps - start + max(grace, 2 * mean_generation)

    def _abandon(self, start: int, steps: int) -> None:
        self._abandoned_steps = max(self._abandoned_steps, steps)
        self.env.steps = start + self._abandoned_steps
        if not self.updates and not self.context.ranks.rank:
            warnings.warn(
                f"The budget ran out {steps:,} steps into the first generation, whose {self.options.population + 1} "
                "episodes had not all ended. Raise the budget, lower --population, or cut the episodes with "
                "--episode-cap N or --env-kwargs max_episode_steps=N.",
                stacklevel=1,
            )

    def _play(self, allowance: Allowance) -> Outcome:
        """Returns the whole population's outcome."""
        search, own, size = self.search, self._own, 2 * self.search.chunk_pairs
        chunks, all_scales = [], search.scales
        for first in range(own.start, own.stop, size):
            scales = all_scales[first : min(first + size, own.stop)]
            noise = search.noise(first // 2)
            chunks.append(self.rollout.play(first - own.start, noise, scales, self.cap, allowance))
        self.phases.enter("learn")
        allowance.finish()
        return self._pool(Outcome.join(chunks))

    def _pool(self, own: Outcome) -> Outcome:
        """Gathers all processes' outcomes in one exchange. No weights or noise cross: each process makes its own."""
        if self.context.ranks.size == 1:
            return own
        table = own.returns.new_zeros(self.options.population + 1, 4 + own.info.shape[1])
        table[self._own.start : self._own.stop] = torch.column_stack(own[:-1])
        message = self.context.ranks.sum(torch.cat([table.flatten(), own.sums.flatten()]))
        episodes, sums = message.split([table.numel(), own.sums.numel()])
        returns, counts, info, variety = episodes.view_as(table).split([1, 2, own.info.shape[1], 1], 1)
        lengths, last_rewarded = counts.long().unbind(1)
        return Outcome(returns[:, 0].contiguous(), lengths, last_rewarded, info, variety[:, 0], sums.view_as(own.sums))

    def learn(self, outcome: Outcome) -> None:
        """Updates the weights, the normalizer and the episode cap from a generation's outcome."""
        options = self.options
        if not math.isfinite(outcome.returns.sum()):
            member = int((~outcome.returns.isfinite()).byte().argmax())
            raise RunError(f"Member {member} of generation {self.updates + 1} had a NaN or infinite return.")
        if options.seek_variety and maths.nothing_earned(outcome.returns):
            self.search.update(outcome.variety[:-1], shaping="log-rank")  # the few that went farthest matter most
        else:
            fitness = outcome.returns.sub(outcome.lengths, alpha=options.step_cost)
            self.search.update(fitness[:-1], fitness[-1])
        self.updates, self.outcome = self.search.generation, outcome
        self._check_weights()
        if self.actor.normalizes:
            self.actor.normalizer.merge(outcome.lengths.sum(), outcome.sums)
        cap = options.episode_cap
        if options.adaptive_horizon:
            cap = maths.horizon(outcome.lengths, outcome.last_rewarded, self.cap, cap, self.updates)
        self.cap = min(cap, math.ceil(2 * outcome.lengths.double().mean())) if options.adaptive_cap else cap

    def update_again(self) -> None:
        assert self.outcome
        self.learn(self.outcome)

    def _check_weights(self) -> None:
        if not (largest := float(self.search.params.abs().max())) < _LARGEST_WEIGHT:
            raise Diverged(
                f"A weight reached {largest:.3g} in generation {self.updates}. Use a lower --lr or --weight-decay."
            )

    def check(self) -> None:
        self._check_weights()
        if not self.actor.normalizer.variance.isfinite().all():
            raise Diverged("The observations' statistics have overflowed. Scale the env's observations down.")

    def metrics(self) -> dict[str, float]:
        """Describes the latest generation's perturbed members. The figures are NaN until one has been finished."""
        if self.outcome is None:
            returns, lengths = np.full((2, 2), math.nan)
            info = np.full((2, len(self.env.info_keys)), math.nan)
        else:
            returns, lengths = self.outcome.returns.cpu().numpy(), self.outcome.lengths.cpu().numpy()
            info = self.outcome.info.cpu().numpy()
        perturbed, unperturbed = returns[:-1], returns[-1]
        metrics = {
            "episodes": self.updates * (self.options.population + 1),
            "return_mean": float(perturbed.mean()),
            "return_variance": float(perturbed.var()),
            "return_best": float(perturbed.max()),
            "return_worst": float(perturbed.min()),
            "unperturbed_return": float(unperturbed),
            "unperturbed_rank": 1 + int((perturbed > unperturbed).sum()) if self.outcome else math.nan,
            "length_mean": float(lengths.mean()),
            "episode_cap": self.cap,
        }
        if self.options.adaptive_sigma:
            metrics["sigma"] = self.options.sigma * float(self.search.sigma_scale)
        for key, values in zip(self.env.info_keys, info[:-1].T, strict=True):
            known = values[~np.isnan(values)]
            metrics[f"info/{key}"] = float(known.mean()) if len(known) else math.nan
        return metrics

    def diagnose(self) -> list[str]:
        """Returns what the latest generation shows of a search that has stalled."""
        if self.outcome is None:
            return []
        options, signs = self.options, []
        returns, lengths = self.outcome.returns.cpu().numpy(), self.outcome.lengths.cpu().numpy()
        plus, minus, unperturbed = returns[:-1:2], returns[1::2], returns[-1]
        if (plus == minus).mean() > 0.9:
            signs.append(
                "Mirrored members get equal returns, so the search has no direction. Raise --sigma or --population."
            )
        elif returns[:-1].max() < unperturbed - 2 * returns[:-1].std():
            signs.append("Every perturbed member does far worse than the policy itself. Lower --sigma.")
        if float(self.search.sigma_scale) < 3 * SIGMA_RANGE[0]:
            signs.append("Sigma has shrunk around a local optimum. Try another --seed, or a larger --population.")
        if (lengths >= self.cap).mean() > 0.5 and self.cap < (self.env.time_limit or math.inf):
            flags = {"--adaptive-cap": options.adaptive_cap, "--adaptive-horizon": options.adaptive_horizon}
            cutting = " and ".join(flag for flag, is_on in flags.items() if is_on)
            remedy = f"Turn off {cutting}" if self.cap < options.episode_cap else "Raise --episode-cap"
            signs.append(f"Most episodes are cut at {self.cap:,} steps, so later rewards are never seen. {remedy}.")
        return signs

    def state_dict(self) -> dict[str, Any]:
        """Any number of processes can go on from it. Only a lone one keeps what its envs remember between episodes."""
        whole_env = self.env.kernel is not None and self.context.ranks.size == 1
        return {
            "actor": self.actor.state_dict(),
            "search": self.search.state_dict(),
            "env": self.env.state_dict() if whole_env else {"steps": self.env.steps},
            "cap": self.cap,
            "abandoned_steps": self._abandoned_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "counters" in state:  # format 1
            updates, cap = state["counters"]
            search = {"optimizer": state["optimizer"], "path": torch.zeros(0), "generation": updates}
            state = state | {"search": search, "cap": cap, "abandoned_steps": 0}
        self.actor.load_state_dict(state["actor"])
        self.search.load_state_dict(state["search"])
        if "streams" in state["env"] and self.context.ranks.size == 1:
            self.env.load_state_dict(state["env"])
        else:
            self.env.resume_at(state["env"]["steps"])
        self.updates = self.search.generation
        self._abandoned_steps = state["abandoned_steps"]
        if self.options.adaptive_cap or self.options.adaptive_horizon:
            self.cap = min(state["cap"], self.options.episode_cap)
