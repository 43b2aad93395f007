import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import fastrl
from examples.signpost import Signpost
from fastrl.cli import main
from fastrl.errors import UsageError
from tests.toys import MODES, Chain, Noise, agent_of, evolve, play, same_policy, torch_path, vector

pytestmark = pytest.mark.slow  # the kernels of a memory take 20 s to compile

SMALL = {"memory": True, "memory_size": 8, "hidden": (8,), "threads": 1}
PPO = SMALL | {"num_envs": 2, "batch_steps": 20, "minibatch": 10, "sequence_length": 4, "epochs": 1}
NEAR = {"env_kwargs": {"distance": 3}, "quiet": True}


def replayed(model, episode):
    """The outputs of a network at each of an episode's observations, one step at a time in torch."""
    state, outputs = torch.zeros(1, model.module.memory), []
    for obs in episode:
        out, state = model.module(obs[None], state)
        outputs.append(out[0].detach())
    return torch.stack(outputs)


def _counters(mode):
    return vector(mode, {"length": 7, "truncate": True}, {"length": 3})


@pytest.mark.parametrize("env", [*map(_counters, MODES), Signpost], ids=[*map(str, MODES), "compiled"])
def test_both_memories_follow_each_episode_across_batches_and_into_its_timeout(env, either_path):
    compiled = {"env_kwargs": {"distance": 9}, "episode_cap": 7} if env is Signpost else {}
    with agent_of("ppo", env, **PPO, **compiled, normalize=False, stagger=False, gae_lambda=0, gamma=0.5) as agent:
        policy, critic, rollout = agent.actor.model, agent.actor.critic.model, agent.rollout
        for model in (policy, critic):
            model.params.normal_(std=0.3)
        episodes, timeouts = [[], []], 0
        for _ in range(3):
            agent.collect()
            batch, values, _, usable = agent.batch()
            expected, errors = [], []
            for t, row in np.ndindex(rollout.done.shape):
                if rollout.valid is not None and not rollout.valid[t, row]:
                    continue
                episodes[row].append(rollout.obs[t, row].clone())
                torch.testing.assert_close(rollout.outputs[t, row], replayed(policy, episodes[row])[-1])
                following = rollout.final_obs[t, row] if rollout.done[t, row] else rollout.obs[t + 1, row]
                value, next_value = replayed(critic, [*episodes[row], following])[-2:, 0]
                discount = 0.5 * ~rollout.terminated[t, row]
                expected.append(value)
                errors.append((rollout.reward[t, row] + discount * next_value - value, 1 - discount))
                if rollout.done[t, row]:
                    episodes[row], timeouts = [], timeouts + bool(discount)
            torch.testing.assert_close(values, torch.stack(expected))
            error, leak = torch.tensor(errors).T
            torch.testing.assert_close(batch.advantage, error - leak * error.sum() / leak.sum(), atol=1e-5, rtol=0)

            # An update sees what the policy did, in sequences that are cut anywhere.
            agent.chain.arrange(rollout, usable)
            order, sequences = agent.sgd.shuffled(batch.inputs)
            assert set(order.tolist()) == set(range(len(values)))
            torch.testing.assert_close(policy.forward(sequences), batch.outputs[order])
            order, sequences = agent.critic_trainer.sgd.shuffled(batch.inputs)
            torch.testing.assert_close(critic.forward(sequences)[:, 0], values[order])
        assert timeouts >= 3


@pytest.mark.parametrize("env", ["Pendulum-v1", _counters(MODES[0])])
def test_an_update_in_the_kernels_equals_one_in_torch(env):
    def updated():
        with agent_of("ppo", env, **PPO | {"epochs": 2}, exploration_bonus=0) as agent:
            for _ in range(2):
                agent.iterate()
        return agent.actor.model.params, agent.actor.critic.model.params

    fast = updated()
    with torch_path():
        torch.testing.assert_close(fast, updated(), atol=2e-5, rtol=0)


def test_an_env_that_is_restarted_early_starts_with_a_blank_memory():
    with agent_of("ppo", Signpost, **PPO | {"num_envs": 8, "batch_steps": 32}, episode_cap=40) as agent:
        restarts = 0
        for _ in range(6):
            agent.iterate()
            first = agent.rollout.obs[0, :, 0] != 0
            restarts += int(first.sum()) * (not first.all())
            for state in agent.rollout.states:
                assert (state[0] == 0).all(1).tolist() == first.tolist()
        assert restarts


@pytest.mark.parametrize("options", [{"agent": "ppo"} | PPO, {"agent": "es", "population": 4} | SMALL])
def test_a_resumed_run_equals_an_unbroken_one(options):
    train = functools.partial(fastrl.train, env=Signpost, env_kwargs={"distance": 12}, quiet=True, **options)
    train(steps=400, out="whole")
    fastrl.resume(train(steps=140, out="broken").path, steps=400)
    assert same_policy("whole", "broken")


def test_one_env_is_enough_and_threads_change_no_bit():
    for threads in (1, 2):
        options = {"num_envs": 1, "batch_steps": 1024, "minibatch": 1024, "epochs": 1, "threads": threads}
        fastrl.train("ppo", Signpost, memory=True, steps=2048, out=f"on {threads}", **options, **NEAR)
    assert same_policy("on 1", "on 2")


def test_a_loaded_policy_carries_each_envs_memory_until_it_is_reset():
    policy = fastrl.load(fastrl.train("ppo", Signpost, steps=200, **PPO, **NEAR))
    actor, obs = policy.actor, torch.randn(5, 3, 3)
    expected = [replayed(actor.model, actor.encode(obs[:, row])).softmax(1) for row in range(3)]
    values = [actor.critic.values(replayed(actor.critic.model, actor.encode(obs[:, row]))) for row in range(3)]
    for t in range(4):
        for _ in range(2):  # asking changes nothing
            np.testing.assert_allclose(policy.probabilities(obs[t]), torch.stack(expected)[:, t], atol=1e-6)
            np.testing.assert_allclose(policy.value(obs[t]), torch.stack(values)[:, t], atol=1e-6)
        policy.act(obs[t], deterministic=t % 2 == 0)
    policy.reset([False, True, False])
    fresh = replayed(actor.model, actor.encode(obs[4:, 1])).softmax(1)[0]
    np.testing.assert_allclose(policy.probabilities(obs[4]), [expected[0][4], fresh, expected[2][4]], atol=1e-6)
    with pytest.raises(UsageError, match="remembers 3 envs but got 1"):
        policy.act(obs[0, 0])
    policy.reset()
    policy.act(obs[0, 0])
    np.testing.assert_allclose(policy.probabilities(obs[1, 0]), expected[0][1], atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"rank": 2}, {"net": "linear"}, {"backend": "gymnasium"}])
def test_the_kernels_of_es_play_as_torch_does(options):
    settings = SMALL | {"population": 6, "env_kwargs": {"max_episode_steps": 30}, "activation": "tanh"} | options
    fast = evolve("Pendulum-v1", 2, **settings)
    with torch_path():
        plain = evolve("Pendulum-v1", 2, **settings)
    torch.testing.assert_close(fast.results.returns, plain.results.returns, rtol=1e-3, atol=0)


_NUMBERS, _PICTURE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (12, 12, 3), np.uint8)
_TASKS = {
    "masks": (Chain, {"env_kwargs": {"max_episode_steps": 6}}),
    "box": (functools.partial(Noise, _NUMBERS, spaces.Box(-1, 1, (2,))), {}),
    "multi-discrete": (functools.partial(Noise, _NUMBERS, spaces.MultiDiscrete([2, 3])), {}),
    "image": (functools.partial(Noise, spaces.Box(0, 255, (24, 24, 3), np.uint8), spaces.Discrete(2)), {}),
    "dict": (functools.partial(Noise, spaces.Dict(a=_PICTURE, b=spaces.Discrete(3)), spaces.Discrete(2)), {}),
    "own-net": ("CartPole-v1", {"net": lambda shape, outputs: nn.Linear(shape[0], outputs)}),
}


@pytest.mark.parametrize("agent", ["ppo", "es"])
@pytest.mark.parametrize("task", _TASKS)
def test_a_memory_learns_with_every_kind_of_space(agent, task):
    env, options = _TASKS[task]
    with agent_of(agent, env, **(PPO if agent == "ppo" else SMALL | {"population": 4}), **options) as learner:
        before = learner.actor.model.params.clone()
        for _ in range(3):
            learner.iterate()
        assert learner.actor.blank_state(1) is not None and not learner.actor.model.params.equal(before)


@pytest.mark.parametrize("agent", ["dqn", "bootdqn", "trpo", "sac"])
def test_other_agents_refuse_a_memory_and_name_the_stack(agent, capsys):
    with pytest.raises(UsageError, match="frame_stack"):
        fastrl.train(agent, "CartPole-v1", memory=True)
    with pytest.raises(SystemExit):
        main(["train", agent, "--env", "CartPole-v1", "--memory"])
    assert "--frame-stack" in capsys.readouterr().err


@pytest.mark.learns
@pytest.mark.parametrize(("agent", "steps"), [("ppo", 300_000), ("es", 1_000_000)])
def test_it_learns_to_keep_a_cue(agent, steps):
    run = fastrl.train(agent, Signpost, memory=True, steps=steps, target_return=0.99, threads=1, **NEAR)
    assert run.summary["reached_target"]
    policy = fastrl.load(run)
    assert play(policy, fastrl.to_gymnasium(Signpost, distance=3), 20) >= 0.9
    assert fastrl.evaluate(policy, Signpost, env_kwargs={"distance": 3}, episodes=50, seed=1)["eval_return"] >= 0.9
