"""The policy that evolves: one network, played as it is or as a population."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from fastrl.agents.actors import DirectActor
from fastrl.agents.es.options import EsOptions
from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.nets import torsos
from fastrl.nets.encoders import MixedEncoder, encoder_for, shares_scale
from fastrl.nets.gru import Recurrent
from fastrl.nets.gru_passes import GruModel, make_recurrent_model
from fastrl.nets.images import GreyFrame
from fastrl.nets.mlp import Mlp, make_model
from fastrl.nets.model import Model, seeded
from fastrl.nets.normalizers import Encoder, Normalizer
from fastrl.nets.plain import as_mlp
from fastrl.nets.population import Population
from fastrl.nets.recurrent import ConvLstm
from fastrl.seeding import derive

# Factors on the initial weights of an MLP's first and last layers. ReLU units start as strong random features.
_GAINS = {"relu": (2.0, 0.0), "tanh": (1.0, 1.0), "selu": (1.0, 0.1)}


class EsActor(DirectActor):
    """A deterministic policy. An observation passes through `encode`, `standardise` and the network, in that order."""

    def __init__(self, options: EsOptions, spec: Spec, backend: Backend, seed: int = 0) -> None:
        super().__init__(options, spec, backend, seed)

        # The built-in networks for vectors read each feature apart, and the others may share weights among them.
        by_peak = options.normalize and not options.perturbs_layers and shares_scale(options.net, spec)
        self.encode: Any
        self.encode, shape = encoder_for(options.net, spec, backend, Normalizer if by_peak else None)
        statistics = shape  # one mean and standard deviation for each feature
        if options.net == "conv-lstm":
            self.encode, statistics = GreyFrame(spec), (1, 1)  # or one for all pixels
        elif spec.kind == "mixed":
            self.encode, statistics = nn.Identity(), (spec.vector_size,)  # or none for the images
        self.normalizes = options.normalize and math.prod(statistics) > 0 and not (by_peak and spec.kind != "mixed")
        self.normalizer = Normalizer(statistics, 10.0 if self.normalizes else None, backend).to(backend.device)
        self.summed_features = math.prod(statistics) if self.normalizes or options.exploration_bonus else 0
        self.standardise: Any = self.normalizer
        self.scalers = self.encode  # what `calibrate` fits
        if spec.kind == "mixed":
            self.standardise, self.scalers = MixedEncoder(spec, self.normalizer, by_peak).to(backend.device), Encoder()
            self.scalers.images = self.standardise.images

        with seeded(derive(seed, "policy")):
            network = self._network(shape)
        model_of: Any = make_recurrent_model if isinstance(network, Recurrent) else make_model
        # The kernels of an MLP read plain rows of numbers or of pixels, not both.
        self.model: Model = Model(network, backend) if spec.kind == "mixed" else model_of(network, backend)
        self._averaged_model = self.model
        # The search's adapted factor on sigma. It is saved with the policy, so that `init=` begins with steps that fit.
        self.sigma_scale = torch.ones((), device=backend.device)

    def _network(self, shape: tuple[int, ...]) -> nn.Module:
        options, outputs = self.options, self.spec.action_size
        if isinstance(self.encode, GreyFrame):
            return ConvLstm(*self.encode.size, options.hidden[0], outputs, self.backend, self.spec.frame_stack)
        if options.memory:
            torso, features = torsos.for_memory(options.net, self.spec, shape, options.activation)
            sizes = features, *(() if options.net == "linear" else options.hidden), outputs
            return Recurrent(torso, options.memory_size, sizes, options.activation, _GAINS[options.activation][1])
        if callable(options.net):
            return as_mlp(torsos.own_policy(options.net, shape, outputs), shape)
        if options.net == "linear":
            return Mlp((math.prod(shape), outputs), options.activation, last_gain=0.0)
        if options.net == "mixed":
            torso = torsos.built_in("mixed", self.spec, shape)
            return nn.Sequential(torso, self._mlp(torsos.width(torso, shape)))
        return self._mlp(math.prod(shape))

    def _mlp(self, inputs: int) -> Mlp:
        options = self.options
        first_gain, last_gain = _GAINS[options.activation]
        mlp = Mlp((inputs, *options.hidden, self.spec.action_size), options.activation, last_gain=last_gain)
        next(mlp.parameters()).detach().mul_(first_gain)
        return mlp

    def calibrate(self, obs: Tensor) -> None:
        """Fits the scale of any images or tables to the first observations."""
        (self.standardise if self.spec.kind == "mixed" else self.encode).calibrate(obs)

    def sums(self, encoded: Tensor, counted: Tensor) -> Tensor:
        """Returns each member's `Results.sums`, of the observations [T * N, ...] that are `counted` [T, N]."""
        return self.standardise.sums_by_env(encoded, counted).flatten(2)

    def decide(
        self, obs: Tensor, state: Tensor | None, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return self.transition(self.encode(obs), state, action_mask, None)

    @torch.no_grad()
    def transition(
        self, encoded: Tensor, state: Tensor | None, action_mask: Tensor | None, population: Population | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the actions and the next recurrent state, of this policy or of each row's member of a population."""
        x, module = self.standardise(encoded), self.model.module
        if state is not None and population:
            by_layer = self.options.perturbs_layers
            outputs, state = module(x, state, population.apply) if by_layer else population.call(x, state)
        elif state is not None:
            outputs, state = self.model.step(x, state) if isinstance(self.model, GruModel) else module(x, state)
        elif population:
            outputs = module(x, population.apply) if isinstance(module, Mlp) else population.call(x)
        else:
            outputs = self.model(x)
        return self._choose(outputs, action_mask), state

    def blank_state(self, rows: int) -> Tensor | None:
        module, zeros = self.model.module, self.model.params.new_zeros
        if isinstance(module, ConvLstm):
            return zeros(rows, 2, module.memory)
        return zeros(rows, module.memory) if isinstance(module, Recurrent) else None

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"normalizer": self.normalizer.state_dict(), "model": self.model.state_dict()}
        state |= {"encoder": copy.deepcopy(self.scalers.state_dict()), "action_scale": self.action_scale.table.clone()}
        return state | ({"sigma_scale": self.sigma_scale.clone()} if self.options.adaptive_sigma else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.normalizer.load_state_dict(state["normalizer"])
        self.model.load_state_dict(state["model"])
        self.scalers.load_state_dict(state["encoder"])
        if state["action_scale"] is not None:
            self.action_scale.table.copy_(state["action_scale"])
        if self.options.adaptive_sigma and "sigma_scale" in state:
            self.sigma_scale.copy_(state["sigma_scale"])
