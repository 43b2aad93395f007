"""How the envs explore: each follows one head for an episode, epsilon-greedily, among the legal actions."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fastrl.agents.api import Context, Stateful
from fastrl.agents.dqn.columns import Columns
from fastrl.agents.dqn.options import QOptions
from fastrl.agents.dqn.policies import FINE, epsilon_greedy, follow_heads
from fastrl.kernels import exact_kernel
from fastrl.kernels.packed import pack
from fastrl.replay import ReplayBuffer
from fastrl.seeding import fill_integers, fill_uniform


class ExplorerArrays(NamedTuple):
    """An `Explorer` as kernels take it."""

    head_count: int
    action_count: int
    uses_epsilon: bool
    mask_probability: float
    stream: ndarray
    heads: ndarray
    slots: ndarray  # [N] where the envs' present observations are stored
    chances: ndarray  # [N * K] scratch
    picks: ndarray  # [N] scratch


class Explorer(Stateful):
    saved = ("stream", "heads")

    def __init__(self, options: QOptions, context: Context, replay: ReplayBuffer) -> None:
        self._options, self._actions, self._kernels = options, context.spec.action_size, context.backend.kernels
        self._slots, self._columns, envs = replay.current, Columns.of(replay), len(replay.current)
        self._uses_epsilon = bool(options.epsilon_start or options.epsilon_end)
        self.stream = context.stream("explore")
        self.heads = self.stream.integers(options.heads, envs)
        self.epsilon = torch.zeros((), device=context.backend.device)  # a tensor stays live in a captured graph
        if self._kernels:
            settings = (options.heads, self._actions, self._uses_epsilon, options.mask_probability)
            live = (self.stream.array, self.heads.numpy(), self._slots.numpy())
            scratch = (np.empty(envs * options.heads, np.float32), np.empty(envs, np.int64))
            self.arrays = pack(ExplorerArrays(*settings, *live, *scratch))
            self._column_arrays = self._columns.arrays()

    def choose(self, out: Tensor) -> Tensor:
        """Returns actions from the online network's outputs. A dueling value cannot change them, so it is left out."""
        if self._kernels:
            action = np.empty(len(out), np.int64)
            choose(self.arrays, self._column_arrays, out.contiguous().numpy(), float(self.epsilon), action)
            return torch.from_numpy(action)
        columns = self._columns
        q = out.view(out.shape[0], self._options.heads, -1)[:, :, : self._actions]
        q = q + columns.prior[self._slots] if len(columns.prior) else q
        action_mask = columns.action_mask[self._slots] if len(columns.action_mask) else None
        greedy = follow_heads(q, self.heads, action_mask)
        if not self._uses_epsilon:
            return greedy
        return epsilon_greedy(greedy, self.epsilon, self._actions, action_mask, self.stream)

    def bootstrap(self, done: Tensor) -> None:
        """Draws the heads that learn from the step about to be stored, and new ones to follow where episodes ended."""
        options, envs = self._options, len(self.heads)
        if self._kernels:
            return bootstrap(self.arrays, self._column_arrays.head_mask, done.contiguous().numpy())
        if options.mask_probability < 1:
            self._columns.head_mask[self._slots] = self.stream.uniform(envs, options.heads) < options.mask_probability
        if options.heads > 1:
            self.heads.copy_(torch.where(done, self.stream.integers(options.heads, envs), self.heads))


@exact_kernel
def choose(explorer: ExplorerArrays, columns: Columns, out: ndarray, epsilon: float, action: ndarray) -> None:
    """The kernel of `Explorer.choose`."""
    prior, action_mask, actions = columns.prior, columns.action_mask, explorer.action_count
    width, masked = out.shape[1] // explorer.head_count, len(action_mask) > 0
    if explorer.uses_epsilon:
        fill_uniform(explorer.stream, explorer.chances[: len(action)])
        fill_integers(explorer.stream, explorer.picks, FINE if masked else actions)
    for env in range(len(action)):
        slot, head, best, best_score, count = explorer.slots[env], explorer.heads[env], 0, -np.inf, 0
        for a in range(actions):
            if not masked or action_mask[slot, a]:
                score = out[env, head * width + a] + (prior[slot, head, a] if len(prior) else np.float32(0))
                if score > best_score or not count:
                    best, best_score = a, score
                count += 1
        if explorer.uses_epsilon and explorer.chances[env] < np.float32(epsilon) and count:
            best = explorer.picks[env]
            if masked:
                nth, best = best * count // FINE, 0
                while nth or not action_mask[slot, best]:
                    nth, best = nth - action_mask[slot, best], best + 1
        action[env] = best


@exact_kernel
def bootstrap(explorer: ExplorerArrays, head_mask: ndarray, done: ndarray) -> None:
    """The kernel of `Explorer.bootstrap`."""
    heads = explorer.head_count
    if len(head_mask):
        fill_uniform(explorer.stream, explorer.chances)
        for env in range(len(done)):
            for k in range(heads):
                chance = explorer.chances[env * heads + k]
                head_mask[explorer.slots[env], k] = chance < np.float32(explorer.mask_probability)
    if heads > 1:
        fill_integers(explorer.stream, explorer.picks, heads)
        for env in range(len(done)):
            if done[env]:
                explorer.heads[env] = explorer.picks[env]
