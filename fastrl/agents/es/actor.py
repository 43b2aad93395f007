"""The policy that evolves: one network, played as it is or as a population."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastrl.agents.api import Actor
from fastrl.agents.es.options import EsOptions
from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.nets import torsos
from fastrl.nets.actions import ActionScale
from fastrl.nets.inputs import Encoder, GreyFrame, Normalizer
from fastrl.nets.mlp import Dense, Mlp, make_model
from fastrl.nets.model import seeded
from fastrl.nets.population import Population
from fastrl.nets.recurrent import ConvLstm
from fastrl.seeding import derive


class EsActor(Actor):
    def __init__(self, options: EsOptions, spec: Spec, backend: Backend, seed: int = 0) -> None:
        super().__init__(options, spec, backend, seed)
        device = backend.device
        self.frame = ActionScale(spec, options.scale_actions, device)
        self.encode = GreyFrame(spec) if options.net == "conv-lstm" else Encoder()
        # A frame has one mean and deviation for all its pixels; a vector has one for each feature.
        shape = (1, 1) if options.net == "conv-lstm" else spec.shape
        self.normalizer = Normalizer(shape, clip=10.0 if options.normalize else None).to(device)
        with seeded(derive(seed, "policy")):
            self.model = make_model(self._network(), backend)
        self._state: Tensor | None = None

    def _network(self) -> nn.Module:
        options, shape, outputs = self.options, self.spec.shape, self.spec.action_size
        if callable(options.net):
            return torsos.own_policy(options.net, shape, outputs)
        if isinstance(self.encode, GreyFrame):
            return ConvLstm(*self.encode.size, options.hidden[0], outputs, self.backend)
        if options.net == "linear":
            return Mlp((math.prod(shape), outputs), options.activation, last_gain=0.0)
        return Mlp((math.prod(shape), *options.hidden, outputs), options.activation, last_gain=0.1)

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        return self.respond(self.encode(obs))

    def decide(
        self, obs: Tensor, state: Tensor | None, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return self.transition(self.encode(obs), state, None)

    def respond(self, seen: Tensor, population: Population | None = None) -> Tensor:
        """Actions for encoded observations, from this policy or from each row's member of a population."""
        if self._state is None:
            self._state = self.blank_state(len(seen))
        elif len(self._state) != len(seen):
            raise UsageError(f"The policy remembers {len(self._state)} envs but got {len(seen)}. Call reset() first.")
        actions, self._state = self.transition(seen, self._state, population)
        return actions

    def blank_state(self, rows: int) -> Tensor | None:
        module = self.model.module
        return self.model.params.new_zeros(rows, 2, module.memory) if isinstance(module, ConvLstm) else None

    @torch.no_grad()
    def transition(
        self, seen: Tensor, state: Tensor | None, population: Population | None
    ) -> tuple[Tensor, Tensor | None]:
        """The actions and the next recurrent state."""
        x, module = self.normalizer(seen), self.model.module
        if state is not None:
            out, state = module(x, state, population.apply if population else Dense.forward)
        elif population:
            out = module(x, population.apply) if isinstance(module, Mlp) else population.call(x)
        else:
            out = self.model(x)
        return out.argmax(-1) if self.spec.discrete else self.frame(out), state

    def reset(self, mask: Tensor | None = None) -> None:
        if mask is None or self._state is None:
            self._state = None
        elif mask.shape != self._state.shape[:1]:
            raise UsageError(
                f"The policy remembers {len(self._state)} envs, but the mask has shape {tuple(mask.shape)}."
            )
        else:
            self._state[mask] = 0

    def keep(self, rows: Tensor) -> None:
        if self._state is not None:
            self._state = self._state[rows]

    def state_dict(self) -> dict[str, Any]:
        return {"normalizer": self.normalizer.state_dict(), "model": self.model.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.normalizer.load_state_dict(state["normalizer"])
        self.model.load_state_dict(state["model"])
