"""The stochastic policy, and the critic that shares its kind of network."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastrl.agents.base import ActionFrame, Context, Memoryless
from fastrl.agents.trpo import maths
from fastrl.agents.trpo.config import TrpoConfig
from fastrl.envs.spec import Spec
from fastrl.nets import torsos
from fastrl.nets.distributions import Categorical, Gaussian
from fastrl.nets.inputs import Normalizer, encoder_for
from fastrl.nets.mlp import Mlp, make_model
from fastrl.nets.model import seeded
from fastrl.nets.optim import Optimizer
from fastrl.ranks import Average, alone
from fastrl.seeding import derive


def _network(config: TrpoConfig, shape: tuple[int, ...], outputs: int, last_gain: float) -> nn.Module:
    """A built-in network. The critic of a user's policy network is an MLP."""
    if config.net not in torsos.BUILT_IN:
        return Mlp((math.prod(shape), *config.hidden, outputs), config.activation, last_gain=last_gain)
    torso = torsos.BUILT_IN[str(config.net)](shape)
    sizes = (torsos.width(torso, shape), *config.hidden, outputs)
    return nn.Sequential(torso, Mlp(sizes, config.activation, last_gain=last_gain))


class Actor(Memoryless):
    def __init__(self, config: TrpoConfig, spec: Spec, device: torch.device, seed: int = 0) -> None:
        self.discrete, self.frame = spec.discrete, ActionFrame(spec, config.scale_actions, device)
        self.encode, self.shape = encoder_for(
            config.net, spec, device, Normalizer(spec.shape) if config.normalize else None
        )
        with seeded(derive(seed, "policy")):
            if callable(config.net):
                module = torsos.own_policy(config.net, self.shape, spec.action_size)
            else:
                module = _network(config, self.shape, spec.action_size, last_gain=0.01)
        # The log standard deviations end the flat vector, so the natural gradient and the step length include them.
        self.model = make_model(module, device, extra=0 if spec.discrete else spec.action_size)
        self.log_std = self.model.params[self.model.size :].fill_(config.log_std)
        self.family: Any = Categorical if spec.discrete else Gaussian

    def distribution(self, outputs: Tensor) -> Any:
        return self.family(outputs, self.log_std)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions to learn from, and the same as the env is given them before clipping."""
        action = self.family.pick(self.model(self.encode(obs)), noise)
        return action, self.frame(action)

    def decide(self, obs: Tensor, state: Tensor | None) -> tuple[Tensor, None]:
        outputs = self.model(self.encode(obs))
        return outputs.argmax(-1) if self.discrete else self.frame(outputs), None

    def state_dict(self) -> dict[str, Any]:
        return {"encoder": self.encode.state_dict(), "model": self.model.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.encode.load_state_dict(state["encoder"])
        self.model.load_state_dict(state["model"])


class Critic:
    """Predicts returns in units of their own spread, so that one learning rate suits rewards of any size."""

    def __init__(self, config: TrpoConfig, shape: tuple[int, ...], context: Context) -> None:
        device, self.ranks = context.device, context.ranks
        with seeded(derive(context.seed, "critic")):
            self.config, self.model = config, make_model(_network(config, shape, 1, last_gain=0.0), device)
        self.optimizer = Optimizer("adam", self.model.params, self.model.grad, config.critic_lr)
        self._units = torch.tensor([0.0, 1.0], device=device)  # the mean and the spread
        self._stream, self._epoch = context.stream("shuffle"), context.graphs(self._shuffled_pass, trains=True)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(self._units[0], self.model(x)[:, 0], self._units[1])

    def fit(self, x: Tensor, returns: Tensor, predicted: Tensor, average: Average = alone) -> None:
        self._change_units(*maths.var_mean(returns, average), average((returns - predicted).mean()))
        targets = ((returns - self._units[0]) / self._units[1])[:, None]
        for _ in range(self.config.critic_epochs):
            (self._epoch if self.ranks.size == 1 else self._joint_pass)(x, targets)

    def _shuffled_pass(self, x: Tensor, targets: Tensor) -> None:
        order = self._stream.permutation(len(x))
        self.model.regress(x[order], targets[order], self.config.critic_batch, self.optimizer)

    def _joint_pass(self, x: Tensor, targets: Tensor) -> None:
        """Each rank supplies its share of every batch."""
        samples = self.ranks.total(len(x))
        batches = -(-samples // self.config.critic_batch)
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
