"""The stochastic policy and its value function: what is evaluated, saved and exported."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastrl.agents.actors import DirectActor
from fastrl.agents.carried import CarriedState
from fastrl.agents.onpolicy.critic import Critic
from fastrl.agents.onpolicy.options import OnPolicyOptions
from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.nets import torsos
from fastrl.nets.actions import ActionArrays
from fastrl.nets.distribution_kernels import Distribution, finish
from fastrl.nets.distributions import gumbel
from fastrl.nets.encoders import encoder_for
from fastrl.nets.gru import Recurrent
from fastrl.nets.gru_passes import make_recurrent_model
from fastrl.nets.mlp import Mlp, make_model
from fastrl.nets.model import seeded
from fastrl.nets.normalizers import Normalizer
from fastrl.nets.plain import as_mlp
from fastrl.nets.sets import Head, SetNetwork
from fastrl.seeding import Stream, derive

_HELD_STEPS = 16


def _network(options: OnPolicyOptions, spec: Spec, shape: tuple[int, ...], outputs: int, last_gain: float) -> nn.Module:
    """Returns a built-in network. The critic of a user's policy network is an MLP."""
    if options.net == "set":
        return SetNetwork(spec, options.hidden, options.activation, Head(whole=outputs), last_gain)
    if options.state_size:
        torso, features = torsos.for_memory(options.net, spec, shape, options.activation)
        return Recurrent(torso, options.state_size, (features, *options.hidden, outputs), options.activation, last_gain)
    if options.net not in torsos.BUILT_IN:
        return Mlp((math.prod(shape), *options.hidden, outputs), options.activation, last_gain=last_gain)
    torso = torsos.built_in(str(options.net), spec, shape)
    sizes = (torsos.width(torso, shape), *options.hidden, outputs)
    return nn.Sequential(torso, Mlp(sizes, options.activation, last_gain=last_gain))


class ActorCritic(DirectActor):
    """A Gaussian or categorical policy, and a critic with a network of its own. Both read the encoder's output.

    With `memory`, each has its own. Acting carries the policy's state on, and asking for anything else leaves it alone.
    """

    def __init__(self, options: OnPolicyOptions, spec: Spec, backend: Backend, seed: int = 0) -> None:
        super().__init__(options, spec, backend, seed)
        self.space = ActionArrays.of(spec, self.action_scale)
        self.encode, shape = encoder_for(options.net, spec, backend, Normalizer if options.normalize else None)
        self.memory = options.state_size
        self._critic_state = CarriedState(self.blank_state)
        model_of: Any = make_recurrent_model if self.memory else make_model
        with seeded(derive(seed, "policy")):
            if callable(options.net) and not self.memory:
                module = as_mlp(torsos.own_policy(options.net, shape, spec.action_size), shape)
            elif options.net == "set":
                module = SetNetwork(spec, options.hidden, options.activation, Head.of_policy(spec), last_gain=0.01)
            else:
                module = _network(options, spec, shape, spec.action_size, last_gain=0.01)
        # The log standard deviations end the flat vector, so that every step on that vector includes them.
        self.model = self._averaged_model = model_of(module, backend, extra=0 if self.groups else spec.action_size)
        self.log_std = self.model.params[self.model.size :].fill_(options.log_std)
        self.critic: Critic | None = None
        if options.critic:
            with seeded(derive(seed, "critic")):
                module = _network(options.of_critic(), spec, shape, 1, last_gain=0.0)
            self.critic = Critic(model_of(module, backend))

    def distribution(self, outputs: Tensor, action_mask: Tensor, action: Tensor) -> tuple[Distribution, Tensor]:
        """Returns the distribution of some outputs, which it overwrites, and the actions' log probabilities."""
        distribution = Distribution(self.space.edges, self.log_std.clone(), outputs, torch.empty_like(outputs))
        log_prob = outputs.new_empty(len(action))
        finish.over(len(outputs), distribution, action_mask, action, log_prob)
        return distribution, log_prob

    def noise(self, stream: Stream, *shape: int) -> Tensor:
        """Returns noise [*shape, outputs] that turns the greedy choice into a sample when added to the outputs."""
        if self.groups:
            return gumbel(stream, *shape, self.spec.action_size)
        return stream.normal(*shape, self.spec.action_size) * self.log_std.exp()

    def exploration(self, stream: Stream, steps: int, envs: int) -> Tensor:
        """Returns `noise` for a batch. Each step's is a true sample, but `held_noise` makes it resemble the last one's.

        Independent noise cancels out before it has moved a body far (Hollenstein et al., 2024, arXiv 2312.11091):
        noise = sqrt(1 - held) * fresh + sqrt(held) * slow.
        """
        noise, held = self.noise(stream, steps, envs), self.options.held_noise
        if self.groups or not held:
            return noise
        slow = (
            self.noise(stream, -(-steps // _HELD_STEPS), envs)[:, None]
            .expand(-1, _HELD_STEPS, -1, -1)
            .flatten(0, 1)[:steps]
        )
        return noise.mul_(math.sqrt(1 - held)).add_(slow, alpha=math.sqrt(held))

    def decide(
        self, obs: Tensor, state: Tensor | None, action_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        outputs, state = self.model.step(self.encode(obs), state)
        return self._choose(outputs, action_mask), state

    def sample(self, obs: Tensor, action_mask: Tensor | None, stream: Stream) -> Tensor:
        outputs, self._state.value = self.model.step(self.encode(obs), self._state.of(len(obs)))
        noise = gumbel(stream, *outputs.shape) if self.groups else self.noise(stream, len(obs))
        return self._choose(outputs + noise, action_mask)

    def probabilities(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        if not self.groups:
            raise UsageError(
                "This policy has continuous actions, so it has no action probabilities. "
                "To sample from it, use act(..., deterministic=False)."
            )
        return self.groups.probabilities(self.model.step(self.encode(obs), self._state.of(len(obs)))[0], action_mask)

    def value(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        if self.critic:
            return self.critic(self.encode(obs), self._critic_state.of(len(obs)))
        if self.options.critic:
            raise UsageError(
                "This policy has no value function, because an earlier version of fastrl saved it without its critic. "
                "Resume its run with a larger budget, and the new policy will have one."
            )
        raise UsageError("This policy has no value function, because it was trained with critic=False.")

    def _inform_critic(self, obs: Tensor) -> None:
        if self.critic and self.memory:
            _, self._critic_state.value = self.critic.model.step(self.encode(obs), self._critic_state.of(len(obs)))

    def blank_state(self, rows: int) -> Tensor | None:
        return self.log_std.new_zeros(rows, self.memory) if self.memory else None

    def reset(self, mask: Tensor | None = None) -> None:
        super().reset(mask)
        self._critic_state.reset(mask)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self._critic_state.keep(rows)

    def state_dict(self) -> dict[str, Any]:
        state = {"encoder": self.encode.state_dict(), "model": self.model.state_dict()}
        return state | {
            "action_scale": self.action_scale.table.clone(),
            "critic": self.critic and self.critic.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.encode.load_state_dict(state["encoder"])
        self.model.load_state_dict(state["model"])
        if state["action_scale"] is not None:
            self.action_scale.table.copy_(state["action_scale"])
        if self.critic and state["critic"]:
            self.critic.load_state_dict(state["critic"])
        else:
            self.critic = None
