"""The stochastic policy, and the critic that shares its kind of network."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastrl.agents.api import Actor, Context
from fastrl.agents.trpo import maths
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.backend import Backend
from fastrl.backend.distributed import Average, local_mean
from fastrl.envs.spec import Spec
from fastrl.nets import torsos
from fastrl.nets.actions import ActionScale
from fastrl.nets.distributions import Categorical, Gaussian
from fastrl.nets.inputs import Normalizer, encoder_for
from fastrl.nets.mlp import Mlp, make_model
from fastrl.nets.model import seeded
from fastrl.nets.optim import Optimizer
from fastrl.seeding import derive


def _network(options: TrpoOptions, shape: tuple[int, ...], outputs: int, last_gain: float) -> nn.Module:
    """A built-in network. The critic of a user's policy network is an MLP."""
    if options.net not in torsos.BUILT_IN:
        return Mlp((math.prod(shape), *options.hidden, outputs), options.activation, last_gain=last_gain)
    torso = torsos.BUILT_IN[str(options.net)](shape)
    sizes = (torsos.width(torso, shape), *options.hidden, outputs)
    return nn.Sequential(torso, Mlp(sizes, options.activation, last_gain=last_gain))


class TrpoActor(Actor):
    def __init__(self, options: TrpoOptions, spec: Spec, backend: Backend, seed: int = 0) -> None:
        super().__init__(options, spec, backend, seed)
        self.discrete, self.frame = spec.discrete, ActionScale(spec, options.scale_actions, backend.device)
        self.encode, self.shape = encoder_for(
            options.net, spec, backend, Normalizer(spec.shape) if options.normalize else None
        )
        with seeded(derive(seed, "policy")):
            if callable(options.net):
                module = torsos.own_policy(options.net, self.shape, spec.action_size)
            else:
                module = _network(options, self.shape, spec.action_size, last_gain=0.01)
        # The log standard deviations end the flat vector, so the natural gradient and the step length include them.
        self.model = make_model(module, backend, extra=0 if spec.discrete else spec.action_size)
        self.log_std = self.model.params[self.model.size :].fill_(options.log_std)
        self.family: Any = Categorical if spec.discrete else Gaussian

    def distribution(self, outputs: Tensor) -> Any:
        return self.family(outputs, self.log_std)

    def explore(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions to learn from, and the same as the env is given them before clipping."""
        action = self.family.pick(self.model(self.encode(obs)), noise)
        return action, self.frame(action)

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        outputs = self.model(self.encode(obs))
        return outputs.argmax(-1) if self.discrete else self.frame(outputs)

    def state_dict(self) -> dict[str, Any]:
        return {"encoder": self.encode.state_dict(), "model": self.model.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.encode.load_state_dict(state["encoder"])
        self.model.load_state_dict(state["model"])


class Critic:
    """Predicts returns in units of their own spread, so that one learning rate suits rewards of any size."""

    def __init__(self, options: TrpoOptions, shape: tuple[int, ...], context: Context, backend: Backend) -> None:
        device, self.ranks = backend.device, context.ranks
        with seeded(derive(context.seed, "critic")):
            self.options, self.model = options, make_model(_network(options, shape, 1, last_gain=0.0), backend)
        self.optimizer = Optimizer("adam", self.model.params, self.model.grad, backend, options.critic_lr)
        self._units = torch.tensor([0.0, 1.0], device=device)  # the mean and the spread
        self._stream, self._epoch = context.stream("shuffle"), context.backend.graphs(self._shuffled_pass, trains=True)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(self._units[0], self.model(x)[:, 0], self._units[1])

    def fit(self, x: Tensor, returns: Tensor, predicted: Tensor, average: Average = local_mean) -> None:
        self._change_units(*maths.var_mean(returns, average), average((returns - predicted).mean()))
        targets = ((returns - self._units[0]) / self._units[1])[:, None]
        for _ in range(self.options.critic_epochs):
            (self._epoch if self.ranks.size == 1 else self._joint_pass)(x, targets)

    def _shuffled_pass(self, x: Tensor, targets: Tensor) -> None:
        order = self._stream.permutation(len(x))
        self.model.regress(x[order], targets[order], self.options.critic_batch, self.optimizer)

    def _joint_pass(self, x: Tensor, targets: Tensor) -> None:
        """Each rank supplies its share of every batch."""
        samples = self.ranks.total(len(x))
        batches = -(-samples // self.options.critic_batch)
        for rows in self._stream.permutation(len(x)).tensor_split(batches):
            self.model.grad.zero_()
            if len(rows):
                self.model.backward((self.model.forward(x[rows]) - targets[rows]) * (batches / samples))
                self.model.forget()
            self.ranks.sum(self.model.grad)
            self.optimizer.step()

    def _change_units(self, variance: Tensor, mean: Tensor, mean_error: Tensor) -> None:
        """Moves to this batch's units, and rescales the last layer so that predictions only lose their mean error."""
        spread = (variance + (0.1 * mean).square()).sqrt()
        spread = torch.where(spread > 1e-8, spread, self._units[1])
        weight, bias = self.model.split(self.model.params)[-2:]
        weight *= self._units[1] / spread
        bias.copy_((bias * self._units[1] + self._units[0] + mean_error - mean) / spread)
        self._units.copy_(torch.stack([mean, spread]))

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()} | {"units": self._units}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._units.copy_(state["units"])

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "stream": self._stream}
