"""Many perturbed copies of one network, run as one batch with no module for any of them.

A layer is one [inputs + 1, outputs] matrix M whose last row is the bias. Members 2i and 2i + 1 use M + sigma E and
M - sigma E, where E comes from row i of a noise matrix: entry by entry, or at rank r as A B / sqrt(r).
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl import kernels
from fastrl.backend import Backend
from fastrl.errors import UsageError
from fastrl.kernels.dense import add_product, matmul
from fastrl.kernels.simd import copy
from fastrl.nets.mlp import Dense
from fastrl.nets.model import Model

_RECURRENT = (torch.nn.RNNBase, torch.nn.RNNCellBase)
_NARROW_LAYER = 64  # up to this width the weights stay in cache unpacked, and the kernel beats BLAS


class Perturbation:
    """How a row of noise changes a flat vector of `parameters` values.

    Args:
        shapes: The [inputs + 1, outputs] of each layer in that vector, if it is made of layers.
        noise_rank: The rank of each layer's change. 0 is full rank: one value of noise for each parameter.
    """

    def __init__(
        self, parameters: int, backend: Backend, shapes: Sequence[tuple[int, int]] = (), noise_rank: int = 0
    ) -> None:
        self.backend, self.shapes, self.noise_rank = backend, shapes, noise_rank
        sizes = [noise_rank * (rows + columns) if noise_rank else rows * columns for rows, columns in shapes]
        self.offsets = [0, *itertools.accumulate(sizes)]  # of each layer's noise in a row
        self.size = self.offsets[-1] if noise_rank else parameters  # of a row

    @classmethod
    def of(cls, model: Model, noise_rank: int) -> "Perturbation":
        """Returns the perturbation of a model's parameters."""
        shapes = [(len(layer.weight) + 1, len(layer.bias)) for layer in _dense_layers(model)]
        return cls(model.size, model.backend, shapes, noise_rank)

    def factors(self, noise: Tensor, index: int) -> tuple[Tensor, ...]:
        """Returns views of one layer's noise for all pairs: (E,), or (A [P, inputs + 1, r], B [P, r, outputs])."""
        rows, columns = self.shapes[index]
        part = noise[:, self.offsets[index] : self.offsets[index + 1]]
        if not self.noise_rank:
            return (part.unflatten(1, (rows, columns)),)
        cut = rows * self.noise_rank
        return part[:, :cut].unflatten(1, (rows, -1)), part[:, cut:].unflatten(1, (-1, columns))

    def accumulate(self, total: Tensor, weights: Tensor, noise: Tensor) -> None:
        """Adds the sum over pairs of weight times E to a flat parameter vector, as one product for each layer."""
        if not self.noise_rank:
            return add_product(total[None], weights[None], noise, self.backend)
        for index, part in enumerate(total.split([rows * columns for rows, columns in self.shapes])):
            a, b = self.factors(noise, index)
            left = (a * (weights * self.noise_rank**-0.5)[:, None, None]).transpose(0, 1).flatten(1)
            add_product(part.view(self.shapes[index]), left, b.flatten(0, 1).contiguous(), self.backend)


def _dense_layers(model: Model) -> list[Dense]:
    return [layer for layer in model.module.modules() if isinstance(layer, Dense)]


class Population:
    """The members that are playing: row j of a batch is member `members[j]`, whose noise is scaled by `scales[j]`."""

    def __init__(self, model: Model, perturbation: Perturbation, noise: Tensor, scales: Tensor) -> None:
        self.model, self.perturbation, self.noise = model, perturbation, noise
        self.members, self.scales = torch.arange(len(scales), device=scales.device), scales
        self._layers = _dense_layers(model)
        self._fast = model.backend.kernels
        self._tables: dict[int, list[Tensor]] = {}  # of each layer that torch has run, with a row for each member
        self._halved: Tensor | None = None

    def _tables_of(self, index: int) -> list[Tensor]:
        """Returns the members' matrices [M + scale E] of a layer, or at low rank the factors of their changes."""
        layer, noise_rank, scales = self._layers[index], self.perturbation.noise_rank, self.scales[:, None, None]
        first, *rest = (factor[self.members // 2] for factor in self.perturbation.factors(self.noise, index))
        if noise_rank:
            return [first.mul_(scales * noise_rank**-0.5), *rest]
        return [first.mul_(scales).add_(torch.cat([layer.weight, layer.bias[None]]).detach())]

    def renew(self, scales: Tensor) -> None:
        """Takes new scales, and says that the weights and the noise have changed. A captured graph stays valid."""
        self.scales.copy_(scales)
        for index, tables in self._tables.items():
            for table, fresh in zip(tables, self._tables_of(index), strict=True):
                table.copy_(fresh)
        if self._halved is not None:
            self._halved[:, : self.perturbation.size].copy_(self.noise)

    def halved_noise(self) -> Tensor:
        """Returns the noise in float16, which has the digits of TF32, with its rows padded to start at 16 bytes."""
        if self._halved is None:
            self._halved = torch.nn.functional.pad(self.noise.half(), (0, -self.perturbation.size % 8))
        return self._halved

    def keep(self, rows: Tensor) -> None:
        """Says that later batches hold only these rows of the present one."""
        self.members, self.scales = self.members[rows], self.scales[rows]
        self._tables = {index: [table[rows] for table in tables] for index, tables in self._tables.items()}

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        """Returns `layer(x)` with each member's own weights. A member's rows of `x`, one a patch, lie together."""
        index = next(index for index, known in enumerate(self._layers) if known is layer)
        if self._fast:
            return self._apply_by_kernel(index, x)
        if index not in self._tables:
            self._tables[index] = self._tables_of(index)
        first, *rest = self._tables[index]
        y = torch.baddbmm(first[:, -1:], x.view(len(first), -1, x.shape[1]), first[:, :-1])
        if rest:
            y = layer(x).view(*y.shape[:2], -1).baddbmm_(y, rest[0])
        return y.flatten(0, 1)

    def _apply_by_kernel(self, index: int, x: Tensor) -> Tensor:
        """Returns one shared product plus each member's change, which reads the noise and builds no weights."""
        layer, perturbation = self._layers[index], self.perturbation
        if len(layer.bias) > _NARROW_LAYER:
            y = layer(x)
        else:
            y = layer.bias.detach().repeat(len(x), 1)
            add_product(y, x, layer.weight.detach(), self.model.backend)
        by_member = [t.view(len(self.members), -1, t.shape[1]) for t in (y, x.contiguous())]
        arrays = [t.numpy() for t in (*by_member, self.members // 2, self.scales, self.noise)]
        _add_noise(*arrays, perturbation.offsets[index], perturbation.noise_rank)
        return y

    def call(self, *inputs: Tensor) -> Any:
        """Returns what a module of any kind does, by mapping it over the members' explicit weights."""
        model = self.model

        def member(change: dict[str, Tensor], *rows: Tensor) -> Any:
            weights = {name: weight.detach() + change[name] for name, weight in model.weights.items()}
            out = torch.func.functional_call(model.module, weights, tuple(row[None] for row in rows))
            return out[0] if isinstance(out, Tensor) else tuple(part[0] for part in out)

        changes = self.noise[self.members // 2] * self.scales[:, None]
        views = {
            name: changes.as_strided((len(changes), *view.shape), (model.size, *view.stride()), view.storage_offset())
            for name, view in zip(model.weights, model.split(model.params), strict=True)
        }
        return torch.vmap(member)(views, *inputs)


def check_mappable(model: Model, shape: tuple[int, ...], state: Tensor | None = None) -> None:
    """Raises `UsageError` unless `Population.call` can run a user's network on two inputs of this shape."""
    if not model.size:
        raise UsageError("The network has no trainable parameters, so es has nothing to evolve.")
    noise = model.params.new_zeros(1, model.size)
    population = Population(model, Perturbation(model.size, model.backend), noise, noise.new_zeros(2))
    try:
        with torch.no_grad():
            population.call(noise.new_zeros(2, *shape), *([] if state is None else [state]))
    except Exception as error:
        recurrent = [type(part).__name__ for part in model.module.modules() if isinstance(part, _RECURRENT)]
        if recurrent:
            fault = f"its {recurrent[0]} layer"
            remedy = "Use a feed-forward network. For a policy with a memory, add --memory."
        else:
            fault = f"it ({str(error).splitlines()[0]})"
            remedy = "Its forward must not call .item(), branch on values or draw random numbers."
        raise UsageError(
            f"es runs a network once for all members through torch.vmap, which cannot run {fault}. {remedy}"
        ) from error


@kernels.fast_kernel
def _add_noise(
    y: np.ndarray, x: np.ndarray, pairs: np.ndarray, scales: np.ndarray, noise: np.ndarray, offset: int, noise_rank: int
) -> None:
    """Adds each member's scale times x E, where E is its pair's matrix, or A B / sqrt(noise_rank)."""
    (_, patches, inputs), outputs = x.shape, y.shape[2]
    width = noise_rank if noise_rank else outputs
    thin, cut = np.empty((patches, width), np.float32), offset + (inputs + 1) * width
    flat = thin.ravel()
    for member in range(len(x)):
        first = noise[pairs[member], offset:cut].reshape(inputs + 1, width)
        if patches > 1 or noise_rank:
            matmul(thin, first[inputs:], x[member], first[:inputs])
        else:  # bound by memory, so read the noise in order
            copy(flat, first[inputs])
            for i in range(inputs):
                value, row = x[member, 0, i], first[i]
                for j in range(width):
                    flat[j] += value * row[j]
        scale, out = np.float32(scales[member] / np.sqrt(max(1, noise_rank))), y[member].ravel()
        if noise_rank:
            for i in range(len(flat)):
                flat[i] *= scale
            matmul(
                y[member],
                y[member],
                thin,
                noise[pairs[member], cut : cut + noise_rank * outputs].reshape(noise_rank, outputs),
            )
        else:
            for i in range(len(flat)):
                out[i] += scale * flat[i]
