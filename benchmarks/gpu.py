"""Checks a GPU, and times it beside rejax and evosax, in about ten minutes: `make gpu`.

Each part has a process of its own, because a CUDA error spoils the process in which it happens. A part that fails is
named, and the same command tries it again.
"""

import functools
import json
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple

import fastrl
from benchmarks import tables
from benchmarks.common import parser_for
from fastrl.backend import machine
from fastrl.runs.build import build
from fastrl.runs.config import resolve


class Workload(NamedTuple):
    agent: str
    options: dict[str, Any]
    peer: dict[str, Any] | None = None  # the arguments of `peers.on_gpu`


def _on_policy(agent: str, envs: int, env: str = "Pendulum-v1") -> Workload:
    sizes = {"num_envs": envs, "batch_steps": 16 * envs, "minibatch": envs, "epochs": 4, "report_every": 2**24}
    peer = (
        {"trainer": "ppo", "envs": envs, "steps": 16, "epochs": 4} if (agent, env) == ("ppo", "Pendulum-v1") else None
    )
    return Workload(agent, {"env": env, "exploration_bonus": 0} | sizes, peer)


_DQN = {"env": "CartPole-v1", "exploration_bonus": 0, "normalize": False, "n_step": 1, "report_every": 2**22}
_ES = {"env": "CartPole-v1", "activation": "selu", "exploration_bonus": 0, "normalize": False, "report_every": 2**26}
WORKLOADS = {
    "ppo, 4,096 envs": _on_policy("ppo", 4096),
    "dqn, 1,024 envs, uniform": Workload(
        "dqn", _DQN, {"trainer": "dqn", "envs": 1024, "batch": 1024, "updates": 4, "capacity": 300_000}
    ),
    "es, 4,096 members": Workload("es", _ES, {"trainer": "es", "population": 4096}),
    "ppo, 65,536 envs": _on_policy("ppo", 65_536),
    "ppo, inventory": _on_policy("ppo", 4096, "examples.inventory:Inventory"),
    "trpo, 4,096 envs": _on_policy("trpo", 4096),
    "dqn, 1,024 envs, prioritized": Workload("dqn", _DQN | {"replay": "proportional"}),
    "sac, 1,024 envs": Workload("sac", {"env": "Pendulum-v1", "hidden": (256, 256), "report_every": 2**20}),
    "es, 32,768 members, rank 1": Workload(
        "es", _ES | {"population": 32_768, "rank": 1}, {"trainer": "es", "population": 32_768}
    ),
}
TIMED_SECONDS, SECONDS_FOR_A_PART = 3, 300
TESTS = "pytest -q -m cuda --tb=line --numprocesses auto --maxprocesses 12 -p no:benchmark tests/gpu"


def measure(workload: Workload, seconds: float = TIMED_SECONDS, **changes: Any) -> dict[str, float]:
    """Returns a run's steps per second, its training return at the end, and the seconds before the timing began."""
    settings = resolve(
        workload.agent, {"preset": "wide", "hidden": (64, 64), "device": "cuda"} | workload.options | changes
    )
    launched, report_every = time.perf_counter(), settings.run.report_every
    with build(settings) as (_, agent):
        while agent.updates < (100 if workload.agent in ("dqn", "sac") else 5):
            agent.iterate()
        metrics, first_step, started = agent.metrics(), agent.env.steps, time.perf_counter()
        while time.perf_counter() - started < seconds:
            until = agent.env.steps + report_every
            while agent.env.steps < until and time.perf_counter() - started < seconds:
                agent.advance(until)
            metrics = agent.metrics()  # which waits for the card
        rate = (agent.env.steps - first_step) / (time.perf_counter() - started)
    return {"rate": rate, "return": metrics["return_mean"], "compiling": started - launched}


def last_line(python: str, *arguments: str) -> str | None:
    """Runs a Python module, and returns the end of its output. If it fails, this shows all of that and returns None."""
    try:
        run = functools.partial(subprocess.run, stdout=subprocess.PIPE, text=True, check=True, cwd=tables.ROOT)
        return run([python, "-m", *arguments], timeout=SECONDS_FOR_A_PART).stdout.splitlines()[-1]
    except subprocess.SubprocessError as error:
        print(error.stdout or "", error, sep="\n", file=sys.stderr)
        return None


def measure_apart(job: tuple[str, str, dict[str, Any]]) -> Any:
    side, name, settings = job
    if side == "peer":
        line = last_line(os.environ.get("JAX_PYTHON", sys.executable), "benchmarks.peers.on_gpu", json.dumps(settings))
    else:
        line = last_line(sys.executable, __spec__.name, "--measure", name)
    return line and json.loads(line)


def rows(done):
    yield "", "Steps/s", "Return", "Compiling, s", "Peer's steps/s", "Compiling, s", "Ratio"
    found = {(side, name): result for (side, name, _), result in done}
    for name in WORKLOADS:
        if own := found.get(("fastrl", name)):
            cells = [name, tables.number(own["rate"]), f"{own['return']:,.0f}", f"{own['compiling']:.0f}", "", "", ""]
            if peer := found.get(("peer", name)):
                ratio = tables.number(own["rate"] / peer["rate"])
                cells[4:] = tables.number(peer["rate"]), f"{peer['compiling']:.0f}", f"**{ratio}x**"
            yield cells


_OURS = [("fastrl", name, workload.options) for name, workload in WORKLOADS.items()]
_PEERS = [("peer", name, workload.peer) for name, workload in WORKLOADS.items() if workload.peer]
TABLE = tables.Table("gpu", _OURS + _PEERS, measure_apart, rows, device="cuda", command="make gpu")


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--measure", choices=WORKLOADS, help="do one run, and print it as JSON")
    args = parser.parse_args(argv)
    if args.measure:
        return print(json.dumps(measure(WORKLOADS[args.measure])))
    try:
        machine.pick_device("cuda")
    except fastrl.UsageError as error:
        parser.error(str(error))
    passed = last_line(sys.executable, *TESTS.split())
    tables.run(TABLE)
    print(", ".join(f"{name} {version}" for name, version in machine.versions().items()))
    print(f"Tests: {passed or 'FAILED'}")
    sys.exit(not passed or any(TABLE.results().get(job) is None for job in _OURS))


if __name__ == "__main__":
    main()
