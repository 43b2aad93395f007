"""cpprb's prioritized buffer, storing as little as it can."""

import itertools

import cpprb
import numpy as np

from benchmarks.common import windows
from fastrl.perf.cases import SAMPLER_SLOTS


def buffer_microseconds(batch_size):
    buffer, rng = cpprb.PrioritizedReplayBuffer(SAMPLER_SLOTS, {"x": {}}, alpha=0.6), np.random.default_rng(0)
    buffer.add(x=np.zeros(SAMPLER_SLOTS), priorities=rng.random(SAMPLER_SLOTS))
    errors = itertools.cycle(rng.random((2**20 // batch_size, batch_size)))

    def work():
        buffer.update_priorities(buffer.sample(batch_size, beta=0.5)["indexes"], next(errors))
        return 1

    return (1e6 / rate for rate in windows(work))
