"""The Q agent as a whole: its schedules, its paths, its state, and what it learns."""

import contextlib
import copy
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import tensor

import fastrl
from fastrl.agents.dqn.presets import WIDE_ATARI
from tests.replay.test_storage import everything
from tests.toys import MODES, Counter, agent_of, play, run_until, torch_path, vector

IDLE = {"warmup_steps": 10**9, "n_step": 1}
GREEDY = {"epsilon_start": 0, "epsilon_end": 0}


class Corridor(fastrl.CompiledEnv):
    """Action 1 walks on to a prize, where nothing is legal. Of actions 0 and 2, one waits and one cheats for 10."""

    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Discrete(3)
    max_episode_steps = 6
    state: ClassVar = {"place": np.int64, "forbidden": np.int64, "cheated": np.int64}
    parameters: ClassVar = {"prize": 1.0, "unit": 1.0}

    def reset(self, rng):
        self.place, self.forbidden, self.cheated = 0, 2 * rng.integers(0, 2), 0

    def step(self, action, rng):
        cheats = action == self.forbidden
        self.cheated += cheats
        self.place += action == 1
        self.forbidden = 2 * rng.integers(0, 2)
        return 10.0 * cheats + self.prize * (self.place == 3), self.place == 3

    def observe(self, obs):
        obs[min(self.place, 2)] = self.unit

    def action_mask(self, mask):
        mask[self.forbidden] = False
        if self.place == 3:
            mask[:] = False


class Coin(Counter):
    """One step, in which action 1 pays 0 or 20 and action 0 pays 5."""

    def reset(self, **seeding):
        return super().reset(**seeding)[0] + 1, {}

    def step(self, action):
        return np.zeros(1, np.float32), 20.0 * self.np_random.integers(2) if action else 5.0, True, False, {}


BUSY = {"warmup_steps": 64, "num_envs": 8, "batch_size": 16, "replay_ratio": 5, "capacity": 200, "target_every": 50}
BUSY |= {"hidden": (8,), "epsilon_steps": 300, "beta_steps": 500, "lr_halving": 400, "lr": 1e-3, "normalize": True}
BUSY |= {"n_step_start": 4, "n_step": 2, "gamma_start": 0.5, "horizon_steps": 900, "scale_rewards": True}
VARIANTS = [
    {"replay": "uniform", "action_mask": True, "epsilon_waits": True},
    {"replay": "proportional", "heads": 3, "prior_scale": 2, "mask_probability": 0.5, "priority_clip": 0.5}
    | {"action_mask": False},
    {"replay": "rank", "entry": "td", "heads": 2, "separate": True, "prior_scale": 1, "action_mask": True},
    {"replay": "rank", "sort_every": 70, "dueling": False, "double": False, "action_mask": False},
]


def learned(agent):
    state = agent.state_dict()
    tables = {name: state["replay"][name] for name in ("storage", "columns")}
    return copy.deepcopy(tables | {name: state[name] for name in ("actor", "learner", "counts", "explorer")})


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.slow
def test_fused_iterations_equal_stepwise_ones(options):
    results = []
    for path in ("fused", "a call for each phase", "a call for each part"):
        with agent_of("dqn", Corridor, **BUSY, **options) as agent:
            agent.env.kernel = agent.env.kernel if path == "fused" else None
            agent._driver = None if path == "a call for each part" else agent._driver
            while agent.env.steps < 720:
                agent.advance(720)
            results.append(learned(agent))
    assert agent.updates > 150
    torch.testing.assert_close(results[0], results[1], atol=0, rtol=0)
    torch.testing.assert_close(results[0], results[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", VARIANTS[1:3])
def test_kernels_explore_and_store_as_torch_does(options):
    results = []
    for path in (contextlib.nullcontext(), torch_path()):
        with path, agent_of("dqn", Corridor, **BUSY | options | IDLE) as agent:
            results.append(learned(run_until(agent, 400)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("options", VARIANTS)
def test_a_restored_agent_goes_on_exactly(options):
    options = BUSY | options | {"env_kwargs": {"prize": 300.0}}
    with agent_of("dqn", Corridor, **options) as first, agent_of("dqn", Corridor, **options) as second:
        run_until(first, 600).actor.act(torch.eye(3))
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        torch.testing.assert_close(learned(run_until(second, 1200)), learned(run_until(first, 1200)), atol=0, rtol=0)
        assert second.actor.ties.uniform(3).equal(first.actor.ties.uniform(3))


def test_the_prior_is_stored_for_every_frame_also_where_a_resume_cuts_an_episode():
    options = {"backend": "envpool", "num_envs": 4, "warmup_steps": 40, "env_kwargs": {"max_episode_steps": 7}}
    with agent_of("bootdqn", "CartPole-v1", **options) as first, agent_of("bootdqn", "CartPole-v1", **options) as agent:
        agent.load_state_dict(run_until(first, 100).state_dict())
        batch, function = everything(run_until(agent, 200).replay.storage), agent.actor
        for slots, obs in ((batch.slot, batch.obs), (batch.next_slot, batch.next_obs)):
            torch.testing.assert_close(agent.replay.columns["prior"][slots], function.prior_q(function.encode(obs)))


@pytest.mark.parametrize("mode", MODES)
def test_no_reset_row_is_stored_and_a_timeout_bootstraps_from_its_last_observation(either_path, mode):
    with agent_of("dqn", vector(mode, {"truncate": True}), gamma=0.5, **IDLE) as agent:
        batch = run_until(agent, 6).replay.read(agent.replay.drawable())
    assert batch.obs[:, 0].tolist() == [0, 1, 2] * 2 and batch.next_obs[:, 0].tolist() == [1, 2, 3] * 2
    assert batch.discount.tolist() == [0.5] * 6


@pytest.mark.learns
@pytest.mark.parametrize("options", [{}, {"replay": "rank", "entry": "td"}, {"heads": 3, "prior_scale": 1}])
@pytest.mark.parametrize(("truncate", "values"), [(False, [3.5, 3, 2]), (True, None)])
def test_learns_the_true_values(truncate, values, options):
    options |= {"gamma": 0.5, "n_step": 1, "warmup_steps": 100, "target_every": 100, "epsilon_end": 1, "lr": 3e-3}
    options |= {"exploration_steps": 2000}
    with agent_of("dqn", lambda: Counter(3, truncate, 2.0), lr_halving=2000, scale_rewards=True, **options) as agent:
        q = run_until(agent, 6000).actor.q_values(torch.arange(4.0)[:, None])
    expected = 2 + 0.5 * q[1:].amax(-1, keepdim=True) if truncate else tensor(values)[:, None, None]
    torch.testing.assert_close(q[:3], expected.expand_as(q[:3]), atol=0.1, rtol=0)


class Offers(Coin):
    """One step, in which the actions pay `reward`, a quarter less, and nothing."""

    action_space = spaces.Discrete(3)

    def step(self, action):
        return np.zeros(1, np.float32), (self.reward, self.reward - 0.25, 0.0)[action], True, False, {}


@pytest.mark.learns
@pytest.mark.parametrize("quantiles", [0, 2])
def test_munchausen_widens_each_gap_by_at_most_nine_tenths(quantiles):
    options = {"warmup_steps": 100, "epsilon_end": 1, "lr": 1e-2, "lr_halving": 1000, "replay": "uniform"}
    options |= {"loss": "munchausen", "quantiles": quantiles, "hidden": (16,), "target_every": 64}
    with agent_of("dqn", lambda: Offers(reward=2), exploration_bonus=0, **options) as agent:
        q = run_until(agent, 4000).actor.q_values(torch.ones(1, 1))
    assert q.flatten().tolist() == pytest.approx([2, 1.75 - 0.9, -0.9], abs=0.1)


@pytest.mark.learns
@pytest.mark.slow
def test_the_parts_of_the_wide_atari_preset_learn_from_pictures():
    options = {name: value for name, value in WIDE_ATARI.items() if name != "default_steps"}
    options |= {"hidden": (64,), "num_envs": 16, "batch_size": 32, "replay_ratio": 2, "lr": 1e-3, "target_every": 128}
    options |= {"capacity": 4000, "warmup_steps": 256, "epsilon_steps": 1000, "eval_every": 512, "report_every": 512}
    options |= {"env_kwargs": {"size": 7}, "eval_episodes": 100, "precision": "float32", "threads": 1, "quiet": True}
    assert fastrl.train("dqn", "Fruit-v0", target_return=0.9, steps=12_000, **options).summary["reached_target"]


@pytest.mark.learns
def test_quantiles_learn_the_spread_of_the_return():
    options = {
        "quantiles": 4,
        "warmup_steps": 100,
        "epsilon_end": 1,
        "lr": 2e-2,
        "lr_halving": 1000,
        "replay": "uniform",
    }
    with agent_of("dqn", Coin, scale_rewards=False, exploration_bonus=0, **options) as agent:
        function = run_until(agent, 4000).actor
    quantiles = function.quantiles(function.online(function.encode(torch.ones(1, 1))))[0, 0]
    assert quantiles[:, 0].tolist() == pytest.approx([5] * 4, abs=0.3)
    assert quantiles[:, 1].tolist() == pytest.approx([0, 0.6, 19.4, 20], abs=1.5)
    assert function.act(torch.ones(1, 1)).item() == 1


@pytest.mark.learns
@pytest.mark.parametrize(("name", "options"), [("dqn", {}), ("dqn", {"quantiles": 3}), ("bootdqn", {})])
def test_an_illegal_action_is_never_taken_or_bootstrapped_from(name, options):
    options |= {"action_mask": True, "gamma": 0.5, "n_step": 1, "warmup_steps": 200, "target_every": 100}
    options |= {"exploration_steps": 2000}
    with agent_of(name, Corridor, epsilon_end=0.5, epsilon_steps=1000, lr_halving=2000, **options) as agent:
        function, batch = run_until(agent, 5000).actor, everything(agent.replay.storage)
    obs, mask = torch.eye(3), tensor([[True, True, False]]).repeat(3, 1)
    assert batch.reward.max() == 1 and batch.action.unique().tolist() == [0, 1, 2]
    assert function.value(obs, mask).tolist() == pytest.approx([0.25, 0.5, 1], abs=0.05)
    assert function.act(obs, mask).tolist() == [1] * 3
    for choose in (function.act, lambda *both: function.decide(obs, None, both[1])[0]):
        assert choose(obs, ~mask).tolist() == [2] * 3
    assert function.sample(obs, ~mask, agent.ties).tolist() == [2] * 3


def test_periods_and_ratios_count_steps_whatever_the_number_of_envs():
    options = {"num_envs": 8, "target_every": 501, "warmup_steps": 80, "batch_size": 32, "replay_ratio": 4, "n_step": 1}
    with agent_of("dqn", "CartPole-v1", epsilon_start=1, epsilon_end=0, epsilon_steps=20_160, **options) as agent:
        targets = {run_until(agent, steps).learner.target.params.sum().item() for steps in range(8, 10_081, 8)}
    assert len(targets) == 21 and agent.updates == agent.learner.optimizer.steps == 1250 and agent.epsilon == 0.5


def test_beta_and_the_horizon_follow_their_schedules():
    options = BUSY | {"replay": "proportional", "alpha": 1, "lr": 0, "beta_start": 0, "gamma": 0.875}
    with agent_of("dqn", "CartPole-v1", **options | {"beta_steps": 2000, "horizon_steps": 500}) as agent:
        early = run_until(agent, 200).replay.batch.discount.max().item()
        batch = run_until(agent, 1000).replay.batch
        assert early == pytest.approx((1 - 0.5 * 0.25 ** (64 / 500)) ** 4) and batch.discount.max() == 0.875**2
        agent.replay.sampler.update(slots := agent.replay.drawable(), 1 + 3 * (slots % 2))
        agent.update_again()
    assert batch.weight.unique().tolist() == pytest.approx([0.5, 1])


def test_epsilon_waits_for_a_reward():
    options = {"epsilon_waits": True, "epsilon_steps": 100, "epsilon_end": 0, "action_mask": True, "warmup_steps": 200}
    for prize, bonus, epsilon in ((0.0, 0, 1), (0.0, 0.3, 0.5), (1.0, 0, 0)):  # with a bonus, half of the envs wait
        with agent_of("dqn", Corridor, env_kwargs={"prize": prize}, exploration_bonus=bonus, **options) as agent:
            assert run_until(agent, 1000).epsilon == epsilon


def test_epsilon_waits_while_every_step_pays_the_same_and_only_time_ends_an_episode():
    options = {
        "epsilon_waits": True,
        "epsilon_steps": 100,
        "epsilon_end": 0,
        "warmup_steps": 200,
        "exploration_bonus": 0,
    }
    for truncate, epsilon in ((True, 1), (False, 0)):
        with agent_of("dqn", lambda: Counter(3, truncate, -1.0), **options) as agent:  # noqa: B023
            assert run_until(agent, 1000).epsilon == epsilon


@pytest.mark.learns
def test_only_held_random_actions_get_the_mountain_car_to_its_goal():
    for hold in (1, 32):
        with agent_of("dqn", "MountainCar-v0", epsilon_hold=hold, epsilon_end=1, capacity=50_000, **IDLE) as agent:
            assert run_until(agent, 40_000).replay.storage.terminated.any() == (hold > 1)


def test_a_random_action_is_held_with_a_rising_chance_in_every_other_env(either_path):
    options = {"epsilon_hold": 3, "epsilon_end": 1, "num_envs": 2000}
    with agent_of("dqn", "CartPole-v1", **options, **IDLE) as agent:
        steps = torch.stack([run_until(agent, 2000 * n).explorer.held[1].clone() for n in (1, 2, 3, 4)])
    longest = steps[:, ::2] == torch.arange(1, 5)[:, None]
    assert longest.float().mean(1).tolist() == pytest.approx([1, 1 / 2, 1 / 3, 0], abs=0.04)
    assert (steps[:, 1::2] == 1).all()


def test_the_target_starts_equal_and_the_prior_never_moves():
    with agent_of("bootdqn", "CartPole-v1", warmup_steps=100, target_every=10**6) as agent:
        start, prior = agent.actor.online.params.clone(), agent.actor.prior.params.clone()
        run_until(agent, 500)
        assert agent.learner.target.params.equal(start) and not agent.actor.online.params.equal(start)
        assert agent.actor.prior.params.equal(prior) and not prior.equal(start)
    with agent_of("bootdqn", "CartPole-v1", prior_scale=0) as agent:
        assert agent.actor.prior is None


def test_a_warm_start_keeps_the_encoder_and_the_reward_unit_and_copies_the_target():
    options = BUSY | {"action_mask": True, "target_every": 10**6}
    with agent_of("dqn", Corridor, env_kwargs={"prize": 64.0, "unit": 1000.0}, **options) as old:
        saved = run_until(old, 200).actor.state_dict()
    with agent_of("dqn", Corridor, **options) as agent:
        agent.start_from(saved)
        now = run_until(agent, 200).actor.state_dict()
    torch.testing.assert_close(agent.learner.target.state_dict(), saved["online"])
    torch.testing.assert_close(now | {"online": 0}, saved | {"online": 0})
    assert now["reward_scale"] < 1


def test_each_env_follows_one_head_for_an_episode_and_masks_are_bernoulli():
    with agent_of(
        "bootdqn", "Fruit-v0", net="mlp", heads=5, num_envs=64, mask_probability=0.25, **IDLE | GREEDY
    ) as agent:
        heads = []
        for _ in range(16):
            heads.append(agent.explorer.heads.clone())
            agent.iterate()
        batch, heads = everything(agent.replay.storage), torch.stack(heads)
    assert (heads[:8] == heads[0]).all() and (heads[8:] == heads[8]).all() and (heads[0] != heads[8]).sum() > 35
    assert agent.actor.q_values(batch.obs)[batch.slot, heads.ravel()].argmax(-1).equal(batch.action)
    assert agent.replay.columns["head_mask"][batch.slot].float().mean() == pytest.approx(0.25, abs=0.02)


def test_rewards_are_clipped_for_learning_only_and_enter_at_their_clipped_td_error():
    options = {"clip_rewards": True, "entry": "td", "alpha": 1, "priority_clip": 0.9, "replay": "proportional"}
    with agent_of("dqn", lambda: Counter(reward=7.0), num_envs=2, **options, **IDLE) as agent:
        batch = everything(run_until(agent, 12).replay.storage)
    assert (batch.reward == 1).all() and agent.metrics()["return_mean"] == 21
    np.testing.assert_allclose(
        agent.replay.sampler.priorities[batch.slot], agent.learner.errors(batch).clamp(max=0.9), atol=1e-5
    )


def test_stepping_envs_beside_the_update_changes_no_result():
    weights = []
    for threads in (1, 2):
        with agent_of("dqn", "CartPole-v1", backend="envpool", threads=threads, warmup_steps=200) as agent:
            weights.append(run_until(agent, 1000).actor.online.params)
        assert agent.overlap == (threads == 2)
    assert weights[0].equal(weights[1])


@pytest.mark.parametrize("replay", ["uniform", "rank"])
def test_divergence_stops_the_run(replay):
    with pytest.raises(fastrl.Diverged, match="finite"):
        fastrl.train("dqn", "CartPole-v1", lr=1e30, replay=replay, steps=5000, eval_every=0, quiet=True)


@pytest.mark.learns
@pytest.mark.slow
@pytest.mark.parametrize("options", [{"preset": "classic"}, {"quantiles": 0}, {}])
def test_atari_networks_reduce_their_error_on_a_batch(options):
    small = {"capacity": 500, "num_envs": 1, "entry": "max", "lr": 2e-5}
    with agent_of("dqn", "Pong-v5", **options, **small, **IDLE) as agent:
        batch = everything(run_until(agent, 16).replay.storage)
        seen = [(agent.learner.update(batch).mean(), float(agent.learner.loss)) for _ in range(12)]
    errors, losses = zip(*seen, strict=True)
    assert min(losses[6:]) < 0.8 * losses[0] and ("preset" not in options or agent.actor.online.size == 3_293_863)
    if not agent.options.quantiles:  # the error of their mean may rise while they draw together
        assert min(errors[6:]) < 0.8 * errors[0]


@pytest.mark.learns
def test_bootdqn_learns_fruit():
    run = fastrl.train("bootdqn", "Fruit-v0", target_return=0.95, steps=20_000, quiet=True)
    assert run.summary["reached_target"]
    assert play(fastrl.load(run.path), gymnasium.make("fastrl/Fruit-v0"), 100) > 0.85


@pytest.mark.learns
@pytest.mark.parametrize(
    ("backend", "replay"), [("envpool", "rank"), ("native", "proportional"), ("native", "uniform")]
)
def test_dqn_learns_cartpole(backend, replay):
    run = fastrl.train(
        "dqn", "CartPole-v1", backend=backend, replay=replay, target_return=475, steps=300_000, quiet=True
    )
    assert run.summary["reached_target"]
    assert play(fastrl.load(run.path), gymnasium.make("CartPole-v1"), 5) > 400


@pytest.mark.learns
def test_priors_explore_a_deep_sea_where_epsilon_does_not():
    options = {"env_kwargs": {"size": 14}, "target_return": 0.98, "steps": 40_000, "quiet": True}
    assert fastrl.train("bootdqn", "DeepSea-v0", exploration_bonus=0, **options).summary["reached_target"]
    assert not fastrl.train("dqn", "DeepSea-v0", exploration_bonus=0, **options).summary["reached_target"]
