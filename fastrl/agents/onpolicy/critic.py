"""The value function, and its regression on a batch's returns."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.agents.onpolicy import maths
from fastrl.agents.onpolicy.sgd import MinibatchSgd, SgdArrays, as_rows, gather
from fastrl.backend.distributed import Average, local_mean
from fastrl.kernels import lean_kernel
from fastrl.nets import mlp_passes, optim
from fastrl.nets.model import Model


class Critic:
    """Predicts returns in units of their own spread, so that one learning rate suits rewards of any size."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.units = torch.tensor([0.0, 1.0], device=model.params.device)
        self.mean, self.spread = self.units
        self._last_weight, self._last_bias = model.split(model.params)[-2:]
        self.hidden_params = model.params[: -self._last_weight.numel() - 1]  # all but the last layer

    def __call__(self, inputs: Tensor) -> Tensor:
        """Returns the values [B] of encoded observations, in the env's reward units."""
        return torch.addcmul(self.mean, self.model(inputs)[:, 0], self.spread)

    def change_units(self, variance: Tensor, mean: Tensor, mean_error: Tensor) -> None:
        """Adopts the units of returns with this variance and mean.

        The last layer is rescaled as in PopArt (arXiv 1602.07714), so predictions change only by `mean_error`.
        """
        spread = (variance + (0.1 * mean).square()).sqrt()
        spread = torch.where(spread > 1e-8, spread, self.spread).float()
        self._last_weight *= self.spread / spread
        self._last_bias.copy_((self._last_bias * self.spread + self.mean + mean_error - mean) / spread)
        self.mean.copy_(mean)
        self.spread.copy_(spread)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the weights and the units."""
        return {"model": self.model.state_dict(), "units": self.units.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` returned."""
        self.model.load_state_dict(state["model"])
        self.units.copy_(state["units"])


class CriticTrainer:
    """Fits a critic by `epochs` passes of `sgd` on half the squared error."""

    def __init__(self, critic: Critic, sgd: MinibatchSgd, epochs: int) -> None:
        self.critic, self.sgd, self.epochs = critic, sgd, epochs
        self.epoch = sgd.choose_epoch(self._epoch, self._kernel_epoch)

    def fit(self, inputs: Tensor, value: Tensor, advantage: Tensor, average: Average = local_mean) -> Tensor:
        """Fits the returns `value + advantage`. Gives the share of their variance that `value` had explained."""
        critic, returns = self.critic, value + advantage
        variance, mean = maths.var_mean(returns, average)
        error_variance, mean_error = maths.var_mean(advantage, average)
        critic.change_units(variance, mean, mean_error)
        targets = ((returns - critic.mean) / critic.spread)[:, None]
        for _ in range(self.epochs):
            self.epoch(inputs, targets)
        return 1 - error_variance / variance

    def _epoch(self, inputs: Tensor, targets: Tensor) -> None:
        model = self.critic.model

        def backward(rows: Tensor, weight: float) -> None:
            model.backward((model.forward(inputs[rows]) - targets[rows]) * weight)
            model.forget()

        self.sgd.epoch(len(inputs), backward)

    def _kernel_epoch(self, inputs: Tensor, targets: Tensor) -> None:
        order = self.sgd.stream.permutation(len(inputs)).numpy()
        _regress(self.sgd.arrays(len(inputs)), as_rows(inputs), targets.numpy(), order)


@lean_kernel
def _regress(sgd: SgdArrays, inputs: np.ndarray, targets: np.ndarray, order: np.ndarray) -> None:
    """The kernel of `CriticTrainer._epoch`."""
    for first in range(0, len(order), len(sgd.inputs)):
        rows = order[first : first + len(sgd.inputs)]
        x, errors, share = sgd.inputs[: len(rows)], sgd.outputs, np.float32(1 / len(rows))
        gather(inputs, rows, x)
        mlp_passes.forward(sgd.net, sgd.space, x, errors)
        for i in range(len(rows)):
            errors[i, 0] = share * (errors[i, 0] - targets[rows[i], 0])
        mlp_passes.backward(sgd.net, sgd.space, x, errors, sgd.optimizer.grad)
        optim.step(sgd.optimizer)
