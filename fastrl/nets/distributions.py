"""Action distributions over a batch, with the derivatives that a natural gradient needs in closed form.

Each is built from a network's outputs [B, A] and from `extra`, the parameters that do not depend on the state.
"""

import math

import torch
from torch import Tensor

from fastrl.seeding import Stream


class Gaussian:
    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std, self.std = mean, log_std.clone(), log_std.exp()

    @staticmethod
    def noise(stream: Stream, log_std: Tensor, *shape: int) -> Tensor:
        """What `pick` adds to the outputs."""
        return stream.normal(*shape) * log_std.exp()

    @staticmethod
    def pick(outputs: Tensor, noise: Tensor) -> Tensor:
        return outputs + noise

    def log_prob(self, action: Tensor) -> Tensor:
        """Of the whole action [B]: a likelihood ratio is joint, not one for each dimension."""
        z = (action - self.mean) / self.std
        return -0.5 * z.square().sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum()

    def kl(self, new: "Gaussian") -> Tensor:
        widening = new.log_std - self.log_std
        spread = widening + 0.5 * torch.expm1(-2 * widening)
        return 0.5 * ((new.mean - self.mean) / new.std).square().sum(-1) + spread.sum()

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()

    def score(self, action: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of sum(weight * log_prob) with respect to the outputs and to `extra`."""
        z = (action - self.mean) / self.std
        return weight[:, None] * z / self.std, weight @ (z.square() - 1)

    def metric(self, change: Tensor, extra_change: Tensor) -> tuple[Tensor, Tensor]:
        """The Hessian of the mean KL divergence, applied to a change in the outputs and in `extra`."""
        return change / (self.std.square() * len(change)), 2 * extra_change


class Categorical:
    def __init__(self, logits: Tensor, extra: Tensor) -> None:
        self.log_p, self._nothing = logits.log_softmax(-1), extra
        self.p = self.log_p.exp()

    @staticmethod
    def noise(stream: Stream, extra: Tensor, *shape: int) -> Tensor:
        """Gumbel noise: the largest of the noisy logits is a sample."""
        return stream.uniform(*shape).log_().neg_().log_().neg_()

    @staticmethod
    def pick(outputs: Tensor, noise: Tensor) -> Tensor:
        return (outputs + noise).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_p.gather(-1, action[:, None])[:, 0]

    def kl(self, new: "Categorical") -> Tensor:
        return (self.p * (self.log_p - new.log_p)).sum(-1)

    def entropy(self) -> Tensor:
        return -(self.p * self.log_p).sum(-1).mean()

    def score(self, action: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return (-weight[:, None] * self.p).scatter_add_(-1, action[:, None], weight[:, None]), self._nothing

    def metric(self, change: Tensor, extra_change: Tensor) -> tuple[Tensor, Tensor]:
        return self.p * (change - (self.p * change).sum(-1, keepdim=True)) / len(change), extra_change
