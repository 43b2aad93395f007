"""Keeps the meaning of settings that an earlier version wrote, which lack the options that have been added since.

A new option's dataclass default is the behaviour from before it existed. Better values come from presets.
"""

from typing import Any

from fastrl.config import options

# The options of version 0.1. If a file lacks one of these, somebody has removed it to get the preset's value.
_RUN = """env env_kwargs preset out seed steps seconds target_return eval_every eval_episodes eval_step_limit
    report_every checkpoint_every checkpoint_seconds num_envs backend subprocesses device precision cuda_graphs compile
    threads rank_timeout tensorboard quiet"""
_Q = """net hidden dueling heads separate prior_scale mask_probability normalize gamma n_step double loss clip_rewards
    life_loss target_every optimizer lr lr_halving optimizer_eps clip_norm clip_value batch_size replay_ratio replay
    capacity warmup_steps alpha beta_start beta_end beta_steps entry priority_clip sort_every epsilon_start epsilon_end
    epsilon_steps overlap"""
_TRPO = """net hidden activation log_std normalize scale_actions batch_steps episode_cap gamma critic gae_lambda
    critic_epochs critic_batch critic_lr delta delta_hold cg_iterations cg_damping cg_tolerance fisher_fraction
    line_search_tries line_search_shrink"""
_ES = """net hidden activation bias normalize scale_actions population sigma rank shaping step_cost chunk optimizer lr
    lr_decay weight_decay episode_cap adaptive_cap"""
FIRST_OPTIONS = {
    agent: frozenset(f"{_RUN} {names}".split())
    for agent, names in {"dqn": _Q, "bootdqn": _Q, "trpo": _TRPO, "es": _ES}.items()
}

_IN_EVERY_SAVED_FILE = {"agent", "preset", "eval_step_limit", "checkpoint_seconds", "subprocesses", "cuda_graphs"}


def from_first_version(saved: dict[str, Any]) -> bool:
    """Returns whether version 0.1 wrote these settings of a run."""
    return saved.keys() <= FIRST_OPTIONS.get(saved.get("agent", ""), frozenset()) | {"agent"}


def completed(saved: dict[str, Any], *configs: type) -> dict[str, Any]:
    """Returns a run's saved settings, with the dataclass default of each option that they lack."""
    usual = {name: options.default_of(field) for name, field in options.fields(*configs).items()}
    return {name: value for name, value in usual.items() if value is not options.NO_DEFAULT} | saved


def with_new_options(settings: dict[str, Any], *configs: type) -> dict[str, Any]:
    """Takes the settings of a `--config` file. If a run wrote it, adds the options that are newer than the file."""
    if not settings.keys() >= _IN_EVERY_SAVED_FILE:
        return settings
    old = {*FIRST_OPTIONS.get(settings["agent"], _RUN.split())} - {"delta_hold"}  # the earliest files lack that one
    return {name: value for name, value in completed({}, *configs).items() if name not in old} | settings
