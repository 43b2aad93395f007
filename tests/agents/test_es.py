import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor

import fastrl
from fastrl import RunError, UsageError
from fastrl.agents.es import maths
from fastrl.agents.es.rollout import Outcome, Rollout
from fastrl.nets.population import Population
from tests.toys import Counter, agent_of, play


def evolve(env, generations=3, **options):
    with agent_of("es", env, **options) as agent:
        for _ in range(generations):
            agent.iterate()
    return agent


def test_centred_ranks_share_ties():
    assert maths.utilities(tensor([0.0, 0, 0, 1]), "centred").tolist() == pytest.approx([-1 / 6, -1 / 6, -1 / 6, 1 / 2])


def test_log_ranks():
    best, second = math.log(3) / math.log(4.5), math.log(1.5) / math.log(4.5)
    expected = [second - 0.25, -0.25, best - 0.25, -0.25]
    assert maths.utilities(tensor([5.0, -1, 9, 2]), "log-rank").tolist() == pytest.approx(expected)
    assert maths.utilities(tensor([9.0, -1, 9, 2]), "log-rank").tolist() == pytest.approx([0.25, -0.25] * 2)


@pytest.mark.parametrize("shaping", ["centred", "log-rank"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_equal_returns_give_no_gradient(shaping, optimizer):
    options = {"shaping": shaping, "optimizer": optimizer, "population": 6, "weight_decay": 0}
    assert evolve(Counter, 2, **options).actor.model.params.equal(evolve(Counter, 0, **options).actor.model.params)


@pytest.mark.parametrize("rank", [0, 1, 4])
def test_the_estimate_finds_a_known_gradient(either_path, rank):
    with agent_of("es", "CartPole-v1", hidden=(3,), population=40_000, sigma=0.01, rank=rank) as agent:
        model, x = agent.actor.model, torch.randn(1, 4)
        model.params.normal_(std=0.5)
        population = Population(model, agent.perturbation, agent.search.noise(0), agent.search.scales)
        with torch.no_grad():
            fitness = model.module(x.expand(40_001, -1), population.apply).square().sum(1)
        estimate = agent.search.gradient(fitness[:-1].double())
        exact = nn.utils.parameters_to_vector(
            torch.autograd.grad(model.module(x).square().sum(), model.module.parameters())
        )
    assert (estimate - exact).norm() < 0.07 * exact.norm()


def test_layers_of_one_shape_pairs_and_generations_get_different_noise():
    with agent_of("es", "CartPole-v1", hidden=(64, 64, 64), population=4) as agent:
        noise = agent.search.noise(0).clone()
        agent.iterate()
        layers = [
            agent.perturbation.factors(n, layer)[0][pair]
            for n in (noise, agent.search.noise(0))
            for layer in (1, 2)
            for pair in (0, 1)
        ]
    assert (torch.corrcoef(torch.stack(layers).flatten(1)) - torch.eye(8)).abs().max() < 0.06


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Fruit-v0"])
@pytest.mark.parametrize("options", [{"net": "linear"}, {"hidden": (70, 9), "activation": "selu"}, {"rank": 2}])
def test_episode_kernel_step_kernel_and_tensor_path_agree(env, options):
    outcomes = []
    for path in ("episodes", "steps", "tensors"):
        with agent_of("es", env, population=10, normalize=True, **options) as agent:
            agent.actor.normalizer.update(
                torch.linspace(-1, 2, 5 * math.prod(agent.env.spec.shape)).view(5, *agent.env.spec.shape)
            )
            rollout = agent.rollout
            if path != "episodes":
                rollout = Rollout(agent.actor, agent.perturbation, agent.env, rollout.context, range(11))
                rollout._by_member = path == "steps"
            rollout.begin(0)
            outcomes.append(rollout.play(0, agent.search.noise(0), agent.search.scales, 30))
    for other in outcomes[1:]:
        torch.testing.assert_close(other, outcomes[0], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("backend", "rank"), [("native", 0), ("native", 2), ("envpool", 0), ("gymnasium", 0)])
def test_chunks_and_threads_change_no_bit(backend, rank):
    options = {"backend": backend, "rank": rank, "population": 14}
    whole, chunked = evolve("CartPole-v1", threads=1, **options), evolve("CartPole-v1", chunk=4, threads=3, **options)
    assert whole.actor.model.params.equal(chunked.actor.model.params) and whole.metrics() == chunked.metrics()


@pytest.mark.parametrize("backend", ["native", "envpool", "gymnasium"])
def test_nothing_is_counted_after_an_episode_ends_and_pairs_share_their_start(backend):
    agent = evolve("CartPole-v1", 1, backend=backend, sigma=1e-12, population=20)
    returns, lengths, _ = agent.outcome
    assert returns.equal(lengths.double()) and agent.env.steps == lengths.sum() == agent.actor.normalizer.count
    assert returns[:-1:2].equal(returns[1::2]) and len(returns.unique()) > 1


def test_the_report_uses_raw_returns_and_the_cap_adapts():
    with agent_of("es", "CartPole-v1", population=4, normalize=False, adaptive_cap=True) as agent:
        agent.learn(Outcome(tensor([1.0, 9, 5, 5, 6]).double(), tensor([1, 2, 3, 4, 5]), torch.zeros(0)))
        expected = {"return_mean": 5, "return_variance": 8, "return_best": 9, "return_worst": 1, "episode_cap": 6}
        assert (expected | {"unperturbed_return": 6, "unperturbed_rank": 2}).items() <= agent.metrics().items()
        agent.iterate()
        assert agent.outcome.lengths.tolist() == [6] * 5 and agent.cap == 12


def test_a_step_cost_changes_the_ranking_and_not_the_report():
    outcome, moves = Outcome(tensor([10.0, 4, 0]).double(), tensor([9, 2, 1]), torch.zeros(0)), []
    for cost in (0, 1):
        with agent_of("es", "CartPole-v1", population=2, normalize=False, step_cost=cost) as agent:
            agent.actor.model.params.zero_()
            agent.learn(outcome)
            moves.append(agent.actor.model.params)
            assert agent.metrics()["return_best"] == 10
    assert moves[0].any() and moves[0].equal(-moves[1])


def test_sgd_decays_its_rate_and_the_weights():
    options = {"optimizer": "sgd", "lr": 0.5, "lr_decay": 0.5, "weight_decay": 1, "population": 2}
    start, end = (evolve(Counter, generations, **options).actor.model.params for generations in (0, 2))
    torch.testing.assert_close(end, start * 0.5 * 0.75)


@pytest.mark.parametrize(("options", "message"), [({"population": 7}, "even"), ({"sigma": 0}, "sigma must be above 0")])
def test_impossible_options(options, message):
    with pytest.raises(UsageError, match=message):
        evolve("CartPole-v1", **options)


def test_a_nan_return_leaves_the_parameters_alone():
    agent = evolve("CartPole-v1", 1, population=2)
    before = agent.actor.model.params.clone()
    with pytest.raises(RunError, match="Member 1 of generation 2"):
        agent.learn(agent.outcome._replace(returns=tensor([1, torch.nan, 2])))
    assert agent.actor.model.params.equal(before)


@pytest.mark.parametrize(
    "options",
    [{"preset": "classic"}, {"backend": "envpool", "rank": 1}, {"net": lambda: nn.Linear(4, 2), "steps": 500_000}],
)
def test_learns_cartpole(options):
    run = fastrl.train("es", "CartPole-v1", **{"target_return": 475, "steps": 3_000_000, "quiet": True} | options)
    assert run.summary["reached_target"]
    assert play(fastrl.load(run.path, net=options.get("net")), gymnasium.make("CartPole-v1"), 5) > 400


def test_learns_pendulum():
    run = fastrl.train("es", "Pendulum-v1", target_return=-200, steps=20_000_000, eval_every=500_000, quiet=True)
    assert run.summary["reached_target"] and play(fastrl.load(run.path), gymnasium.make("Pendulum-v1"), 10) > -350


class Recall(gymnasium.Env):
    """Lights the left or the right half, goes dark for two steps, then pays for naming the side. Guessing earns 0."""

    observation_space, action_space = spaces.Box(0, 255, (1, 8, 8), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time, frame = self.np_random.integers(2), 0, np.zeros((1, 8, 8), np.uint8)
        frame[..., 4 * self.side : 4 * self.side + 4] = 255
        return frame, {}

    def step(self, action):
        self.time += 1
        over = self.time == 3
        return np.zeros((1, 8, 8), np.uint8), over * (1.0 if action == self.side else -1.0), over, False, {}


@pytest.mark.parametrize("rank", [0, 1])
def test_conv_lstm_learns_to_remember(rank):
    options = {"net": "conv-lstm", "hidden": (16,), "rank": rank, "population": 64, "lr": 0.01, "eval_every": 1000}
    run = fastrl.train("es", Recall, target_return=1, steps=60_000, eval_episodes=40, quiet=True, **options)
    policy = fastrl.load(run.path)
    assert play(policy, Recall(), 20) == 1
    cues, dark = np.zeros((2, 1, 8, 8), np.uint8), np.zeros((2, 1, 8, 8), np.uint8)
    cues[0, ..., :4] = cues[1, ..., 4:] = 255
    answers = []
    for forget in ([False, False], [True, True]):
        policy.reset()
        policy.act(cues)
        policy.reset(forget)
        answers.append([policy.act(dark) for _ in range(2)][-1].tolist())
    assert answers[0] == [0, 1] and answers[1][0] == answers[1][1]
