"""The agents by name. Their configs import nothing heavy, so the command line starts fast."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from fastrl.agents.dqn import config as dqn
from fastrl.agents.es import config as es
from fastrl.agents.trpo import config as trpo
from fastrl.errors import UsageError, suggest


class Family(NamedTuple):
    summary: str
    package: str
    config: type
    # (spec, classic, settings given) -> settings that differ from the config's own defaults, the run's included
    defaults: Callable[..., dict[str, Any]]
    splits: bool = False  # whether ranks can share one run

    def module(self) -> Any:
        """The module with the family's `Agent` and `Actor`."""
        return importlib.import_module(f"fastrl.agents.{self.package}.agent")


AGENTS = {
    "dqn": Family("Dueling double DQN with prioritized replay", "dqn", dqn.QConfig, dqn.dqn_defaults),
    "bootdqn": Family("Bootstrapped DQN with randomized priors", "dqn", dqn.QConfig, dqn.bootdqn_defaults),
    "trpo": Family("Trust region policy optimization", "trpo", trpo.TrpoConfig, trpo.defaults, splits=True),
    "es": Family("Evolution Strategies with batched noise", "es", es.EsConfig, es.defaults, splits=True),
}


def family(name: str) -> Family:
    if name not in AGENTS:
        raise UsageError(f"Unknown agent {name!r}; the agents are {', '.join(AGENTS)}.{suggest(str(name), AGENTS)}")
    return AGENTS[name]
