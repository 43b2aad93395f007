"""One episode for each member of a chunk, in envs on a GPU. Nobody leaves the batch, so a graph can hold many steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from fastrl.agents.es.actor import EsActor
from fastrl.agents.es.results import Results
from fastrl.cuda import checked
from fastrl.envs.card import CardEnv
from fastrl.kernels.rows import row_kernel
from fastrl.nets.actions import ActionArrays, choose
from fastrl.nets.mlp import Mlp
from fastrl.nets.mlp_triton import FORWARD_TOLERANCE, TILE, TritonMlpModel, normal
from fastrl.nets.model import Model
from fastrl.nets.normalizers import add_sums
from fastrl.nets.population import Population

_HIGHEST_RANK = 4  # that Triton's kernel takes


class CardEpisodes:
    """The members of `population` play in the envs `rows`. With a small MLP, a step is three launches."""

    def __init__(self, actor: EsActor, population: Population, env: CardEnv, rows: slice) -> None:
        self.actor, self.population, self.env, self._rows = actor, population, env, rows
        count, step = len(population.members), env.latest
        self._obs, self._playing = step.obs[rows], env.chosen[rows]
        self._mask = None if step.action_mask is None else step.action_mask[rows]
        self._sums = Results.blank(count, env, actor).sums
        self._memory = actor.blank_state(count)
        self._space = ActionArrays.of(actor.spec, actor.action_scale)
        self._plain = isinstance(actor.model.module, Mlp) and actor.spec.kind != "mixed"
        small = isinstance(actor.model, TritonMlpModel) and population.perturbation.noise_rank <= _HIGHEST_RANK
        self._in_triton: bool | None = None if small else False  # not known until there is noise to try it with

    def restart(self, scales: Tensor, cap: int) -> None:
        """Begins again, in the same memory, from the env's latest reset and the population's present noise."""
        self.population.renew(scales)
        self.env.begin_playing(self._rows, cap)
        self._sums.zero_()
        if self._memory is not None:
            self._memory.zero_()
        if self._in_triton is None:
            model: Any = self.actor.model
            key = "members", model.layers, model.outputs, self.population.perturbation.noise_rank, len(scales)
            self._in_triton = checked.agrees(key, self._trial, FORWARD_TOLERANCE)

    def advance(self, steps: int) -> None:
        """Takes some steps of the members that still play."""
        for _ in range(steps):
            self.env.play_step(self._act_plainly() if self._plain else self._act())

    def results(self) -> Results:
        returns, lengths, info, _ = self.env.end_playing()
        return Results(returns, lengths, info, self._sums.clone())

    def _act(self) -> Tensor:
        actor, encoded = self.actor, self.actor.encode(self._obs)
        if actor.summed_features:
            self._sums.add_(actor.sums(encoded, self._playing[None]))
        actions, memory = actor.transition(encoded, self._memory, self._mask, self.population)
        if self._memory is not None and memory is not None:
            self._memory.copy_(memory)
        return actions

    def _act_plainly(self) -> Tensor:
        actor, encoded = self.actor, self.actor.encode(self._obs)
        x = actor.standardise(encoded) if actor.normalizes else encoded
        outputs = self._in_one_launch(actor.model, x) if self._in_triton else self._in_torch(self.population, x)
        mask = self._playing.new_empty(0, 0) if self._mask is None else self._mask
        statistics = self._playing, encoded.flatten(1), actor.normalizer.mean.view(-1), self._sums
        _respond.over(len(x), self._space, outputs, mask, self.env.actions[self._rows], *statistics)
        return self.env.actions

    @staticmethod
    def _in_torch(population: Population, x: Tensor) -> Tensor:
        return population.model.module(x, population.apply).detach().contiguous()

    def _in_one_launch(self, model: Model, x: Tensor) -> Tensor:
        own: Any = self.actor.model
        population, members, rank = self.population, len(x), self.population.perturbation.noise_rank
        y, noise = x.new_empty(members, own.outputs), population.halved_noise()  # reading it is most of the work
        tensors = model.params, noise, population.scales, x, y
        constants = own.layers._asdict() | {"NOISE": noise.shape[1], "OUT": own.outputs}
        if rank:
            checked.launch("members.low_rank", (-(-members // TILE),), *tensors, members, RANK=rank, **constants)
        else:
            checked.launch("members.full_rank", (len(noise),), *tensors, self._playing, members, **constants)
        return y

    def _trial(self) -> Iterator[tuple[Tensor, Tensor]]:
        own: Any = self.actor.model
        twin, population = own.trial_twin(0), self.population
        x = normal(own.params, 1, len(population.scales), own.layers.IN)
        plain = Population(twin, population.perturbation, population.noise, population.scales)
        yield self._in_one_launch(twin, x), self._in_torch(plain, x)


@row_kernel
def _respond(
    first: int,
    last: int,
    space: ActionArrays,
    outputs: ndarray,
    action_mask: ndarray,
    actions: ndarray,
    playing: ndarray,
    obs: ndarray,
    mean: ndarray,
    sums: ndarray,
) -> None:
    """Sets the actions of the members that play, and adds what they saw to their `Results.sums`."""
    for member in range(first, last):
        if playing[member]:
            choose(space, outputs[member], action_mask, member, actions)
            add_sums(sums[member], obs[member], mean, np.float32(1))
