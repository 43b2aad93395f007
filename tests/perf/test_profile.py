import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from fastrl.cli import main
from fastrl.kernels.team import Team
from fastrl.perf import advice, ceilings, profile
from fastrl.runs import slow_env
from fastrl.runs.config import resolve
from tests.toys import Counter


@pytest.fixture(autouse=True)
def _brief_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "_SECONDS", 0.001)


def test_the_ceiling_counts_the_arithmetic_that_its_own_products_do(monkeypatch):
    square, calls = ceilings._square, []
    monkeypatch.setattr(ceilings, "_square", lambda *arguments: (square(*arguments), calls.append(arguments)))
    flops = ceilings._own_products(Team(1))()
    ((_, products, _, out, _),) = calls
    assert flops == 2 * products * out.sum(dtype=float) > 0  # each multiply-add of ones adds 1 to the result


def test_a_gpu_is_drained_before_its_phase_is_charged(monkeypatch):
    clock = {"now": 0.0, "queued": 0.0}
    monkeypatch.setattr(profile.time, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: clock.update(now=clock["now"] + clock["queued"], queued=0))
    timer = profile.Timer()
    timer.device = torch.device("cuda")
    timer.restart()
    for name, queued in (("learn", 5), ("env", 1), ("learn", 2), ("loop", 0)):
        timer.enter(name)
        clock["queued"] = queued
    assert timer.seconds == {"loop": 0, "learn": 7, "env": 1}


@pytest.mark.parametrize(
    ("words", "phases"),
    [
        ("dqn --env CartPole-v1", {"env", "act", "store", "sample", "learn", "priorities"}),
        ("trpo --env Pendulum-v1", {"env", "act", "store", "advantages", "natural gradient", "line search", "critic"}),
        ("es --env CartPole-v1", {"noise", "episodes", "gradient", "learn"}),
        ("es --env CartPole-v1 --backend envpool", {"noise", "env", "act", "learn"}),
    ],
)
def test_phases_ceilings_and_trace(capsys, words, phases):
    main(f"profile {words} --steps 500 --json --trace trace.json".split())
    report = json.loads(capsys.readouterr().out)
    assert phases <= report["phases"].keys() and report["env_steps"] >= 500
    assert report["coverage"] == pytest.approx(sum(phase["share"] for phase in report["phases"].values()))
    assert report["bottleneck"] == max(report["phases"], key=lambda name: report["phases"][name]["seconds"])
    assert sum(phase["ceiling"] is not None for phase in report["phases"].values()) >= 3
    traced = phases & {event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert traced == phases if "envpool" in words else traced  # a kernel that fuses several phases is one span
    assert not Path("runs").exists()


def test_the_table_names_the_bottleneck(capsys):
    main("profile bootdqn --env Fruit-v0 --steps 64".split())
    assert "Bottleneck: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "share", "step_seconds", "remedy"),
    [
        ({"env": Counter}, 0.9, 1e-3, "--subprocesses would pay"),
        ({"env": Counter}, 0.9, 2e-5, "fastrl.CompiledEnv would gain up to 10x, and a vector env"),
        ({"env": Counter, "subprocesses": True}, 0.9, 2e-5, "too quick to pay for pipes"),
        ({"env": "CartPole-v1"}, 0.9, 1e-7, "compiled already"),
        ({"env": Counter}, 0.3, 1e-3, None),
    ],
)
def test_where_the_env_dominates_the_remedy_that_would_pay_is_named(monkeypatch, options, share, step_seconds, remedy):
    monkeypatch.setattr(slow_env.machine, "usable_cpus", lambda: 4)
    text = advice.on_env(resolve("ppo", options), share, step_seconds, num_envs=8)
    assert remedy in text and text.startswith("The env dominates, with 90%") if remedy else text is None


class Wasteful(fastrl.CompiledEnv):
    observation_space, action_space, max_episode_steps = spaces.Box(-1, 1, (1,)), spaces.Discrete(2), 50
    state = {"x": (np.float64, 3)}

    def reset(self, rng):
        self.x[:] = np.ones(3)

    def step(self, action, rng):
        for _ in range(2):
            self.x[0] = np.zeros(3)[action]
        return 0.0, False

    def observe(self, obs):
        obs[0] = self.x[1]

    def action_mask(self, mask):
        mask[0] = False


@pytest.mark.slow
def test_a_compiled_envs_methods_are_timed_and_its_allocations_named():
    inside = profile.run(resolve("ppo", {"env": Wasteful, "threads": 1}), 1, None)["inside_env"]
    assert list(inside["methods"]) == ["step", "observe", "reset", "action_mask"]
    assert sum(method["share"] for method in inside["methods"].values()) == pytest.approx(1)
    assert [(x["text"], x["per_step"]) for x in inside["allocations"]] == [("self.x[0] = np.zeros(3)[action]", 2)]
