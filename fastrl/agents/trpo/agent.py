"""The TRPO agent (arXiv 1502.05477): one natural-gradient step on each batch, held within a KL divergence."""

import functools
import math
from typing import Any

from torch import Tensor

from fastrl.agents.api import Context
from fastrl.agents.onpolicy.agent import Batch, OnPolicyAgent
from fastrl.agents.onpolicy.options import decay
from fastrl.agents.trpo import update
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.backend.distributed import Average


class TrpoAgent(OnPolicyAgent):
    Options = TrpoOptions
    name = "trpo"
    rate_flags = "--critic-lr or --delta"

    def __init__(self, options: TrpoOptions, context: Context) -> None:
        super().__init__(options, context)
        self.critic_trainer = self.make_critic_trainer(options.critic_epochs, options.critic_batch, options.critic_lr)
        self._captured = context.backend.graphs(self._natural_gradient, trains=True)

    def improve(self, batch: Batch, average: Average) -> dict[str, Any]:
        options, actor, steps = self.options, self.actor, len(batch.inputs)
        self.phases.enter("natural gradient")
        fisher_rows = self.stream.permutation(steps)[: math.ceil(options.fisher_fraction * steps)]
        if self.ranks.size == 1:
            old, step = self._captured(fisher_rows, *batch)
        else:
            old, step = update.natural_gradient(actor, options, batch, fisher_rows, average)
        entropy = float(average(old.entropy().mean()))
        judge = functools.partial(update.kl_and_gain, actor, batch, old)

        self.phases.enter("line search")
        delta = options.delta * decay(self.env.steps, options.delta_hold)
        kl, gain, tries = update.line_search(options, actor.model.params, step, delta, judge, average)
        return update.Report(kl, gain, tries, entropy)._asdict()

    def _natural_gradient(self, fisher_rows: Tensor, *batch: Any) -> tuple[Any, Tensor]:
        """Takes the batch's fields one by one, because a captured function takes only tensors."""
        return update.natural_gradient(self.actor, self.options, Batch(*batch), fisher_rows)
