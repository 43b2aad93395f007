"""Munchausen DQN (Vieillard et al., 2020), as a function for `loss=`.

The target is soft, and the reward gains a share of the log-probability of the action that was taken.

    python munchausen.py
    fastrl train dqn --env CartPole-v1 --loss munchausen:loss --n-step 1
"""

import sys

import torch

import fastrl

TEMPERATURE, SHARE, LOWEST_BONUS = 0.03, 0.9, -1.0


def loss(batch: fastrl.QBatch):
    """Returns the loss and the TD error of each transition and head."""
    taken = (torch.arange(len(batch.action)), slice(None), batch.action)
    bonus = (TEMPERATURE * (batch.q_target / TEMPERATURE).log_softmax(-1))[taken].clamp(min=LOWEST_BONUS)
    soft_value = TEMPERATURE * (batch.next_q_target / TEMPERATURE).logsumexp(-1)
    error = batch.reward[:, None] + SHARE * bonus + batch.discount[:, None] * soft_value - batch.q[taken]
    return error.square() / 2, error


def main():
    seconds = 0.5 if "--short" in sys.argv else 20
    run = fastrl.train("dqn", "CartPole-v1", loss=loss, n_step=1, target_return=200, seconds=seconds)
    print(f"The pole stays up for {run.summary['eval_return']:.0f} steps.")


if __name__ == "__main__":
    main()
