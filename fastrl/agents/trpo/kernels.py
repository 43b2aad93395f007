"""TRPO's natural gradient on kernels and arrays alone. It stands in for that of update.py, and is tested against it."""

import math
from collections.abc import Callable

import numpy as np
from numpy import float32 as f32
from numpy import ndarray

from fastrl.agents.onpolicy import distribution_kernels as distributions
from fastrl.agents.onpolicy.actor import ActorCritic
from fastrl.agents.onpolicy.distribution_kernels import Distribution
from fastrl.agents.onpolicy.rollout import BatchArrays
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.kernels import lean_kernel
from fastrl.kernels.simd import aligned
from fastrl.nets import mlp_passes
from fastrl.nets.mlp import MlpModel


class KernelStep:
    """Finds and judges steps of an MLP policy, on batches of at most `rows` steps."""

    def __init__(self, actor: ActorCritic, options: TrpoOptions, rows: int) -> None:
        assert isinstance(actor.model, MlpModel)
        self.options, self.net = options, actor.model.net
        self._space, self._untaped = actor.model.workspace(rows), actor.model.workspace(0)
        self._log_std = slice(actor.model.size, None)
        self._edges, self._outputs = distributions.group_edges(actor.spec.action_groups), actor.spec.action_size
        self._vectors = [aligned(len(self.net.params)) for _ in range(5)]

    def _distribution(self, space: mlp_passes.Workspace, inputs: ndarray, action_mask: ndarray) -> Distribution:
        outputs = np.empty((len(inputs), self._outputs), f32)
        distribution = Distribution(self._edges, self.net.params[self._log_std].copy(), outputs, np.empty_like(outputs))
        mlp_passes.forward(self.net, space, inputs, outputs)
        distributions.normalize(distribution, action_mask)
        return distribution

    def natural_gradient(
        self, batch: BatchArrays, fisher_rows: ndarray
    ) -> tuple[float, ndarray, Callable[[], ndarray]]:
        """Returns the policy's entropy, the step of `update.natural_gradient`, and a judge for `update.line_search`."""
        options, steps = self.options, len(batch.inputs)
        gradient, x, residual, direction, image = self._vectors
        old = self._distribution(self._space, batch.inputs, batch.action_mask)
        signal = np.empty_like(old.outputs)
        distributions.score(old, batch.action, batch.advantage / steps, f32(0), signal, gradient[self._log_std])
        mlp_passes.backward(self.net, self._space, batch.inputs, signal, gradient)

        inputs, signal = batch.inputs.take(fisher_rows, 0), signal[: len(fisher_rows)]
        fisher = self._distribution(self._space, inputs, batch.action_mask.take(fisher_rows, 0))
        x[:], residual[:], direction[:] = 0, gradient, gradient
        size = _dot(residual, residual)
        for _ in range(options.cg_iterations):
            if not size > options.cg_tolerance:
                break
            mlp_passes.jvp(self.net, self._space, inputs, direction, signal)
            distributions.metric(fisher, signal, direction[self._log_std], image[self._log_std])
            mlp_passes.backward(self.net, self._space, inputs, signal, image)
            size = _conjugate_gradient_step(x, residual, direction, image, f32(options.cg_damping), size)
        curvature = _dot(x, gradient - residual)
        step = x * f32(math.sqrt(2 / curvature)) if 1e-38 < curvature < math.inf else np.zeros_like(x)

        def judge() -> ndarray:
            new = self._distribution(self._untaped, batch.inputs, batch.action_mask)
            return np.array([distributions.total_kl(old, new), _total_gain(old, new, batch)]) / steps

        return distributions.total_entropy(old, steps) / steps, step, judge


def _total_gain(old: Distribution, new: Distribution, batch: BatchArrays) -> float:
    old_log_prob, new_log_prob = np.empty((2, len(batch.action)), f32)
    distributions.log_prob(old, batch.action, old_log_prob)
    distributions.log_prob(new, batch.action, new_log_prob)
    with np.errstate(over="ignore"):  # a step that long fails on its KL
        return _dot(np.expm1(new_log_prob - old_log_prob), batch.advantage)


@lean_kernel
def _dot(a: ndarray, b: ndarray) -> float:
    """Unlike numpy's, it starts no threads and does not warn of overflow."""
    total = 0.0
    for i in range(len(a)):
        total += np.float64(a[i]) * b[i]
    return total


@lean_kernel
def _conjugate_gradient_step(
    x: ndarray, residual: ndarray, direction: ndarray, image: ndarray, damping: f32, size: float
) -> float:
    """Takes one iteration, given `image = F direction`. Returns the new squared residual, or 0 if it cannot go on."""
    for i in range(len(x)):
        image[i] += damping * direction[i]
    curvature = _dot(direction, image)
    if not curvature > 0:
        return 0.0
    step = f32(size / curvature)
    for i in range(len(x)):
        x[i] += step * direction[i]
        residual[i] -= step * image[i]
    new_size = _dot(residual, residual)
    keep = f32(new_size / size)
    for i in range(len(x)):
        direction[i] = residual[i] + keep * direction[i]
    return new_size
