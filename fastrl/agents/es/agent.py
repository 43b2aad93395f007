"""The ES agent. One iteration is one generation: every member plays an episode, and the search takes a step."""

import math
import warnings
from typing import Any

import numpy as np
import torch

from fastrl.agents.api import Agent, Context
from fastrl.agents.es.actor import EsActor
from fastrl.agents.es.allowance import Allowance, OutOfBudget
from fastrl.agents.es.fused import KernelPlayer
from fastrl.agents.es.options import EsOptions
from fastrl.agents.es.players import CardPlayer, Player
from fastrl.agents.es.results import Results
from fastrl.agents.es.search import LARGEST_WEIGHT, SIGMA_RANGE, WARM_UP, Search
from fastrl.agents.exploration import CountBonus
from fastrl.agents.schedules import warm_up
from fastrl.backend.machine import free_memory, require_memory
from fastrl.envs.batch import CompiledBatch
from fastrl.envs.card import CardEnv
from fastrl.envs.episodes import mean_of_known
from fastrl.errors import Diverged, RunError, UsageError
from fastrl.kernels.ranking import utilities
from fastrl.nets.gru_passes import GruModel
from fastrl.nets.mlp import Mlp, MlpModel
from fastrl.nets.population import Perturbation, check_mappable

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
        if callable(options.net) and not isinstance(model.module, Mlp):
            check_mappable(model, context.spec.shape, self.actor.blank_state(2))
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
        self.search.optimizer.order = model.saved_order
        self.env = context.make_env(needed)
        self.bonus = CountBonus(options, context, self.actor.summed_features)
        parts = self.actor, self.search, self.env, context, self._own
        if self.env.kernel is not None and isinstance(model, MlpModel | GruModel):
            self.player: Player = KernelPlayer(self.bonus, *parts)
        else:
            self.player = (CardPlayer if isinstance(self.env, CardEnv) else Player)(*parts)
        if context.source.has_threads or isinstance(model, MlpModel | GruModel):
            self.threads = 1  # idle torch threads spin, and would take the CPUs from envpool's and the kernel's

        if self.actor.scalers.state_dict():
            self.actor.calibrate(self.env.reset())
            self.actor.scalers.load_state_dict(context.ranks.from_leader(self.actor.scalers.state_dict()))
        self.results: Results | None = None  # of the latest generation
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

    @property
    def updates(self) -> int:  # type: ignore[override]
        return self.search.generation

    @property
    def _fused(self) -> KernelPlayer | None:
        """The player, if its kernel can make the update too."""
        in_torch = self.options.rank or self.options.optimizer == "adam"
        return self.player if isinstance(self.player, KernelPlayer) and not in_torch else None

    def iterate(self) -> None:
        self.advance(0)

    def advance(self, steps: float) -> None:
        """Where it can, one call of a kernel runs many generations. The last may be left for `_generation` to end."""
        fused, before, ready = self._fused, self.updates, self.bonus.calibrated or not self.bonus.beta(self.age)
        if fused and ready and self.context.ranks.size == 1 and not self._abandoned_steps:
            fused.run(steps, self.init_age)
            if self.updates > before:
                self.results = fused.results[~self.updates & 1]
                self._check_weights()
                if not fused.begun:
                    return
        self._generation()

    def _generation(self) -> None:
        """Plays a generation and learns from it.

        A generation that runs far past the budget is given up. Its steps count until a later call plays it again from
        its start, and then they are replaced, so a resumed run still equals an unbroken one.
        """
        self.context.ranks.synchronize(self.search.params, self.search.sigma_scale, *self.actor.normalizer.buffers())
        counted = self.env.steps
        start = counted - self._abandoned_steps
        allowance = Allowance(self._most_steps(start), self.context)
        try:
            results = self.player.play(allowance)
            self.phases.enter("learn")
            allowance.finish()
        except OutOfBudget:
            results = None
        finally:
            self.env.steps = counted  # steps count only once every process has reported its own
        if results is None:
            self._abandon(start, allowance.total)
            return
        self.learn(self._pool(results))
        self.env.steps, self._abandoned_steps = start + allowance.total, 0

    @property
    def _cap(self) -> int:
        return self.options.cap_under(self.env.time_limit)

    def _most_steps(self, start: int) -> float:
        """Returns the steps that the next generation may take: what is left of the budget, and some grace."""
        longest = min(self._cap, self.env.time_limit or math.inf)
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

    def _pool(self, own: Results) -> Results:
        """Gathers all processes' results in one exchange. Each makes its own noise and its own update."""
        if self.context.ranks.size == 1:
            return own
        columns = [part.reshape(len(part), -1) if part.numel() else part.new_zeros(len(part), 0) for part in own]
        table = own.returns.new_zeros(self.options.population + 1, sum(part.shape[1] for part in columns))
        table[self._own.start : self._own.stop] = torch.cat(columns, 1)
        pooled = zip(self.context.ranks.sum(table).split([part.shape[1] for part in columns], 1), own, strict=True)
        return Results._make(
            part.to(like.dtype).reshape(len(table), *like.shape[1:]).contiguous() for part, like in pooled
        )

    def learn(self, results: Results) -> None:
        """Updates the weights and the normalizer from a generation's results.

        The exploration bonus counts each member by its episode's mean observation, and is ranked apart from the
        returns: utility = rank(return) + beta * rank(bonus) (Conti et al., 2018, arXiv 1712.06560).
        """
        if not math.isfinite(results.returns.sum()):
            member = int((~results.returns.isfinite()).byte().argmax())
            raise RunError(f"Member {member} of generation {self.updates + 1} had a NaN or infinite return.")
        normalizer, shaping = self.actor.normalizer, self.options.shaping
        if beta := self.bonus.beta(self.age):
            behaviour = (results.sums[:-1, 0] / results.lengths[:-1, None] + normalizer.mean.flatten()).float()
            if not self.bonus.calibrated:
                self.bonus.calibrate(behaviour)
        if fused := self._fused:
            fused.learn(results, self.init_age)
        else:
            utility = utilities(results.returns[:-1], shaping)
            if beta:
                utility += beta * utilities(self.bonus.rewards(behaviour, None, beta), shaping)
            self.search.update(utility, 1.0 if self.init_age is None else warm_up(self.updates, WARM_UP))
            if self.actor.normalizes:
                normalizer.merge(results.lengths.sum(), results.sums.sum(0).view(2, *normalizer.mean.shape))
        self.results = results
        self._check_weights()

    def update_again(self) -> None:
        assert self.results
        self.learn(self.results)

    def _check_weights(self) -> None:
        if not (largest := float(self.search.params.abs().max())) < LARGEST_WEIGHT:
            raise Diverged(
                f"A weight reached {largest:.3g} in generation {self.updates}. Use a lower --lr or --weight-decay."
            )

    def check(self) -> None:
        self._check_weights()
        if not self.actor.normalizer.variance.isfinite().all():
            raise Diverged("The observations' statistics have overflowed. Scale the env's observations down.")

    def metrics(self) -> dict[str, float]:
        """Describes the latest generation's perturbed members. The metrics are NaN until one has been finished."""
        if self.results is None:
            returns, lengths = np.full((2, 2), math.nan)
            info = np.full((2, len(self.env.info_keys)), math.nan)
        else:
            returns, lengths = self.results.returns.cpu().numpy(), self.results.lengths.cpu().numpy()
            info = self.results.info.cpu().numpy()
        perturbed, unperturbed = returns[:-1], returns[-1]
        metrics = {
            "episodes": self.updates * (self.options.population + 1),
            "return_mean": float(perturbed.mean()),
            "return_variance": float(perturbed.var()),
            "return_best": float(perturbed.max()),
            "return_worst": float(perturbed.min()),
            "unperturbed_return": float(unperturbed),
            "unperturbed_rank": 1 + int((perturbed > unperturbed).sum()) if self.results else math.nan,
            "length_mean": float(lengths.mean()),
            "episode_cap": self._cap,
        } | self.bonus.metrics(self.age)
        if self.options.adaptive_sigma:
            metrics["sigma"] = self.options.sigma * float(self.search.sigma_scale)
        for key, values in zip(self.env.info_keys, info[:-1].T, strict=True):
            metrics[f"info/{key}"] = mean_of_known(values)
        return metrics

    def diagnose(self) -> list[str]:
        """Returns what the latest generation shows of a search that has stalled."""
        if self.results is None:
            return []
        signs = []
        returns, lengths = self.results.returns.cpu().numpy(), self.results.lengths.cpu().numpy()
        plus, minus, unperturbed = returns[:-1:2], returns[1::2], returns[-1]
        if (plus == minus).mean() > 0.9:
            signs.append(
                "Mirrored members get equal returns, so the search has no direction. Raise --sigma or --population."
            )
        elif returns[:-1].max() < unperturbed - 2 * returns[:-1].std():
            signs.append("Every perturbed member does far worse than the policy itself. Lower --sigma.")
        if float(self.search.sigma_scale) < 3 * SIGMA_RANGE[0]:
            signs.append("Sigma has shrunk around a local optimum. Try another --seed, or a larger --population.")
        if (lengths >= (cap := self._cap)).mean() > 0.5 and cap < (self.env.time_limit or math.inf):
            signs.append(
                f"Most episodes are cut at {cap:,} steps, so later rewards are never seen. Raise --episode-cap."
            )
        return signs

    def state_dict(self) -> dict[str, Any]:
        """Any number of processes can go on from it. Only a lone one keeps what its envs remember between episodes."""
        whole_env = isinstance(self.env, CompiledBatch) and self.context.ranks.size == 1
        return {
            "actor": self.actor.state_dict(),
            "search": self.search.state_dict(),
            "env": self.env.state_dict() if whole_env else {"steps": self.env.steps},
            "bonus": self.bonus.state_dict(),
            "init_age": self.init_age,
            "abandoned_steps": self._abandoned_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.actor.load_state_dict(state["actor"])
        self.search.load_state_dict(state["search"])
        if "streams" in state["env"] and self.context.ranks.size == 1:
            self.env.load_state_dict(state["env"])
        else:
            self.env.resume_at(state["env"]["steps"])
        self._abandoned_steps = state["abandoned_steps"]
        self.bonus.load_state_dict(state["bonus"])
        self.init_age = state["init_age"]

    def workload(self, steps: int, updates: int) -> dict[str, tuple[float, str]]:
        actor, pairs = self.actor, updates * (self.options.population // 2)
        x, state = actor.encode(torch.zeros(1, *actor.spec.shape, device=actor.backend.device)), actor.blank_state(1)
        playing = steps * actor.model.flops(x, *([] if state is None else [state]))
        return {
            "noise": (pairs * 4 * self.search.perturbation.size, "B"),
            "episodes" if isinstance(self.player, KernelPlayer | CardPlayer) else "act": (playing, "FLOP"),
            "gradient" if self._fused else "learn": (pairs * 2 * actor.model.size * max(1, self.options.rank), "FLOP"),
        }
