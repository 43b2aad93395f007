"""The tables of speed: what is timed, at which settings, and beside what."""

from benchmarks.compare import Contest, Side, table


def ours(title, function, **arguments):
    return Side(title, f"ours.{function}", arguments)


def peer(label, function, **arguments):
    return Side(label, f"peers.{function}", arguments)


def beside(unit, side, *others):
    return Contest(unit, [side], others)


# fmt: off
_DQN = {
    "agent": "dqn", "env": "CartPole-v1", "score": 475, "hidden": (64, 64), "dueling": True, "double": True,
    "n_step": 1, "replay": "uniform", "capacity": 8000, "warmup_steps": 1000, "num_envs": 16, "batch_size": 64,
    "replay_ratio": 8, "precision": "float32", "loss": "squared",
}
_PPO = {
    "agent": "ppo", "env": "Pendulum-v1", "score": -200, "hidden": (64, 64), "activation": "tanh", "num_envs": 32,
    "batch_steps": 4096, "epochs": 2, "minibatch": 256, "precision": "float32",
}
# fmt: on
_ES = {"agent": "es", "env": "CartPole-v1", "score": 475, "preset": "classic"}
_REJAX_DQN = peer("rejax, uniform", "compiled.rates", trainer="dqn")


def dqn(title, replay):
    return ours(f"DQN, {title}", "rates", **_DQN | {"replay": replay}, steps=300_000, eval_every=10_000)


def sac(width, label, function, **arguments):
    same = {"width": width, "updates": 32}  # for each step, so that nearly all the time goes to updates
    side = ours(f"SAC, {width}x{width}", "sac_update_rates", **same)
    return beside("updates/s", side, peer(label, function, **same, **arguments))


PEERS = table(
    "peers",
    beside(
        "steps/s",
        ours("PPO, Pendulum", "rates", **_PPO, steps=1_000_000, eval_every=100_000, seeds=15),
        peer("rejax", "compiled.rates", trainer="ppo", samples=15),
    ),
    Contest("steps/s", [dqn(f"{kind} replay", kind) for kind in ("uniform", "proportional", "rank")], (_REJAX_DQN,)),
    Contest("steps/s", [dqn("uniform replay, both held to AVX2", "uniform")], (_REJAX_DQN,), avx2=True),
    beside(
        "steps/s",
        ours("DQN, a sweep of 16 seeds", "sweep_rate", **_DQN, steps=1_000_000, eval_every=50_000, seeds=16),
        peer("rejax under vmap", "compiled.rates", trainer="dqn", seeds=16),
    ),
    beside(
        "steps/s",
        ours("ES, CartPole", "rates", **_ES, steps=10_000_000, eval_every=1_000_000),
        peer("evosax", "compiled.rates", trainer="es"),
    ),
    *(sac(width, "rejax", "compiled.rates", trainer="sac") for width in (64, 256)),
)


def race(agent, env, score, label, make, seeds, eval_every, name="", **options):
    """Sets an agent at its defaults against one of Stable-Baselines3's. Both are evaluated equally often."""
    same = {"env": env, "score": score, "seeds": seeds, "eval_every": eval_every}
    side = ours(f"`{agent}`, {name or env} to {score:,}", "time_to_score", agent=agent, **same, **options)
    return beside("s", side, peer(label, "sb3.time_to_score", make=make, **same))


def fruit(note, **options):
    same = {"agent": "bootdqn", "env": "Fruit-v0", "score": 0.95, "seeds": 5}
    return ours(f"`bootdqn`, Fruit-v0 to 0.95, with {note}", "time_to_score", **same, **options)


_NO_SPEEDS = {"name": "with memory, Gymnasium's CartPole without its speeds", "memory": True}
SCORE = table(
    "score",
    race("ppo", "Pendulum-v1", -200, "SB3", "ppo_pendulum", 5, 4096),
    race("dqn", "CartPole-v1", 475, "SB3", "dqn_cartpole", 5, 2000),
    race("sac", "Pendulum-v1", -200, "SB3", "sac_pendulum", 3, 500),
    race("trpo", "Pendulum-v1", -200, "sb3-contrib", "trpo_pendulum", 5, 4096),
    race("ppo", "benchmarks.tasks:no_speeds", 475, "RecurrentPPO", "recurrent_cartpole", 3, 2048, **_NO_SPEEDS),
    Contest(
        "s",
        [fruit("its default MLP"), fruit("convolutions", net="fruit")],
        (peer("plain torch", "plain.fruit_seconds", seeds=3),),
    ),
)
MUJOCO = table(
    "mujoco",
    race("trpo", "HalfCheetah-v5", 1500, "sb3-contrib", "trpo_cheetah", 3, 20_480),
    race("es", "Swimmer-v5", 300, "sb3-contrib's ARS", "ars_swimmer", 3, 50_000),
)


def start(agent, env, label, cold):
    side = ours(
        f"`{agent}`, {'first' if cold else 'later'} run", "first_update_seconds", agent=agent, env=env, cold=cold
    )
    return beside("s", side, *([peer(label, "compiled.startup_seconds", trainer=agent, cold=cold)] if label else []))


_STARTS = [
    ("ppo", "Pendulum-v1", "rejax"),
    ("dqn", "CartPole-v1", "rejax"),
    ("sac", "Pendulum-v1", "rejax"),
    ("es", "CartPole-v1", "evosax"),
    ("trpo", "Pendulum-v1", None),
    ("bootdqn", "Fruit-v0", None),
]
START_UP = table("start-up", *(start(*row, cold) for cold in (True, False) for row in _STARTS))


def same_dqn(title, env, batch_size, **options):
    same = {"env": env, "batch_size": batch_size}
    options |= {"replay": "proportional", "n_step": 3, "replay_ratio": 8, "num_envs": 16, "warmup_steps": 1000}
    side = ours(title, "loop_rates", agent="dqn", backend="envpool", **same, **options)
    return beside("steps/s", side, peer("Tianshou", "tianshou.dqn_rates", **same))


def same_trpo(other, **options):
    options |= {"hidden": (64, 64), "batch_steps": 2048, "fisher_fraction": 1, "epochs": 20}
    title = f"TRPO update, {options['cg_iterations']} CG steps"
    return beside("ms", ours(title, "update_milliseconds", agent="trpo", env="HalfCheetah-v5", **options), other)


WORK = table(
    "work",
    same_dqn("DQN, CartPole, 64x64", "CartPole-v1", 64, hidden=(64, 64)),
    same_dqn("DQN, Pong, Nature net", "Pong-v5", 32, net="nature"),
    *(sac(width, "SB3", "sb3.sac_update_rates") for width in (64, 256)),
    same_trpo(peer("sb3-contrib", "sb3.trpo_update_milliseconds"), cg_iterations=25, minibatch=128),
    same_trpo(peer("Tianshou", "tianshou.trpo_update_milliseconds"), cg_iterations=10, minibatch=2048),
)


def loop(title, agent="ppo", env="CartPole-v1", **options):
    return ours(title, "loop_rates", agent=agent, env=env, **options)


def own_network(agent):
    side = loop(f"`{agent}`, a network with layer norm and GELU", agent, net="benchmarks.tasks:normed")
    return beside("steps/s", side, loop("a plain MLP", agent, net="benchmarks.tasks:plain"))


def simulator(agent, env):
    alone = ours("the simulator alone", "bare_rates", agent=agent, env=env)
    return beside("steps/s", loop(f"`{agent}`, {env}", agent, env), alone)


COSTS = table(
    "costs",
    Contest(
        "steps/s",
        [
            loop("`ppo`, envpool's env", backend="envpool"),
            loop("`ppo`, Gymnasium's env", backend="gymnasium"),
            loop("`ppo`, with memory", memory=True),
        ],
        (loop("the defaults"),),
    ),
    *map(own_network, ("ppo", "dqn", "es")),
    *(simulator(agent, "HalfCheetah-v5") for agent in ("ppo", "es")),
)
QUICK = [PEERS, SCORE, START_UP, WORK, COSTS]
