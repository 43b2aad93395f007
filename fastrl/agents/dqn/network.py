"""The Q-function: an encoder, a network with K heads, and an optional frozen prior of the same shape."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastrl.agents.api import Actor
from fastrl.agents.dqn import maths
from fastrl.agents.dqn.options import QOptions
from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.nets import torsos
from fastrl.nets.encoders import encoder_for
from fastrl.nets.images import Foreground
from fastrl.nets.mlp import Dense, Mlp, make_model
from fastrl.nets.model import Model, seeded
from fastrl.nets.normalizers import Rescaler
from fastrl.seeding import Stream, derive

_LAST_GAIN = 0.3  # small first values, so that the first updates do not kill ReLUs to get rid of them


class HeadedNetwork(nn.Module):
    """A torso, then hidden layers for each head. The outputs are [B, K * (A + dueling)].

    With dueling, the value and the advantages each get hidden layers of their own, except in the compact network,
    where an advantage stream's ReLUs die. The last layer stays in float32: bf16 cannot tell close actions apart.
    """

    def __init__(
        self, torso: nn.Module, features: int, hidden: tuple[int, ...], options: QOptions, actions: int
    ) -> None:
        super().__init__()
        self.heads, self.torso, self.streams = options.heads, torso, nn.Sequential()
        self.twin_streams = options.dueling and bool(hidden) and options.net != "compact"
        for index, width in enumerate(hidden):
            layer = Dense(features, width, options.heads * (1 + self.twin_streams), split=index > 0)
            self.streams.extend([layer, nn.ReLU(inplace=True)])
            features = width
        self.advantage = Dense(features, actions, self.heads, bool(hidden), gain=_LAST_GAIN)
        self.value = Dense(features, 1, self.heads, bool(hidden), gain=_LAST_GAIN) if options.dueling else None

    def forward(self, x: Any) -> Tensor:
        h = _apply(self.streams, _apply(self.torso, x)).float()
        if self.value is None:
            return self.advantage(h)
        for_advantage, for_value = h.chunk(2, dim=1) if self.twin_streams else (h, h)
        advantage = self.advantage(for_advantage).unflatten(1, (self.heads, -1))
        return torch.cat([advantage, self.value(for_value)[..., None]], dim=2).flatten(1)


def _apply(part: nn.Module, x: Any) -> Tensor:
    """Runs a part in its own precision."""
    weight = next(part.parameters(), None)
    return part(x.to(weight.dtype) if weight is not None and isinstance(x, Tensor) else x)


class QFunction(Actor):
    def __init__(
        self, options: QOptions, spec: Spec, backend: Backend, seed: int = 0, dtype: torch.dtype = torch.float32
    ) -> None:
        self.options, self.spec, self.backend, self.dtype = options, spec, backend, dtype
        normalizer = Rescaler if options.normalize else None
        self.encode, self._input_shape = encoder_for(options.net, spec, backend, normalizer, dtype)
        self.online = self.build(derive(seed, "online"))
        self.prior = self.build(derive(seed, "prior")) if options.prior_scale else None
        self._ties = Stream(derive(seed, "ties"), backend)

    def build(self, seed: int) -> Model:
        options, shape, actions = self.options, self._input_shape, self.spec.action_size
        with seeded(seed):
            if options.net == "mlp":
                sizes = (math.prod(shape), *options.hidden, actions + options.dueling)
                return make_model(Mlp(sizes, "relu", options.heads, options.separate), self.backend)
            if callable(options.net):
                torso, hidden = (
                    torsos.own(options.net, shape, options.hidden[-1] if options.hidden else 64),
                    options.hidden[:0],
                )
            else:
                torso, hidden = torsos.BUILT_IN[options.net](shape), options.hidden
            module = HeadedNetwork(torso, torsos.width(torso, shape), hidden, options, actions)
        sparse = isinstance(self.encode, Foreground) and self.encode.fast  # those kernels take float32
        half = nn.ModuleList([module.streams] if sparse else [torso, module.streams])
        return make_model(module, self.backend, half if self.dtype == torch.bfloat16 else None)

    @property
    def torso_size(self) -> int:
        """How many of the flat parameters come before the value and advantage streams part."""
        module: Any = self.online.module
        if isinstance(module, Mlp):
            shared = module.layers[:-1]
        else:
            shared = module.torso if module.twin_streams else nn.ModuleList([module.torso, module.streams])
        return sum(weight.numel() for weight in shared.parameters() if weight.requires_grad)

    def q(self, out: Tensor) -> Tensor:
        """A network's outputs as Q-values [B, K, A]."""
        out = out.view(out.shape[0], self.options.heads, -1)
        return maths.dueling_q(out) if self.options.dueling else out

    def prior_q(self, x: Tensor) -> Tensor:
        assert self.prior is not None
        return self.options.prior_scale * self.q(self.prior(x))

    def _values(self, obs: Tensor) -> Tensor:
        x = self.encode(obs)
        q = self.q(self.online(x))
        return q + self.prior_q(x) if self.prior else q

    def act(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        q = self._values(obs)
        return q[:, 0].argmax(-1) if self.options.heads == 1 else maths.vote(q, self._ties.uniform(len(q), q.shape[2]))

    def decide(self, obs: Tensor, state: Tensor | None, action_mask: Tensor | None = None) -> tuple[Tensor, None]:
        """With no chance to call on, a tied vote goes to the action with the higher mean value."""
        q = self._values(obs)
        return q[:, 0].argmax(-1) if self.options.heads == 1 else maths.vote(q, q.mean(1).softmax(-1)), None

    def _parts(self) -> dict[str, Any]:
        return {"encoder": self.encode, "online": self.online} | ({"prior": self.prior} if self.prior else {})

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
