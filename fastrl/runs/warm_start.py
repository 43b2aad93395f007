"""`init=`: a new run that starts from a saved policy."""

from typing import TYPE_CHECKING, Any

from fastrl.agents.api import Agent
from fastrl.agents.registry import AGENTS, Family
from fastrl.config import code, earlier, options
from fastrl.config.values import holds_code
from fastrl.envs.options import EnvOptions
from fastrl.errors import UsageError
from fastrl.runs import policy_file

if TYPE_CHECKING:
    from fastrl.runs.config import Settings

_NETWORK = (
    *("net", "hidden", "activation", "bias", "normalize", "scale_actions", "critic_hidden", "critic_activation"),
    *("heads", "layer_norm", "dueling", "quantiles", "separate", "prior_scale", "scale_rewards"),
)
_READING = ("action_mask", "channel_axis", "dict_images")  # how the policy reads its observations


def inherited(chosen: Family, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that a new run takes over from the run that `given["init"]` names.

    Those are all the options of the same agent. With another agent, or another preset, they are the network's only.
    """
    saved = policy_file.read(given["init"])
    agent, own = saved.settings["agent"], options.fields(chosen.options)
    if agent in AGENTS and not chosen.own and AGENTS[agent].load().Actor is not chosen.load().Actor:
        raise UsageError(f"{saved.path} holds a policy of {agent}, which this agent cannot start from. Use {agent}.")
    same_agent = AGENTS.get(agent) is chosen or (chosen.own and agent not in AGENTS)
    same_preset = given.get("preset", saved.settings["preset"]) == saved.settings["preset"]
    names = [name for name in own if (same_agent and same_preset) or name in _NETWORK]
    settings = earlier.completed(saved.settings, EnvOptions, chosen.options)
    is_code = {name for name in names if holds_code(settings.get(name)) or code.is_reference(settings.get(name))}
    if "net" in is_code and "net" not in given:
        raise UsageError(f"{saved.path} was trained with its own network. Pass that function again, as net=.")
    taken = {name: settings.get(name) for name in (*names, *_READING) if name not in is_code}
    return options.check(taken, chosen.options, EnvOptions)


def start(agent: Agent, settings: "Settings") -> None:
    """Gives the agent the policy that `init` names."""
    saved = policy_file.read(str(settings.run.init))
    if difference := saved.spec.difference(settings.source.spec):
        raise UsageError(f"{settings.source.spec.name} does not suit the policy in {saved.path}: {difference}.")
    now = settings.table()
    changed = [name for name in _NETWORK if name in now and now[name] != saved.settings.get(name, now[name])]
    remedy = f" Leave out {' and '.join(changed)}, to get that run's." if changed else ""
    with policy_file.fitting(f"The policy in {saved.path} does not fit this run's network.{remedy}"):
        agent.start_from(saved.actor)
