"""The agents by name. Their options import nothing heavy, so the command line starts fast."""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

from fastrl.agents.dqn.options import BootstrapOptions, QOptions
from fastrl.agents.es.options import EsOptions
from fastrl.agents.ppo.options import PpoOptions
from fastrl.agents.trpo.options import TrpoOptions
from fastrl.errors import UsageError, suggest

if TYPE_CHECKING:
    from fastrl.agents.api import Agent


class Family(NamedTuple):
    """What is known of an agent before its code, and so torch, is imported."""

    summary: str
    options: Any  # the dataclass
    location: str  # module:Class

    def load(self) -> type["Agent"]:
        module, _, name = self.location.partition(":")
        return getattr(importlib.import_module(module), name)


AGENTS = {
    "dqn": Family("Dueling double DQN with prioritized replay", QOptions, "fastrl.agents.dqn.agent:QAgent"),
    "bootdqn": Family("Bootstrapped DQN with randomized priors", BootstrapOptions, "fastrl.agents.dqn.agent:QAgent"),
    "trpo": Family("Trust region policy optimization", TrpoOptions, "fastrl.agents.trpo.agent:TrpoAgent"),
    "ppo": Family("Proximal policy optimization", PpoOptions, "fastrl.agents.ppo.agent:PpoAgent"),
    "es": Family("Evolution Strategies with batched noise", EsOptions, "fastrl.agents.es.agent:EsAgent"),
}


def family(name: str) -> Family:
    if name not in AGENTS:
        raise UsageError(f"Unknown agent {name!r}; the agents are {', '.join(AGENTS)}.{suggest(str(name), AGENTS)}")
    return AGENTS[name]
