"""What `sac` scores at its defaults after 100,000 steps, beside published scores."""

from statistics import mean

from benchmarks.common import grouped, summary
from benchmarks.tables import Table

STEPS = 100_000
# Plain SAC's and SimbaV2's, from the authors of the latter.
CONTROL = {
    "AcrobotSwingup-v1": (45, 89),
    "CheetahRun-v1": (178, 642),
    "FingerTurnHard-v1": (165, 386),
    "FishSwim-v1": (80, 438),
    "QuadrupedWalk-v1": (114, 804),
    "WalkerRun-v1": (111, 680),
}
MUJOCO = {"HalfCheetah-v5": (4914,), "Hopper-v5": (1054,), "Walker2d-v5": (399,)}  # Stable-Baselines3's SAC


def final_return(job):
    env, seed = job
    return summary("sac", env, seed=seed, steps=STEPS, eval_every=0, threads=1)["eval_return"]


def rows(done):
    yield "Task", "`sac`", "Seeds", "Published SAC", "SimbaV2"
    for env, returns in grouped(done, lambda job: job[0]).items():
        published = [f"{score:,}" for score in (CONTROL | MUJOCO)[env]]
        yield env, f"**{mean(returns):,.0f}**", "; ".join(f"{x:,.0f}" for x in returns), *[*published, ""][:2]


_JOBS = [(env, 0) for env in CONTROL] + [(env, seed) for env in MUJOCO for seed in range(3)]
TABLE = Table("sac", _JOBS, final_return, rows, parallel=True)
