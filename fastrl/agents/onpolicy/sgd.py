"""Epochs of Adam over shuffled minibatches, in one process or shared among ranks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastrl.backend.distributed import Ranks
from fastrl.nets.optim import Optimizer
from fastrl.seeding import Stream


class MinibatchSgd:
    """An optimizer, the size of its minibatches and the random stream that shuffles them."""

    def __init__(self, optimizer: Optimizer, minibatch: int, stream: Stream, ranks: Ranks) -> None:
        self.optimizer, self.minibatch, self.stream, self.ranks = optimizer, minibatch, stream, ranks

    def epoch(self, samples: int, backward: Callable[[Tensor, float], None]) -> None:
        """Takes a step on each minibatch of one pass over this rank's `samples`.

        `backward(rows, weight)` must set the optimizer's gradient to that of `weight` times the summed loss of `rows`.
        """
        order = self.stream.permutation(samples)
        if self.ranks.size == 1:
            minibatches = [(rows, 1 / len(rows)) for rows in order.split(self.minibatch)]
        else:  # each rank supplies its share of every minibatch
            total = self.ranks.total(samples)
            count = -(-total // self.minibatch)
            minibatches = [(rows, count / total) for rows in order.tensor_split(count)]
        for rows, weight in minibatches:
            if len(rows):
                backward(rows, weight)
            else:
                self.optimizer.grad.zero_()
            self.ranks.sum(self.optimizer.grad)
            self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's moments and the stream."""
        return {"optimizer": self.optimizer.state_dict(), "stream": self.stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` returned, but keeps the present learning rate, which a resume may have changed."""
        lr = self.optimizer.lr.clone()
        self.optimizer.load_state_dict(state["optimizer"])
        self.optimizer.lr.copy_(lr)
        self.stream.load_state_dict(state["stream"])
