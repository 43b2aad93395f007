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

WINDOWS, SECONDS = 7, 0.4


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
    with contextlib.ExitStack() as stack, mock.patch.object(machine, "usable_cpus", lambda: 8 * cpus):
        agents = [stack.enter_context(build(resolve(name, options | {"threads": n})))[1] for n in (1, cpus, 8 * cpus)]
        for agent in agents:
            warm_up(agent)
        rounds = [[window(agent) for agent in agents] for _ in range(WINDOWS + 1)][1:]
    gain, kept = (median(found[i + 1][0] / found[i][0] for found in rounds) for i in range(2))
    rate, serial = map(median, zip(*(found[0] for found in rounds), strict=True))
    return {"rate": rate, "gain": gain, "serial": serial, "kept": kept}


def rows(done):
    yield "", "Steps/s on one thread", "A thread for each core", "Serial share", "Eight for each core, beside one"
    for name, found in done:
        serial = f"{found['serial']:.1%}" if found["serial"] < 1 else ""
        yield f"`{name}`", number(found["rate"]), f"{found['gain']:.2f}x", serial, f"{found['kept']:.2f}x"


TABLE = Table("threads", list(USUAL_ENVS), measure, rows)
