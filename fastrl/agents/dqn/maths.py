"""The maths of Q-learning as pure functions. B transitions, K heads, A actions."""

import numpy as np
import torch
from torch import Tensor

from fastrl.kernels import fast_kernel


def linear(start: float, end: float, duration: int, step: int) -> float:
    return start + (end - start) * min(step / duration, 1.0)


def dueling_q(streams: Tensor) -> Tensor:
    """Q [..., A] from A advantages followed by a value."""
    advantage, value = streams[..., :-1], streams[..., -1:]
    return value + advantage - advantage.mean(-1, keepdim=True)


def double_q_targets(reward: Tensor, discount: Tensor, q_select: Tensor, q_value: Tensor) -> Tensor:
    """Targets [B, K]: `q_select` picks each head's next action and `q_value` values it. Plain DQN passes one twice."""
    picked = q_value.gather(-1, q_select.argmax(-1, keepdim=True))[..., 0]
    return torch.addcmul(reward[:, None], discount[:, None], picked)


def td_errors(q: Tensor, action: Tensor, targets: Tensor) -> Tensor:
    """Errors [B, K] of the actions taken."""
    return q.gather(-1, action[:, None, None].expand(-1, q.shape[1], 1))[..., 0] - targets


def td_loss(errors: Tensor, mask: Tensor, weight: Tensor, huber: bool) -> Tensor:
    """Losses [B, K], to be averaged once over both axes."""
    slope = errors.clamp(-1, 1) if huber else errors
    return slope * (errors - 0.5 * slope) * mask * weight[:, None]


def vote(q: Tensor, luck: Tensor) -> Tensor:
    """The action [B] that most heads prefer. `luck` [B, A], uniform in [0, 1), breaks ties."""
    votes = torch.zeros_like(q).scatter_(-1, q.argmax(-1, keepdim=True), 1.0).sum(1)
    return (votes + 0.5 * luck).argmax(-1)


@fast_kernel
def td_gradient(
    out: np.ndarray,
    out_select: np.ndarray,
    out_value: np.ndarray,
    prior: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
    mask: np.ndarray,
    slot: np.ndarray,
    next_slot: np.ndarray,
    weight: np.ndarray,
    dueling: bool,
    huber: bool,
    grad: np.ndarray,
    priority: np.ndarray,
) -> float:
    """The functions above and their derivative in one pass, from raw outputs [B, K * (A + dueling)].

    Returns the mean loss, and fills its gradient and each row's mean |error|. `prior` is [slots, K, A], or empty.
    """
    size, heads = mask.shape
    width = out.shape[1] // heads
    actions, loss = width - dueling, 0.0
    for b in range(size):
        priority[b] = 0
        for k in range(heads):
            at, best, best_score, mean, next_mean = k * width, 0, -np.inf, 0.0, 0.0
            for a in range(actions):
                score = out_select[b, at + a] + (prior[next_slot[b], k, a] if len(prior) else 0.0)
                best, best_score = (a, score) if score > best_score else (best, best_score)
                mean += out[b, at + a] / actions
                next_mean += out_value[b, at + a] / actions
            q, next_q = np.float64(out[b, at + action[b]]), np.float64(out_value[b, at + best])
            if dueling:
                q += out[b, at + actions] - mean
                next_q += out_value[b, at + actions] - next_mean
            if len(prior):
                q += prior[slot[b], k, action[b]]
                next_q += prior[next_slot[b], k, best]
            error = q - reward[b] - discount[b] * next_q
            slope, share = min(max(error, -1.0), 1.0) if huber else error, mask[b, k] * weight[b] / (size * heads)
            loss += share * slope * (error - 0.5 * slope)
            priority[b] += abs(error) / heads
            for a in range(actions):
                grad[b, at + a] = share * slope * ((a == action[b]) - dueling / actions)
            if dueling:
                grad[b, at + actions] = share * slope
    return loss
