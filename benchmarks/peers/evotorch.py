"""EvoTorch's PGPE on CartPole, with the classic network and population."""

import logging
import statistics

import gymnasium
import torch
from evotorch.algorithms import PGPE
from evotorch.neuroevolution import VecGymNE
from torch import nn

from benchmarks.peers.common import use_better_threads
from fastrl.perf import measure

logging.getLogger("evotorch").setLevel(logging.ERROR)


def _network():
    return nn.Sequential(nn.Linear(4, 64), nn.SELU(), nn.Linear(64, 64), nn.SELU(), nn.Linear(64, 2))


def _rates(problem):
    torch.manual_seed(0)
    start = nn.utils.parameters_to_vector(_network().parameters()).detach()
    searcher = PGPE(
        problem, popsize=40, center_init=start, stdev_init=0.05, center_learning_rate=0.1, stdev_learning_rate=0.1
    )

    def work():
        before = problem.interaction_count
        searcher.step()
        return problem.interaction_count - before

    while work() < 10_000 and searcher.step_count < 60:  # on to long episodes, where it is fastest
        pass
    use_better_threads(lambda: problem.evaluate(searcher.population))
    return measure.rates(work, 3, 1.0)


def rates():
    """The better of VecGymNE over a vector of Gymnasium envs, and over Gymnasium's numpy CartPole."""
    envs = ("gym::CartPole-v1", lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs))
    return max((_rates(VecGymNE(env, _network)) for env in envs), key=statistics.median)
