"""rejax and evosax, on gymnax's envs. This module runs in their own environment, which has neither fastrl nor torch.

Each trainer returns a compiled function that continues one run, and gives the number of steps that it took.
"""

import os
import subprocess
import sys
import tempfile
import time

import jax
import optax
import rejax
from evosax.algorithms import Open_ES
from evosax.problems import GymnaxProblem
from flax import linen as nn


def _continuing(advance, state, steps):
    """Compiles `advance`, which may overwrite its state, ahead of the first call."""
    compiled = jax.jit(advance, donate_argnums=0).lower(state).compile()
    state = jax.tree.map(jax.numpy.array, state)  # a buffer that two leaves share cannot be donated

    def train():
        nonlocal state
        state = jax.block_until_ready(compiled(state))
        return steps

    return train


def _rejax(algorithm, iterations, steps_per_iteration, seeds=1):
    """The inner loop of rejax's own `train`, without its evaluations."""

    def advance(state):
        return jax.lax.fori_loop(0, iterations, lambda _, state: algorithm.train_iteration(state), state)

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    if seeds == 1:
        state = jax.jit(algorithm.init_state)(keys[0])
    else:
        state, advance = jax.jit(jax.vmap(algorithm.init_state))(keys), jax.vmap(advance)
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)  # weak types would change in the first call
    return _continuing(advance, state, seeds * iterations * steps_per_iteration)


def dqn(seeds=1, envs=16, batch=64, updates=2, capacity=8000):
    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent="DuelingQNetwork",
        agent_kwargs={"activation": "relu"},
        ddqn=True,
        num_envs=envs,
        batch_size=batch,
        num_epochs=updates,  # after each step of the envs
        buffer_size=capacity,  # rejax slows down as its replay grows
        fill_buffer=1000,
        learning_rate=1e-3,
        target_update_freq=max(256, 4 * envs),
        polyak=0.0,
        total_timesteps=200_000,
    )
    return _rejax(algorithm, 1024 // seeds, envs, seeds)


def ppo(envs=32, steps=128, epochs=2):
    algorithm = rejax.PPO.create(
        env="Pendulum-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=envs,
        num_steps=steps,
        num_minibatches=16,
        num_epochs=epochs,
        learning_rate=1e-3,
    )
    return _rejax(algorithm, 16, envs * steps)


def sac(width=64, updates=32):
    """It counts updates and not steps. rejax moves its targets only once for all the updates of a step."""
    algorithm = rejax.SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(width, width),
        num_envs=1,
        batch_size=256,
        num_epochs=updates,
        buffer_size=8000,
        fill_buffer=0,
        learning_rate=3e-4,
        polyak=0.995,
    )
    return _rejax(algorithm, 4, updates)


class _Policy(nn.Module):
    @nn.compact
    def __call__(self, x, key):
        for _ in range(2):
            x = nn.selu(nn.Dense(64)(x))
        return nn.Dense(2)(x).argmax(-1)


def es(population=40):
    """evosax computes 500 steps for every member, also after its pole has fallen. All of them count."""
    generations, key = 10, jax.random.key(0)
    problem = GymnaxProblem("CartPole-v1", _Policy(), use_normalize_obs=False)
    solution, problem_state = problem.sample(key), problem.init(key)
    strategy = Open_ES(population, solution, optimizer=optax.sgd(0.1), std_schedule=optax.constant_schedule(0.05))
    params = strategy.default_params

    def generation(_, carry):
        key, ask_key, play_key, tell_key = jax.random.split(carry[0], 4)
        members, state = strategy.ask(ask_key, carry[1], params)
        returns, _, _ = problem.eval(play_key, members, problem_state)
        return key, strategy.tell(tell_key, members, -returns, state, params)[0]

    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), strategy.init(key, solution, params))
    return _continuing(
        lambda carry: jax.lax.fori_loop(0, generations, generation, carry),
        (jax.random.PRNGKey(0), state),
        generations * population * problem.episode_length,
    )


TRAINERS = {"dqn": dqn, "ppo": ppo, "es": es, "sac": sac}


def rates(trainer, samples=5, seconds=0.8, **arguments):
    """Yields the steps per second of successive stretches of one run, after compiling and a warm-up."""
    train = TRAINERS[trainer](**arguments)
    train()
    for _ in range(samples):
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            steps += train()
        yield steps / (time.perf_counter() - start)


def startup_seconds(trainer, cold):
    """Yields the time from launching Python until the trainer is compiled. Unless cold, JAX's cache on disk has it."""
    program = f"import os, {__name__} as peers; peers.TRAINERS[{trainer!r}](); os._exit(0)"
    with tempfile.TemporaryDirectory() as folder:
        cache = {} if cold else {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        for launch in range(1 if cold else 4):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | cache)
            if cold or launch:
                yield time.perf_counter() - start
