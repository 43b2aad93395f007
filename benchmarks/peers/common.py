"""What every peer gets: its better thread count, and evaluation that is not timed."""

import math
import time

import numpy as np
import torch

from benchmarks.common import launch_seconds
from fastrl.backend.machine import usable_cpus


def use_better_threads(trial):
    """Leaves torch at one thread or at all of them, whichever runs `trial` sooner."""

    def seconds(threads):
        torch.set_num_threads(threads)
        start = time.perf_counter()
        trial()
        return time.perf_counter() - start

    trials = [(seconds(threads), threads) for _ in range(3) for threads in {1, usable_cpus()}]
    torch.set_num_threads(best := min(trials)[1])
    print(f"    {best} thread(s)", flush=True)


def with_wall_time(train, seeds, library):
    """Yields the training time that `train` returns for each seed, and the wall time of that call.

    The wall time includes the launch of a Python that imports the library, but not the choice of a thread count.
    """
    launch = launch_seconds("-c", f"import {library}")
    for seed in range(seeds):
        start = time.perf_counter()
        seconds = train(seed)
        yield seconds, launch + time.perf_counter() - start if seconds < math.inf else math.inf


def mean_return(envs, act):
    """Of the first episode of each env of a vector env."""
    obs, _ = envs.reset()
    total, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(act(obs))
        total += reward * playing
        playing &= ~(terminated | truncated)
    return total.mean()
