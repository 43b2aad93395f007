"""Epochs of Adam over shuffled minibatches, in one process or shared among ranks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastrl.backend.distributed import Ranks
from fastrl.kernels import helper
from fastrl.kernels.packed import pack
from fastrl.kernels.rows import take_rows
from fastrl.kernels.simd import aligned, copy_items, flat
from fastrl.kernels.team import Task
from fastrl.nets import gru_passes, mlp_passes, mlp_shares, optim, passes
from fastrl.nets.gru_passes import GruModel, Unrolling
from fastrl.nets.mlp import MlpModel
from fastrl.nets.model import Model
from fastrl.nets.optim import Optimizer, OptimizerArrays, step_together
from fastrl.seeding import Stream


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
    room: mlp_shares.Room
    optimizer: OptimizerArrays
    inputs: np.ndarray
    outputs: np.ndarray


class MemoryArrays(NamedTuple):
    """What kernels need beside `SgdArrays` for a network with a memory, whose minibatch is B sequences of L steps."""

    unrolling: Unrolling
    states: np.ndarray  # [steps, H] of the flat rollout
    steps: np.ndarray  # this and the next are those of a `Chain`
    all_carries: np.ndarray
    before: np.ndarray  # [B, L, H] this and the next are the minibatch's own
    carries: np.ndarray  # [B, L]


@helper
def forward(task: Task, sgd: SgdArrays, memory: MemoryArrays | None, inputs: np.ndarray, rows: np.ndarray) -> None:
    """Sets `sgd.outputs` for a task's share of the minibatch `rows`."""
    x, out = sgd.inputs[task.first : task.last], sgd.outputs[task.first : task.last]
    gather(inputs, rows[task.first : task.last], x)
    if memory is None:
        mlp_passes.forward(sgd.net, mlp_shares.workspace(sgd.room, task), x, out)
    else:
        size, carries = memory.states.shape[1], flat(memory.carries)
        for i in range(task.first, task.last):
            copy_items(memory.before, i * size, memory.states, memory.steps[rows[i]] * size, size)
            carries[i] = memory.all_carries[rows[i]]
        gru_passes.forward(task, memory.unrolling, x, memory.before, memory.carries, out)


@helper
def backward(task: Task, sgd: SgdArrays, memory: MemoryArrays | None, grad_out: np.ndarray, grad: np.ndarray) -> None:
    """Sets `grad` to the task's part of the gradient, given that of the minibatch's outputs."""
    x, upstream = sgd.inputs[task.first : task.last], grad_out[task.first : task.last]
    if memory is None:
        mlp_passes.backward(sgd.net, mlp_shares.workspace(sgd.room, task), x, upstream, grad)
    else:
        gru_passes.backward(task, memory.unrolling, x, memory.before, memory.carries, upstream, grad)


@helper
def begin_step(sgd: SgdArrays, rows: int) -> int:
    """Prepares for a minibatch of so many rows, and returns how many make a share."""
    mlp_passes.transpose_weights(sgd.net, sgd.room.transposed)
    return mlp_shares.share_rows(sgd.room, rows)


@helper
def finish_step(sgd: SgdArrays, rows: int) -> None:
    """Steps on the gradients that the shares of so many rows have left."""
    mlp_shares.add_up(sgd.room, rows, sgd.optimizer.grad)
    optim.step(sgd.room.board, sgd.optimizer)


class MinibatchSgd:
    """A model's optimizer, the size of its minibatches and the random stream that shuffles them."""

    length = 1  # of the runs of samples that stay together
    memory: MemoryArrays | None = None  # what goes with `arrays`

    def __init__(self, model: Model, optimizer: Optimizer, minibatch: int, stream: Stream, ranks: Ranks) -> None:
        self.model, self.optimizer = model, optimizer
        self.minibatch, self.stream, self.ranks = minibatch, stream, ranks
        self._arrays: SgdArrays | None = None

    @property
    def in_one_kernel(self) -> bool:
        """Whether a kernel of the CPU can run a whole epoch."""
        return self.ranks.size == 1 and isinstance(self.model, MlpModel | GruModel)

    def order(self, samples: int) -> Tensor:
        """Returns a new order of so many samples."""
        return self.stream.permutation(samples)

    def shuffled(self, inputs: Tensor) -> tuple[Tensor, Any]:
        """Returns a new order of the samples, and what the model reads of them in that order."""
        order = self.order(len(inputs))
        return order, take_rows(inputs, order)

    def arrays(self, samples: int) -> SgdArrays:
        """Returns what a kernel needs for an epoch over this many samples, which it must begin at once."""
        model, rows = self.model, min(self.minibatch // self.length * self.length, samples)
        assert isinstance(model, MlpModel | GruModel)
        if self._arrays is None or len(self._arrays.inputs) < rows:
            inputs, outputs = aligned(rows, model.net.layers[0, mlp_passes.INPUTS]), aligned(rows, model.outputs)
            self._room = self._make_room(model, rows)
            self._arrays = pack(SgdArrays(model.net, pack(self._room), self.optimizer.arrays, inputs, outputs))
        model.backend.team.muster(self._room.shares(rows), 3 * samples * model.size)
        return self._arrays

    def _make_room(self, model: Any, rows: int) -> mlp_shares.Room:
        return model.room(rows)

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's moments and the stream."""
        return {"optimizer": self.optimizer.state_dict(), "stream": self.stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` returned, but keeps the present learning rate, which a resume may have changed."""
        lr = self.optimizer.lr.clone()
        self.optimizer.load_state_dict(state["optimizer"])
        self.optimizer.lr.copy_(lr)
        self.stream.load_state_dict(state["stream"])


# Takes a minibatch's outputs, its rows of the batch and a weight. Returns the gradient of that times its summed loss,
# for the outputs and for any extra parameters.
Gradient = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor | None]]


def epoch(inputs: Tensor, lessons: Sequence[tuple[MinibatchSgd, Gradient]]) -> None:
    """Makes one pass over this rank's samples for some models in step, each in an order of its own."""
    sgd = lessons[0][0]
    models, optimizers = [sgd.model for sgd, _ in lessons], [sgd.optimizer for sgd, _ in lessons]
    orders, shuffled = zip(*(sgd.shuffled(inputs) for sgd, _ in lessons), strict=True)
    for runs, of_run in _minibatches(len(orders[0]) // sgd.length, sgd.minibatch // sgd.length, sgd.ranks):
        rows, weight = slice(runs.start * sgd.length, runs.stop * sgd.length), of_run / sgd.length
        norms: list[Tensor] = []
        if rows.stop > rows.start:
            outputs = passes.forward([(model, x[rows]) for model, x in zip(models, shuffled, strict=True)])
            grads = [
                find(out, order[rows], weight) for (_, find), out, order in zip(lessons, outputs, orders, strict=True)
            ]
            norms = passes.backward(models, [grad for grad, _ in grads], grads[0][1])
        for optimizer in optimizers:
            sgd.ranks.sum(optimizer.grad if rows.stop > rows.start else optimizer.grad.zero_())
        step_together(optimizers, norms if sgd.ranks.size == 1 else ())


def _minibatches(samples: int, size: int, ranks: Ranks) -> list[tuple[slice, float]]:
    """Returns the rows and the weight of each minibatch. Each rank supplies its share of every one."""
    if ranks.size == 1:
        return [
            (slice(first, min(first + size, samples)), 1 / min(size, samples - first))
            for first in range(0, samples, size)
        ]
    total = ranks.total(samples)
    count = -(-total // size)
    return [(slice(samples * i // count, samples * (i + 1) // count), count / total) for i in range(count)]
