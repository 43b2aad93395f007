"""One trust-region step on a policy's flat parameters.

Each rank has its own samples. `average` pools what they say, so all ranks take the same step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl.agents.trpo import maths
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.agents.trpo.policy import TrpoActor
from fastrl.backend.distributed import Average, local_mean


class Report(NamedTuple):
    """A rejected step has a KL and a gain of 0."""

    kl: float
    surrogate_gain: float
    line_search_tries: int
    entropy: float


def _pull_back(actor: TrpoActor, by_output: Tensor, by_extra: Tensor) -> Tensor:
    actor.model.backward(by_output)
    actor.model.grad[actor.model.size :] = by_extra
    return actor.model.grad


def fisher_product(
    actor: TrpoActor, x: Tensor, damping: float, average: Average = local_mean
) -> Callable[[Tensor], Tensor]:
    """v -> (F + damping) v for the states `x`, as J' M J v from the activations of one forward pass."""
    model = actor.model
    distribution = actor.distribution(model.forward(x))

    def product(v: Tensor) -> Tensor:
        return average(_pull_back(actor, *distribution.metric(model.jvp(v), v[model.size :]))).add(v, alpha=damping)

    return product


def natural_step(
    actor: TrpoActor,
    options: TrpoOptions,
    x: Tensor,
    action: Tensor,
    advantage: Tensor,
    fisher_x: Tensor,
    average: Average = local_mean,
) -> tuple[Any, Tensor]:
    """The present distribution, and the step whose KL the Fisher matrix puts at delta. It is 0 if there is none."""
    old = actor.distribution(actor.model.forward(x))
    gradient = average(_pull_back(actor, *old.score(action, advantage / len(x)))).clone()
    product = fisher_product(actor, fisher_x, options.cg_damping, average)
    direction = maths.conjugate_gradient(product, gradient, options.cg_iterations, options.cg_tolerance, actor.backend)
    step = direction * (2 * options.delta / (direction @ product(direction))).sqrt()
    actor.model.forget()
    return old, torch.where(step.isfinite().all(), step, 0)


def line_search(
    actor: TrpoActor,
    options: TrpoOptions,
    x: Tensor,
    action: Tensor,
    advantage: Tensor,
    old: Any,
    step: Tensor,
    average: Average = local_mean,
) -> Report:
    """Takes the longest tried step that keeps within delta and raises the surrogate, or leaves the policy as it was."""
    params, old_log_prob, entropy = actor.model.params, old.log_prob(action), float(average(old.entropy()))
    start = params.clone()
    tries = options.line_search_tries if step.any() else 0
    for attempt in range(tries):
        torch.add(start, step, alpha=options.line_search_shrink**-attempt, out=params)
        new = actor.distribution(actor.model(x))
        gain = (torch.expm1(new.log_prob(action) - old_log_prob) * advantage).mean()  # the surrogate less its old value
        tried = params.clone()
        params.copy_(start)  # were a rank to die now, these are the weights that would be saved
        kl, gain = average(torch.stack([old.kl(new).mean(), gain])).tolist()
        if kl <= options.delta and gain > 0:
            params.copy_(tried)
            return Report(kl, gain, attempt + 1, entropy)
    return Report(0.0, 0.0, tries, entropy)
