"""Users' envs written as `CompiledEnv` classes. Each class costs a compilation, so the tests share a few."""

import copy
import importlib
import inspect
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import fastrl
from examples.inventory import Inventory
from fastrl import RunError, UsageError, make_envs, to_gymnasium
from fastrl.envs.compiler import program

ROOT = str(Path(fastrl.__file__).parents[1])
SCALE = 10


def brightness(value):
    return np.clip(SCALE * value, 0, 255)


class Paint(fastrl.CompiledEnv):
    """Each step paints a free cell in one of two colours, and pays that cell's price for the first colour."""

    parameters = {"side": 3, "prices": np.arange(9.0), "noise": 0.0}

    def configure(self):
        self.observation_space = spaces.Box(0, 255, (self.side + 1, self.side + 2, 2), np.uint8)
        self.action_space = spaces.MultiDiscrete([self.side**2, 2], start=[0, 1])
        self.max_episode_steps = 4
        self.state = {"item": (np.int8, self.side**2), "earned": np.float64, "shade": np.int64}

    def reset(self, rng):
        self.item, self.earned, self.shade = 0, 0.0, rng.integers(1, 20)

    def step(self, action, rng):
        assert not self.item[action[0]], "painted twice"
        self.item[action[0]] = action[1]
        reward = self.prices[action[0]] * (action[1] == 1) + rng.normal(0, self.noise)
        self.earned += reward
        return reward, False

    def observe(self, obs):
        for cell in range(len(self.item)):
            if self.item[cell]:
                obs[cell // self.side, cell % self.side, self.item[cell] - 1] = brightness(self.shade)

    def action_mask(self, mask):
        for cell in range(len(self.item)):
            mask[cell] = not self.item[cell]

    def render(self):
        return np.repeat(self.item.reshape(self.side, self.side, 1) * 60, 3, axis=2)


PAINT = {"action_mask": True, "info": ["earned", "shade"]}


def paint(env, cells=(8, 4, 0, 2)):
    """Paints the cells in the first colour, and returns copies of the steps."""
    env.reset()
    return [copy.deepcopy(env.step(torch.tensor([[cell, 0]] * env.num_envs))) for cell in cells]


def test_images_multi_discrete_actions_masks_and_info():
    first, *_, last = paint(env := make_envs(Paint, 3, **PAINT))
    assert first.obs.dtype == torch.uint8 and first.obs.shape == (3, 2, 4, 5)
    assert first.obs.nonzero()[:, 1:].tolist() == [[0, 2, 2]] * 3 and first.reward.tolist() == [8] * 3
    assert first.action_mask[0].tolist() == [True] * 8 + [False, True, True]
    assert last.done.all() and not last.terminated.any() and not last.obs.any() and last.action_mask.all()
    assert last.final_obs.count_nonzero() == 12 and last.final_action_mask.sum() == 3 * 7
    metrics = env.episodes.metrics()
    assert metrics["info/earned"] == metrics["return_mean"] == 14
    assert metrics["info/shade"] == pytest.approx(first.obs.sum().item() / 30)


def test_new_values_of_parameters_compile_nothing_and_are_ours_alone(monkeypatch):
    make_envs(Paint, **PAINT)
    monkeypatch.setattr(program, "_compile", None)
    prices = np.arange(20) * 2
    env = make_envs(Paint, 5, env_kwargs={"prices": prices, "noise": 0, "max_episode_steps": 2}, **PAINT)
    prices[:] = 0
    assert [(step.reward[0], step.done[0]) for step in paint(env, (8, 4))] == [(16, False), (8, True)]


def test_compiled_uncompiled_and_gymnasium_take_the_same_trajectory():
    options = {"seed": 7, "env_kwargs": {"noise": 1.0}} | PAINT
    compiled, plain = (paint(make_envs(Paint, 2, uncompiled=choice, **options)) for choice in (False, True))
    torch.testing.assert_close(compiled, plain)
    single = to_gymnasium(Paint, noise=1.0, uncompiled=True, render_mode="rgb_array")
    single.reset(seed=7)
    for cell, step in zip((8, 4, 0, 2), compiled, strict=True):
        obs, reward, terminated, truncated, info = single.step(np.array([cell, 1]))
        assert reward == step.reward[0] != step.reward[1] and (terminated, truncated) == (False, step.done[0])
    np.testing.assert_array_equal(obs.transpose(2, 0, 1), step.final_obs[0])
    assert info["action_mask"].tolist() == single.action_masks().tolist() == step.final_action_mask[0].tolist()
    assert info["earned"] == pytest.approx(sum(step.reward[0].item() for step in compiled), abs=1e-5)
    assert single.render()[..., 0].tolist() == [[60, 0, 60], [0, 60, 0], [0, 0, 60]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_to_gymnasium_passes_the_checker_and_its_copies_go_their_own_way():
    check_env(env := to_gymnasium(Inventory, holding_cost=2))
    env.reset(seed=1)
    twin = copy.deepcopy(env)
    assert [env.step(5)[1] for _ in range(20)] == [twin.step(5)[1] for _ in range(20)]


def test_the_inventory_example_costs_what_zipkin_found():
    env, cost = make_envs(Inventory, 2000), 0
    obs = env.reset()
    for period in range(250):
        step = env.step((25 - obs.sum(1)).clamp(0, 15).long())
        obs, cost = step.obs, cost - step.reward.mean().item() * (period >= 50) / 200
    assert cost == pytest.approx(5.20, abs=0.04)


@pytest.mark.parametrize(("agent", "options"), [("ppo", {"batch_steps": 64}), ("es", {"population": 8})])
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_needs_no_class(agent, options):
    options = options | PAINT | {"env_kwargs": {"noise": 0.5}, "net": "mlp", "eval_every": 64, "quiet": True}
    whole = fastrl.train(agent, Paint, steps=256, out="whole", **options)
    fastrl.train(agent, Paint, steps=100, out="parts", **options)
    parts = fastrl.resume("parts", steps=256, quiet=True)
    assert parts.summary["eval_info"] == whole.summary["eval_info"]
    torch.testing.assert_close(*(fastrl.load(run.path).actor.state_dict() for run in (whole, parts)), atol=0, rtol=0)


ENV_FILE = """
import numpy as np, fastrl
from gymnasium import spaces
from edited_helpers import OFFSET, scaled

class Shop(fastrl.CompiledEnv):
    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)
    def reset(self, rng): pass
    def step(self, action, rng): return scaled(3) + OFFSET, True
    def observe(self, obs): obs[0] = 1
"""


def test_an_edit_never_runs_from_a_stale_cache_and_no_edit_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited_shop.py").write_text(ENV_FILE)

    def reward(factor, offset):
        """Forgets all that a new process would not know."""
        Path("edited_helpers.py").write_text(f"OFFSET = {offset}\ndef scaled(x): return {factor} * x")
        monkeypatch.setattr(program, "_programs", {})
        for name in ("edited_shop", "edited_helpers"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        env = make_envs("edited_shop:Shop")
        assert env.reset().tolist() == [[0, 1]]
        (compiled,) = program._programs.values()
        return env.step([0]).reward.item(), bool(compiled.run.stats.cache_hits)

    assert [reward(*edit)[0] for edit in [(2, 0), (5, 0), (5, 1)]] == [6, 15, 16]
    assert reward(2, 0) == (6, True)


@pytest.mark.slow
def test_a_class_in_a_script_trains_resumes_and_is_found_again():
    script = inspect.getsource(sys.modules[Inventory.__module__]).partition("def main")[0]
    script += """
if __name__ == "__main__":
    import numba.core.caching
    def refuse(self): raise OSError("read-only")
    fastrl.train("es", Inventory, steps=1, population=2, eval_episodes=1, out="run", quiet=True)
    numba.core.caching._CacheLocator.ensure_cache_path = refuse
    assert fastrl.resume("run", steps=900, quiet=True).summary["updates"] == 2
    fastrl.to_gymnasium(Inventory, lead_time=2).reset()
"""
    Path("stock.py").write_text(script)
    subprocess.run([sys.executable, "stock.py"], check=True, env=os.environ | {"PYTHONPATH": ROOT})
    assert 'env = "stock:Inventory"' in Path("run/config.toml").read_text()


class Base(fastrl.CompiledEnv):
    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
    state = {"x": np.float64, "pair": (np.float64, 2), "count": np.int64}
    parameters = {"table": np.eye(2)}

    def reset(self, rng):
        self.count = 0

    def step(self, action, rng):
        return 0.0, False

    def observe(self, obs):
        obs[0] = self.x


def endless(n):
    return 1 if n == 0 else math.sin(endless(n + 1))  # here


class Unsupported(Base):
    def step(self, action, rng):
        return time.time(), False  # here


class Undeclared(Base):
    def reset(self, rng):
        self.cuont = 0  # here


class GlobalRandom(Base):
    def reset(self, rng):
        self.x = np.random.rand()  # here


class ChangesAParameter(Base):
    def reset(self, rng):
        self.table[0, 0] = 2  # here


class Rebinds(Base):
    def observe(self, obs):
        obs = self.pair  # noqa: F841  # here


class OutOfRange(Base):
    def step(self, action, rng):
        self.count += 1
        return self.pair[self.count], False  # here


class NanReward(Base):
    def step(self, action, rng):
        self.x = np.log(-1.0)
        return self.x, False  # here


class Recurses(Base):
    def step(self, action, rng):
        return endless(1), False


class MissingValue(Base):
    def observe(self, obs):
        obs[1] = math.nan  # here


class ReturnsInfo(Base):
    def step(self, action, rng):  # here
        return 0.0, False, {"x": self.x}


class OldGenerator(Base):
    def reset(self, rng):
        self.count = rng.randint(0, 3)  # here


class ReadsTable(Base):
    def reset(self, rng):
        self.x = self.rows[0][1]  # here


class Stuck(Base):
    def action_mask(self, mask):  # here
        mask[0] = mask[1] = False


@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [
        (Unsupported, UsageError, "numba cannot compile time.time"),
        (Undeclared, UsageError, "no attribute 'cuont'. Did you mean count"),
        (GlobalRandom, UsageError, "Draw from `rng`"),
        (ChangesAParameter, UsageError, "shared by all envs"),
        (Rebinds, UsageError, "Fill it in place"),
        (OutOfRange, RunError, "at step 2, raised IndexError: index 2"),
        (NanReward, RunError, "NaN or infinite reward. self.x is NaN after"),
        (Recurses, RunError, "RecursionError"),
        (Stuck, RunError, "no legal action"),
        (MissingValue, RunError, r"NaN or infinite observation, in obs\[1\]"),
        (ReturnsInfo, UsageError, "not 3 values.*--info reports numbers in `state`"),
        (OldGenerator, UsageError, "no attribute 'randint'. It has random, uniform, integers"),
    ],
)
def test_a_mistake_gives_a_short_message_with_its_line(kind, error, words):
    lines, first = inspect.getsourcelines(endless if kind is Recurses else kind)
    line = first + next(i for i, text in enumerate(lines) if text.rstrip().endswith("# here"))
    with pytest.raises(error, match=words) as caught:
        (env := make_envs(kind, 2, action_mask=kind is Stuck)).reset()
        for _ in range(2):
            env.step([0, 1])
    assert str(caught.value).startswith(f"{__file__}:{line}: ") and len(str(caught.value)) < 400 + 2 * len(__file__)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env_kwargs": {"tabel": 1}}, "Did you mean table"),
        ({"info": ["pair"]}, "not a single number.*x, count"),
        ({"action_mask": True}, r"action_mask\(self, mask\) is missing"),
        ({"backend": "envpool"}, "not on envpool"),
    ],
)
def test_a_request_that_the_class_cannot_meet_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        make_envs(Base, **options)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (np.array([["2024-01-01", 1.5]], object), "an array of Python objects. .* leave out any text or dates"),
        (np.array([("2024-01-01", 1.5)], "O,f8"), "an array of Python objects"),
        (type("DataFrame", (), {"to_numpy": None, "__module__": "pandas"})(), r"a DataFrame. .*to_numpy\(float\)"),
        ({0: (1.0, 2.0)}, "a dict. .* an attribute of its own"),
    ],
)
def test_a_table_that_is_not_numbers_is_refused_with_a_remedy(rows, words):
    with pytest.raises(UsageError, match=f"self.rows is {words}"):
        make_envs(type("Table", (ReadsTable,), {"rows": rows}))


def test_a_mask_under_its_gymnasium_name_is_not_ignored():
    class Ported(Base):
        def action_masks(self):
            return [True, False]

    with pytest.raises(UsageError, match=r"would not call action_masks. Write action_mask\(self, mask\)"):
        make_envs(Ported)
    assert not make_envs(Ported, action_mask=False, uncompiled=True).spec.masked
    assert not make_envs(type("Table", (Base,), {"action_masks": np.ones(2)}), uncompiled=True).spec.masked


def test_print_works_uncompiled(capsys):
    class Talks(Stuck):
        def reset(self, rng):
            print({"any": "Python"})

    make_envs(Talks, uncompiled=True, action_mask=False).reset()
    assert capsys.readouterr().out == "{'any': 'Python'}\n"


def test_small_linear_algebra_needs_no_scipy():
    class Linear(Base):
        def step(self, action, rng):
            self.pair[0], self.pair[1] = 3, 4
            return np.dot(self.table @ self.pair, self.pair) + np.linalg.norm(self.pair), False

    (env := make_envs(Linear, env_kwargs={"table": [[1, 2], [0, 1]]})).reset()
    assert env.step([0]).reward.item() == 11 * 3 + 4 * 4 + 5


@pytest.mark.slow
def test_an_env_with_a_recursive_helper_also_runs_in_a_second_process():
    script = """
import fastrl, gymnasium, numpy
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)
class Factorials(fastrl.CompiledEnv):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(5)
    state = {"x": numpy.float64}
    def reset(self, rng):
        self.x = 0.0
    def step(self, action, rng):
        return float(factorial(action)), True
    def observe(self, obs):
        obs[0] = self.x
env = fastrl.make_envs(Factorials, 2)
env.reset()
assert env.step([3, 4]).reward.tolist() == [6, 24]
"""
    Path("script.py").write_text(script)
    assert [subprocess.run([sys.executable, "script.py"]).returncode for _ in range(2)] == [0, 0]
