"""Epochs of Adam over shuffled minibatches, in one process or shared among ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastrl.backend.distributed import Ranks
from fastrl.kernels import helper
from fastrl.kernels.simd import aligned
from fastrl.nets import mlp_passes
from fastrl.nets.mlp import MlpModel
from fastrl.nets.model import Model
from fastrl.nets.optim import Optimizer, OptimizerArrays
from fastrl.seeding import Stream


def runs_in_one_kernel(model: Model, rows: int) -> bool:
    """Returns whether a kernel can run this model on `rows` rows, and would not leave threads idle by doing so."""
    return isinstance(model, MlpModel) and len(model.shares(rows)) == 1


def as_rows(tensor: Tensor) -> np.ndarray:
    """Returns a CPU tensor [B, ...] as a contiguous matrix."""
    return np.ascontiguousarray(tensor.numpy()).reshape(len(tensor), -1)


@helper
def gather(source: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Sets the first rows of `out` to `source[rows]`."""
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        for j in range(source.shape[1]):
            out[i, j] = source[row, j]


class SgdArrays(NamedTuple):
    """A `MinibatchSgd` as kernels take it, with room for one minibatch."""

    net: mlp_passes.Net
    space: mlp_passes.Workspace
    optimizer: OptimizerArrays
    inputs: np.ndarray
    outputs: np.ndarray


class MinibatchSgd:
    """A model's optimizer, the size of its minibatches and the random stream that shuffles them."""

    def __init__(self, model: Model, optimizer: Optimizer, minibatch: int, stream: Stream, ranks: Ranks) -> None:
        self.model, self.optimizer = model, optimizer
        self.minibatch, self.stream, self.ranks = minibatch, stream, ranks
        self._arrays: SgdArrays | None = None

    def choose_epoch(self, plain: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the fastest way to run an epoch, given its torch function and the kernel that stands in for it."""
        if self.ranks.size > 1:
            return plain
        if runs_in_one_kernel(self.model, self.minibatch):
            return kernel
        return self.model.backend.graphs(plain, trains=True)

    def arrays(self, samples: int) -> SgdArrays:
        """Returns what a kernel needs for an epoch over this many samples."""
        model, rows = self.model, min(self.minibatch, samples)
        assert isinstance(model, MlpModel)
        if self._arrays is None or len(self._arrays.inputs) < rows:
            inputs, outputs = aligned(rows, model.net.layers[0, mlp_passes.INPUTS]), aligned(rows, model.outputs)
            self._arrays = SgdArrays(model.net, model.workspace(rows), self.optimizer.arrays, inputs, outputs)
        return self._arrays

    def epoch(self, backward: Callable[..., None], *fields: Any) -> None:
        """Takes a step on each minibatch of one pass over this rank's samples, whose `fields` are tensors or None.

        `backward(weight, *fields)` must set the gradient to that of `weight` times a minibatch's summed loss.
        """
        samples = len(fields[0])
        order = self.stream.permutation(samples)
        shuffled = [None if field is None else field[order] for field in fields]
        if self.ranks.size == 1:
            minibatches = [(len(rows), 1 / len(rows)) for rows in order.split(self.minibatch)]
        else:  # each rank supplies its share of every minibatch
            total = self.ranks.total(samples)
            count = -(-total // self.minibatch)
            minibatches = [(len(rows), count / total) for rows in order.tensor_split(count)]
        first = 0
        for size, weight in minibatches:
            if size:
                backward(weight, *(None if field is None else field[first : first + size] for field in shuffled))
                first += size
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
