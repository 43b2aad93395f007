"""One Q-learning update: from a batch to new weights and new priorities."""

import math
from typing import Any

import torch
from torch import Tensor

from fastrl.agents.dqn import maths
from fastrl.agents.dqn.network import QFunction
from fastrl.nets.optim import Optimizer
from fastrl.replay.storage import Batch


class Learner:
    def __init__(self, function: QFunction, slots: int) -> None:
        self.function, self.options = function, function.options
        options, online, device = function.options, function.online, function.backend.device
        self.target = function.build(seed=0)
        self.target.load_state_dict(online.state_dict())
        self.optimizer = Optimizer(
            options.optimizer,
            online.params,
            online.grad,
            function.backend,
            options.lr,
            options.optimizer_eps,
            options.clip_norm,
            options.clip_value,
        )
        # The prior never changes, so it is evaluated once for each frame, not twice for each replay of it.
        self.prior = torch.zeros(
            slots + 1 if function.prior else 0, options.heads, function.spec.action_size, device=device
        )
        self.loss: Tensor | float = math.nan
        self._torso_grad = online.grad[: function.torso_size]
        self._fast = function.backend.kernels

    def copy_target(self) -> None:
        self.target.params.copy_(self.function.online.params)
        self.target.refresh()

    def update(self, batch: Batch, weight: Tensor) -> Tensor:
        """Takes a gradient step, and returns each transition's mean absolute TD error from before it."""
        online = self.function.online
        self.loss, grad_out, errors = self._td(online.forward(self.function.encode(batch.obs)), batch, weight)
        online.backward(grad_out)
        online.forget()
        if self.options.dueling:  # by linearity, this is scaling the signal that enters the torso
            self._torso_grad.mul_(math.sqrt(0.5))
        self.optimizer.step()
        online.refresh()
        return errors

    def errors(self, batch: Batch) -> Tensor:
        return self._td(self.function.online(self.function.encode(batch.obs)), batch, torch.ones_like(batch.reward))[2]

    def _td(self, out: Tensor, batch: Batch, weight: Tensor) -> tuple[Tensor | float, Tensor, Tensor]:
        """The loss, its gradient with respect to the online outputs, and the absolute errors."""
        options, function = self.options, self.function
        next_x = function.encode(batch.next_obs)
        out_value = self.target(next_x)
        out_select = function.online(next_x) if options.double else out_value
        huber = options.loss == "huber"
        if self._fast:
            grad, errors = torch.empty_like(out), torch.empty_like(weight)
            arrays = [tensor.numpy() for tensor in (out, out_select, out_value, self.prior, *batch[2:], weight)]
            return maths.td_gradient(*arrays, options.dueling, huber, grad.numpy(), errors.numpy()), grad, errors
        prior, next_prior = (self.prior[slot] if function.prior else 0 for slot in (batch.slot, batch.next_slot))
        q_select, q_value = function.q(out_select) + next_prior, function.q(out_value) + next_prior
        targets = maths.double_q_targets(batch.reward, batch.discount, q_select, q_value)

        def loss_of(out: Tensor) -> tuple[Tensor, Tensor]:
            errors = maths.td_errors(function.q(out) + prior, batch.action, targets)
            return maths.td_loss(errors, batch.mask, weight, huber).mean(), errors

        grad, (loss, errors) = torch.func.grad_and_value(loss_of, has_aux=True)(out)
        return loss, grad, errors.abs().mean(1)

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.target.state_dict(), "optimizer": self.optimizer.state_dict(), "prior": self.prior}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.prior.copy_(state["prior"])
