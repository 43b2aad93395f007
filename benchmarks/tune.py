"""Compares `fastrl tune` with default `ppo` for the same time. Both are scored on the same fresh episodes."""

import json
import statistics
import tempfile
from pathlib import Path

import fastrl
from benchmarks.common import launch_seconds
from benchmarks.tables import Table
from fastrl.runs.summary import describe_mean

SECONDS, EPISODES = 60, 2000
EXAMPLES = [f"examples.{name.lower()}:{name}" for name in ("Inventory", "Scheduling", "Crane", "Tour")]


def compare(env):
    with tempfile.TemporaryDirectory() as folder:
        usual, tuned = Path(folder, "ppo"), Path(folder, "tune")
        for command, out in ((["train", "ppo"], usual), (["tune"], tuned)):
            launch_seconds("-m", "fastrl", *command, "--env", env, "--seconds", str(SECONDS), "--quiet", "--out", out)
        before, after = (fastrl.evaluate(run, env, episodes=EPISODES, seed=10**6)["returns"] for run in (usual, tuned))
        trials = {leg["trial"] for leg in json.loads((tuned / "trials.json").read_bytes())["legs"]}
        winner = json.loads((tuned / "summary.json").read_bytes())["agent"]
    gains = [b - a for a, b in zip(before, after, strict=True)]
    gain = statistics.mean(gains), statistics.stdev(gains) / len(gains) ** 0.5
    return {"ppo": statistics.mean(before), "gain": gain, "winner": winner, "trials": len(trials)}


def rows(done):
    yield "Task", "`ppo`'s return", "What `tune` adds", "Winner", "Trials"
    for env, found in done:
        cells = f"{found['ppo']:,.4g}", describe_mean(*found["gain"]), f"`{found['winner']}`", found["trials"]
        yield env.rpartition(":")[2], *cells


TABLE = Table("tune", [*EXAMPLES, "Acrobot-v1", "MountainCar-v0"], compare, rows)
