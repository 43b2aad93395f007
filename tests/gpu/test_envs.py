"""Compiled envs on a GPU: the CPU's steps, the CPU's errors, and a named line where they cannot go."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import fastrl
from fastrl import RunError
from fastrl.cuda import ptx
from fastrl.cuda.launch import FAULTS
from fastrl.envs.card import CardEnv
from fastrl.envs.episodes import EpisodeLog
from fastrl.perf import profile
from fastrl.runs import archive
from fastrl.runs.build import build
from fastrl.runs.config import resolve
from tests.envs import fuzz
from tests.gpu import envs
from tests.gpu.common import CASES, EVERY_ENV, make, on_host, trained_state


def line_of(words, after=""):
    """Returns the pattern of a place in envs.py: the first line with some words, after the one that holds `after`."""
    text = Path(envs.__file__).read_text()
    return f"envs.py:{text[: text.index(words, text.index(after))].count(chr(10)) + 1}:"


def random_actions(env):
    spec, count = env.spec, env.num_envs
    if not spec.action_groups:
        return 1.5 * torch.randn(count, spec.action_width)
    scores = torch.rand(count, spec.action_size) + (0 if env.action_mask is None else env.action_mask)
    actions = torch.stack([group.argmax(1) for group in scores.split(spec.action_groups, 1)], 1)
    return actions[:, 0] if spec.discrete else actions


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EVERY_ENV)
def test_an_env_steps_as_on_the_cpu(gpu, name):
    env, options = EVERY_ENV[name]
    on_card, on_cpu = (fastrl.make_envs(env, 70, device=device, **options) for device in ("cuda", "cpu"))
    assert isinstance(on_card, CardEnv)
    torch.testing.assert_close(on_card.reset().cpu(), on_cpu.reset())
    for _ in range(40):
        actions = random_actions(on_cpu)
        torch.testing.assert_close(on_host(on_card.step(actions.cuda())), on_cpu.step(actions))
    rows, actions = torch.tensor([3, 69]), random_actions(on_cpu)[[3, 69]]
    torch.testing.assert_close(on_host(on_card.step_rows(actions.cuda(), rows.cuda())), on_cpu.step_rows(actions, rows))
    assert on_card.episodes.metrics() == pytest.approx(on_cpu.episodes.metrics(), nan_ok=True, rel=1e-5)


def test_envs_do_not_share_the_copy_that_an_overlapping_assignment_makes(gpu):
    on_card, on_cpu = (fastrl.make_envs(envs.Conveyor, 4096, device=device) for device in ("cuda", "cpu"))
    on_card.reset(), on_cpu.reset()
    for actions in torch.zeros(4, 4096, dtype=torch.int64):
        torch.testing.assert_close(on_host(on_card.step(actions.cuda())), on_cpu.step(actions))


@pytest.mark.parametrize("count", [1, 5, 130, 3000])
def test_the_log_is_the_cpus_however_seldom_it_is_read(gpu, count):
    logs = [EpisodeLog(count, torch.device(device)) for device in ("cuda", "cpu")]
    for step in range(400):
        reward, done = torch.randint(9, (count,)).float(), torch.rand(count) < (0.9 if count < 9 else 0.02)
        logs[0].record(reward.cuda(), done.cuda())
        logs[1].record(reward, done)
        if step in (0, 3, 4, 30, 399):
            torch.testing.assert_close(on_host(logs[0].state_dict()), logs[1].state_dict())


def test_a_bad_action_is_refused_at_once(gpu):
    env = fastrl.make_envs("CartPole-v1", 100, device="cuda")
    env.reset()
    with pytest.raises(RunError, match=r"Env 77 of CartPole-v1, at step 0, was given action \[2.\]"):
        env.step((2 * (torch.arange(100) >= 77)).cuda())
    with pytest.raises(RunError, match=r"takes actions of shape \(100,\), not \(3,\)"):
        env.step(torch.zeros(3).cuda())
    env.reset()
    assert env.step(torch.zeros(100).cuda()).reward.sum() == 100


@pytest.mark.parametrize(
    ("agent", "env"),
    [*itertools.product(["dqn", "trpo", "ppo"], [envs.OutOfBounds, envs.NotANumber]), ("sac", envs.Steered)],
)
def test_a_fault_in_the_middle_of_a_graph_gives_the_cpus_message_and_saves_the_cpus_run(gpu, agent, env):
    options = CASES[agent][2] | {"env_kwargs": {}, "report_every": 10**6, "eval_every": 0, "averaging": 0}
    options |= {"precision": "float32", "steps": 400, "quiet": True}
    messages, saved = [], []
    for device in ("cuda", "cpu"):
        with pytest.raises(RunError, match=line_of("# the fault", f"class {env.__name__}")) as caught:
            fastrl.train(agent, env, device=device, out=device, **options)
        messages.append(str(caught.value))
        if (file := Path(device, "checkpoint.safetensors")).exists():
            state = archive.load(file, "checkpoint")["agent"]
            saved.append((state["actor"], state["updates"], state["env"]["steps"]))
    assert messages[0] == messages[1] and (not gpu or gpu.replays > 2)
    if saved or env is not envs.NotANumber:
        torch.testing.assert_close(*saved, atol=1e-3, rtol=1e-3 if gpu else 1e-2)
        assert fastrl.resume("cuda", env=env, env_kwargs={"after": 999}, quiet=True).summary["env_steps"] >= 400


@pytest.mark.parametrize("after", [3, 21])
def test_a_fault_in_a_generation_or_in_an_evaluation_names_its_line(gpu, after):
    options = {"device": "cuda", "triton": False, "quiet": True, "population": 8, "steps": 300}
    with pytest.raises(RunError, match=line_of("# the fault")):
        fastrl.train("es", envs.OutOfBounds, env_kwargs={"after": after}, eval_every=0, **options)
    with pytest.raises(RunError, match=line_of("# the fault")):
        evaluation = {"eval_env": envs.OutOfBounds, "eval_env_kwargs": {"after": after}, "eval_every": 1}
        fastrl.train("es", envs.Plain, **evaluation, **options)


def test_a_profile_reports_a_fault_instead_of_a_rate(gpu):
    options = CASES["ppo"][2] | {"env_kwargs": {"after": 21}, "device": "cuda", "triton": False}
    with pytest.raises(RunError, match=line_of("# the fault")):
        profile.run(resolve("ppo", options | {"env": envs.OutOfBounds}), steps=400, trace=None)


def test_a_fault_that_nobody_read_ends_with_its_run(gpu):
    options = CASES["ppo"][2] | {"env_kwargs": {"after": 3}, "device": "cuda", "triton": False}
    with build(resolve("ppo", options | {"env": envs.OutOfBounds})) as (_, agent):
        for _ in range(3):
            agent.iterate()
        assert FAULTS.flags[0].tolist() != [0]
    assert [flag.tolist() for flag in FAULTS.flags] == [[0], [0]]


def test_an_env_that_runs_out_of_room_for_its_temporaries_says_so(gpu):
    env = fastrl.make_envs(envs.Greedy, 2, device="cuda")
    env.reset()
    with pytest.raises(RunError, match=r"temporary arrays may need over the [\d,]+ bytes"):
        env.step(torch.zeros(2).cuda())


@pytest.mark.parametrize("env", [envs.Recursive, envs.Printing, envs.Counting, envs.Tabled])
def test_an_env_that_cannot_go_steps_on_the_host_and_its_line_is_named(gpu, env):
    first = "def factorial" if env is envs.Recursive else f"class {env.__name__}"
    reason = re.search(f"{first}.*?# the obstacle: ([a-z ]+)", Path(envs.__file__).read_text(), re.S)[1]
    with pytest.warns(UserWarning, match=f"{line_of('# the obstacle', first)} .* steps on the host, as .*{reason}"):
        agent = make(("ppo", env, CASES["ppo"][2]), "cuda")
    assert not isinstance(agent.env, CardEnv) and trained_state(agent, 1)


def test_without_triton_an_env_with_a_sine_stays_on_the_host(gpu, monkeypatch):
    monkeypatch.setattr(ptx, "libdevice", lambda: None)
    with pytest.warns(UserWarning, match=r"pendulum.py:\d+: .*Triton, which is not installed"):
        assert not isinstance(fastrl.make_envs("Pendulum-v1", device="cuda"), CardEnv)
    assert isinstance(fastrl.make_envs("Fruit-v0", device="cuda"), CardEnv)


@pytest.mark.filterwarnings("ignore")
def test_written_programs_give_pythons_result_on_the_card(gpu):
    with fuzz.without_lines_or_cache():
        refusals = [fuzz.compare(body, starts=2, device="cuda") for body in fuzz.written(4, 2)]
    assert [] in refusals
