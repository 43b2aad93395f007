"""How each agent's wide preset gains from threads, and what too many cost."""

import contextlib
import math
import time
from statistics import median
from unittest import mock

from benchmarks.tables import Table, number
from fastrl.backend import machine
from fastrl.kernels.laps import ticks
from fastrl.perf.cases import USUAL_ENVS, warm_up
from fastrl.runs.build import build
from fastrl.runs.config import resolve

WINDOWS, SECONDS = 5, 0.3


def window(agent):
    """Returns the steps a second, and the share of the time that was spent outside the loops that threads share."""
    time.sleep(0.02)  # for the last agent's threads to leave
    team = agent.actor.backend.team
    with machine.torch_threads(agent.threads):
        started, steps, first_tick, shared = time.perf_counter(), agent.env.steps, ticks(), team.ticks
        while time.perf_counter() - started < SECONDS:
            agent.advance(math.inf)
        serial = 1 - (team.ticks - shared) / (ticks() - first_tick)
        return (agent.env.steps - steps) / (time.perf_counter() - started), serial


def measure(name):
    """The runs take turns. Each believes that it has as many cores as threads, as it would on a busy machine."""
    options, cpus = {"env": USUAL_ENVS[name], "preset": "wide", "device": "cpu"}, machine.usable_cpus()
    counts = [*(2**power for power in range((cpus - 1).bit_length())), cpus, 4 * cpus]
    with contextlib.ExitStack() as stack, mock.patch.object(machine, "usable_cpus", lambda: counts[-1]):
        agents = [stack.enter_context(build(resolve(name, options | {"threads": n})))[1] for n in counts]
        for agent in agents:
            warm_up(agent)
        rounds = [[window(agent) for agent in agents] for _ in range(WINDOWS + 1)][1:]
    gains = {n: median(found[i][0] / found[0][0] for found in rounds) for i, n in enumerate(counts) if i}
    rate, serial = map(median, zip(*(found[0] for found in rounds), strict=True))
    return {"rate": rate, "serial": serial, "gains": gains}


def rows(done):
    yield "", "Steps/s on one thread", "Serial share", *(f"{count} threads" for count in done[0][1]["gains"])
    for name, found in done:
        serial = f"{found['serial']:.1%}" if found["serial"] < 1 else ""
        yield f"`{name}`", number(found["rate"]), serial, *(f"{gain:.1f}x" for gain in found["gains"].values())


TABLE = Table("threads", list(USUAL_ENVS), measure, rows)
