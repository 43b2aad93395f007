"""The GPU benchmarks, eager and captured. Writes them as JSON, and skips the envpool cases where it is missing."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import fastrl
from fastrl.backend import machine
from fastrl.envs.adapters import pool
from fastrl.perf import cases, measure

_WIDE_TRPO = {"num_envs": 65_536, "batch_steps": 2**21, "critic_batch": 65_536, "critic_epochs": 2}
_WIDE_ES = {"env": "CartPole-v1", "hidden": (64, 64), "population": 16_384}
# name: (agent, whether the whole loop is timed, options)
RATES = {
    "Q updates/s, MLP, batch 32": ("dqn", False, {"env": "CartPole-v1", "batch_size": 32, "replay": "uniform"}),
    "Q updates/s, Fruit network, batch 32": ("bootdqn", False, {"env": "Fruit-v0", "batch_size": 32}),
    "ES steps/s, CartPole, 64-64, population 16,384": ("es", True, _WIDE_ES),
    "ES steps/s, the same at rank 1": ("es", True, _WIDE_ES | {"rank": 1}),
    "TRPO steps/s, Pendulum": ("trpo", True, {"env": "Pendulum-v1", "fisher_fraction": 0.05} | _WIDE_TRPO),
    "DQN steps/s, Pong": ("dqn", True, {"env": "Pong-v5"}),
}


def rate(agent, whole_loop, options, device, captured):
    with cases.training(agent, options | {"cuda_graphs": captured}, whole_loop, cases.Scale(device=device)) as work:
        for _ in range(5):  # past the capture
            work()
        return measure.rates(work, 3, 1.0, machine.pick_device(device))


def fruit_seconds(device, captured, seed):
    with tempfile.TemporaryDirectory() as out:
        options = {"device": device, "cuda_graphs": captured, "seed": seed, "out": out, "quiet": True}
        summary = fastrl.train("bootdqn", "Fruit-v0", target_return=0.95, seconds=15, **options).summary
    return summary["train_seconds"] if summary["reached_target"] else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    out = parser.parse_args().out
    try:
        device = machine.pick_device("cuda")
    except fastrl.UsageError as error:
        parser.error(str(error))
    report = {"hardware": machine.hardware(device), "versions": machine.versions(), "results": {}, "skipped": []}

    def record(name, take):
        report["results"][name] = {mode: take(mode == "captured") for mode in ("eager", "captured")}
        out.write_text(json.dumps(report, indent=2) + "\n")
        for mode, samples in report["results"][name].items():
            print(f"{name}, {mode}: {statistics.median(s or float('inf') for s in samples):,.4g}", flush=True)

    for name, (agent, whole_loop, options) in RATES.items():
        if options["env"] == "Pong-v5" and not pool.library():
            report["skipped"].append(name)
        else:
            record(name, lambda captured, case=(agent, whole_loop, options): rate(*case, "cuda", captured))
    record("Seconds to 0.95 on Fruit", lambda captured: [fruit_seconds("cuda", captured, seed) for seed in range(5)])


if __name__ == "__main__":
    main()
