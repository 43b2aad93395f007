"""From Q-values to actions, as pure functions of tensors. There are N envs, K heads and A actions."""

import torch
from torch import Tensor

from fastrl.agents.dqn.losses import legal
from fastrl.seeding import Stream

FINE = 2**24  # a random legal action is found by scaling a whole number below this


def vote(q: Tensor, tie_break: Tensor) -> Tensor:
    """Returns the action [N] that most heads prefer. Among equals, the largest `tie_break` [N, A], in [0, 1], wins."""
    votes = torch.zeros_like(q).scatter_(-1, q.argmax(-1, keepdim=True), 1.0).sum(1)
    return (votes + 0.5 * tie_break).argmax(-1)


def follow_heads(q: Tensor, heads: Tensor, action_mask: Tensor | None) -> Tensor:
    """Returns the legal action [N] that each env's own head prefers, from Q-values [N, K, A]."""
    best = legal(q, action_mask).argmax(-1)
    return best[:, 0] if q.shape[1] == 1 else best.gather(1, heads[:, None])[:, 0]


def epsilon_greedy(
    greedy: Tensor, epsilon: Tensor | float, actions: int, action_mask: Tensor | None, stream: Stream
) -> Tensor:
    """Replaces each greedy action [N], with the chance `epsilon`, by a random legal one."""
    explore = stream.uniform(len(greedy)) < epsilon
    return torch.where(explore, random_legal(len(greedy), actions, action_mask, stream), greedy)


def random_legal(envs: int, actions: int, action_mask: Tensor | None, stream: Stream) -> Tensor:
    """Returns actions [N], each drawn evenly from its env's legal ones."""
    if action_mask is None:
        return stream.integers(actions, envs)
    so_far = action_mask.cumsum(1)
    nth = stream.integers(FINE, envs)[:, None] * so_far[:, -1:] // FINE
    return (so_far <= nth).sum(1) % actions
