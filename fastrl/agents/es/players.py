"""Plays a generation in the fastest way that the env and the policy allow."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fastrl.agents.api import Context
from fastrl.agents.es.actor import EsActor
from fastrl.agents.es.allowance import Allowance
from fastrl.agents.es.card import CardEpisodes
from fastrl.agents.es.episodes import MlpEpisodes, SteppedEpisodes
from fastrl.agents.es.results import Results
from fastrl.agents.es.search import Search
from fastrl.envs.base import BatchedEnv
from fastrl.envs.batch import CompiledBatch
from fastrl.envs.card import CardEnv
from fastrl.kernels.random import mix, random_bits
from fastrl.nets.actions import ActionArrays
from fastrl.nets.gru_passes import GruModel
from fastrl.nets.members import ActorArrays
from fastrl.nets.mlp import MlpModel
from fastrl.nets.population import Population
from fastrl.seeding import derive

_STEPS_IN_A_GRAPH, _MOST_GRAPHS_AHEAD = 64, 16


class Player:
    """Steps any env from Python, and drops each member from the batch as its episode ends.

    The two members of a pair meet the same episode, and with `same_episode` all members do. Where the env has
    `streams`, that episode depends on the seed, the pair and the generation alone, as the pair's noise does.

    Args:
        env: Has one instance for each of this process's members.
        own: Those members.
    """

    def __init__(self, actor: EsActor, search: Search, env: BatchedEnv, context: Context, own: range) -> None:
        self.actor, self.search, self.env, self.context, self.own = actor, search, env, context, own
        self.cap = search.options.cap_under(env.time_limit)
        self._same_seed = search.options.population + 1 if search.options.same_episode else 2
        groups = torch.arange(own.start, own.stop) // self._same_seed
        self._keys = random_bits(mix(torch.tensor(derive(context.seed, "episodes"))), groups).to(env.device)
        self._arrays: ActorArrays | None = None
        if isinstance(actor.model, MlpModel | GruModel):
            rest = actor.normalizer, ActionArrays.of(actor.spec, actor.action_scale), actor.spec.dtype == "uint8"
            self._arrays = ActorArrays.of(actor.model, search.perturbation, actor.encode, *rest)
        self.prepare()

    def prepare(self) -> None:
        """Does now what an env leaves for its first reset, such as starting envpool's threads."""
        self._reset(again=False)

    def play(self, allowance: Allowance) -> Results:
        """Returns the results of one episode for each of this process's members."""
        search, own, size = self.search, self.own, 2 * self.search.chunk_pairs
        chunks, scales, cap = [], search.scales[: own.stop], self.cap
        for first in range(own.start, own.stop, size):
            noise = search.noise(first // 2)
            chunks.append(self._play_chunk(first - own.start, noise, scales[first : first + size], cap, allowance))
        return Results._make(map(torch.cat, zip(*chunks, strict=True)))

    def _play_chunk(self, first: int, noise: Tensor, scales: Tensor, cap: int, allowance: Allowance) -> Results:
        """Returns the results of one episode of at most `cap` steps for each member of a chunk.

        Args:
            first: The chunk's first member, counted within `own`. A generation's chunks come in order.
            noise: The noise of its pairs.
            scales: Each member's factor on that noise.
        """
        self.context.phases.enter("env")
        if not first or not self.env.rows_are_independent:
            self._reset(again=first > 0)
        rows = torch.arange(first, first + len(scales), device=scales.device)
        mask = None if self._first_mask is None else self._first_mask[rows]
        kind = functools.partial(MlpEpisodes, self._arrays) if self._arrays else SteppedEpisodes
        population = self._population(noise, scales)
        episodes = kind(self.actor, population, self.env, rows, self._first_obs[rows], mask, self.context.phases)
        for _ in range(cap):
            playing = len(episodes.rows)
            episodes.step()
            allowance.spend(playing)
            if not len(episodes.rows):
                break
        return episodes.results

    def _reset(self, again: bool) -> None:
        """Keeps copies of what the members see first, because one chunk's steps may overwrite the env's buffers."""
        if isinstance(self.env, CompiledBatch):
            self.env.streams.copy_(random_bits(self._keys, self.search.generation))
        self._first_obs = self.env.reset(same_seed=self._same_seed, again=again).clone()
        self._first_mask = None if self.env.action_mask is None else self.env.action_mask.clone()

    def _population(self, noise: Tensor, scales: Tensor) -> Population:
        return Population(self.actor.model, self.search.perturbation, noise, scales)


class CardPlayer(Player):
    """For an env on a GPU, where many steps of all members are one graph.

    Reading whether any member still plays leaves the card idle, so it begins at the last chunk's mean length.
    """

    env: CardEnv

    def prepare(self) -> None:
        self._chunks: dict[int, tuple[CardEpisodes, Callable[[int], None]]] = {}  # by their first members
        self._populations: dict[int, Population] = {}  # by their sizes; they read the search's one buffer of noise
        self._mean_length = 0

    def _play_chunk(self, first: int, noise: Tensor, scales: Tensor, cap: int, allowance: Allowance) -> Results:
        self.context.phases.enter("episodes")
        if not first:
            self._reset(again=False)
        if first not in self._chunks:
            count = len(scales)
            population = self._populations.setdefault(
                count, self._population(noise[: (count + 1) // 2], scales.clone())
            )
            episodes = CardEpisodes(self.actor, population, self.env, slice(first, first + count))
            self._chunks[first] = episodes, self.context.backend.graphs.variants(episodes.advance)
        (episodes, advance), spent, playing = self._chunks[first], 0, len(scales)
        episodes.restart(scales, cap)
        length = min(_STEPS_IN_A_GRAPH, cap, self.env.time_limit or cap)
        for _ in range(min((self._mean_length - 1) // length, _MOST_GRAPHS_AHEAD)):
            advance(length)
        while playing:
            advance(length)
            steps, playing = self.env.progress()
            allowance.spend(steps - spent)
            spent, self._mean_length = steps, steps // len(scales)
        return episodes.results()
