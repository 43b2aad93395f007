"""The search itself: each generation's noise, and the update from its members' fitness. It knows nothing of envs."""

import torch
from torch import Tensor

from fastrl.agents.es import maths
from fastrl.agents.es.options import EsOptions
from fastrl.backend import Backend
from fastrl.nets.optim import Optimizer
from fastrl.nets.population import Perturbation
from fastrl.noise import fill_normal
from fastrl.phases import Phases
from fastrl.seeding import derive


class Search:
    """Moves `params` uphill, in place. Member i is `params` plus `scales[i]` times the noise of pair i // 2.

    Args:
        params: The flat float32 vector that is searched.
        perturbation: How a pair's row of noise changes that vector.
        chunk_pairs: How many pairs' noise is held in memory at once.
    """

    def __init__(
        self,
        params: Tensor,
        perturbation: Perturbation,
        options: EsOptions,
        seed: int,
        backend: Backend,
        chunk_pairs: int,
        phases: Phases | None = None,
    ) -> None:
        self.params, self.perturbation, self.options = params, perturbation, options
        self.chunk_pairs = chunk_pairs
        self.generation = 0
        self.scales = maths.member_scales(options.population, options.sigma, params.device)
        self.optimizer = Optimizer("adam", params, torch.zeros_like(params), backend, options.lr)
        self._phases = phases or Phases()
        self._threads = backend.threads
        self._key = derive(seed, "noise") << 32
        self.noise_buffer = params.new_empty(chunk_pairs, perturbation.size)
        self._noise_is_for: tuple[int, int] | None = None  # a generation and its first pair

    def noise(self, first_pair: int) -> Tensor:
        """Returns this generation's noise [pairs, size] for the chunk that starts at a pair, in a reused buffer.

        A pair's row depends on the seed and the generation alone, so no chunk or process needs another's.
        """
        rows = self.noise_buffer[: self.options.population // 2 + 1 - first_pair]
        if self._noise_is_for != (self.generation, first_pair):
            self._phases.enter("noise")
            fill_normal(rows, self._key + self.generation, first_pair * self.perturbation.size, threads=self._threads)
            if not self.options.bias:
                self.perturbation.zero_biases(rows)
            self._noise_is_for = (self.generation, first_pair)
        return rows

    def gradient(self, utility: Tensor) -> Tensor:
        """Returns the estimate of the gradient of the members' `utility` [population], in the optimizer's buffer."""
        weights = maths.pair_weights(utility, self.options.sigma)
        total = self.optimizer.grad.zero_()
        for first in range(0, len(weights), self.chunk_pairs):
            chunk = weights[first : first + self.chunk_pairs]
            noise = self.noise(first)
            self._phases.enter("learn")
            self.perturbation.accumulate(total, chunk, noise[: len(chunk)])
        return total

    def update(self, fitness: Tensor) -> None:
        """Takes one step toward the members of higher `fitness` [population], and begins the next generation."""
        options = self.options
        cost_gradient = self.gradient(maths.utilities(fitness, options.shaping)).neg_()
        if options.weight_decay:
            cost_gradient.add_(self.params, alpha=options.weight_decay)
        lr = options.lr * options.lr_decay**self.generation
        if options.optimizer == "adam":
            self.optimizer.lr.fill_(lr)
            self.optimizer.step()
        else:
            self.params.sub_(cost_gradient, alpha=lr)
        self.generation += 1
