"""From observations to the inputs that each kind of network reads."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.nets.images import Blocks, Foreground
from fastrl.nets.normalizers import Encoder, Normalizer


class Parts(NamedTuple):
    """A batch of observations that mix numbers and images."""

    vector: Tensor  # [N, vector_size] float32
    images: list[Tensor]  # [N, C, H, W] uint8, each


class MixedEncoder(Encoder):
    """Turns a packed row of bytes, or its `Parts`, into one row of floats: the numbers, then the pixels in [0, 1].

    Only the numbers are normalised.
    """

    def __init__(self, spec: Spec, normalizer: Normalizer | None) -> None:
        super().__init__()
        self.vector = normalizer or Encoder()
        self._sizes = [4 * spec.vector_size, *map(math.prod, spec.image_shapes)]

    def _parts(self, obs: Tensor | Parts) -> Parts:
        if isinstance(obs, Parts):
            return obs
        return Parts(obs.view(torch.float32)[:, : self._sizes[0] // 4], [obs[:, self._sizes[0] : sum(self._sizes)]])

    def forward(self, obs: Any) -> Tensor:
        vector, images = self._parts(obs)
        return torch.cat([self.vector(vector), *(image.flatten(1) / 255 for image in images)], 1)

    def update(self, obs: Tensor) -> None:
        self.vector.update(self._parts(obs).vector)

    def sums(self, obs: Tensor) -> Tensor:
        assert isinstance(self.vector, Normalizer)
        return self.vector.sums(self._parts(obs).vector)

    def sums_by_env(self, obs: Tensor, counted: Tensor) -> Tensor:
        assert isinstance(self.vector, Normalizer)
        return self.vector.sums_by_env(self._parts(obs).vector, counted)

    def merge(self, count: int | Tensor, sums: Tensor) -> None:
        assert isinstance(self.vector, Normalizer)
        self.vector.merge(count, sums)


def encoder_for(
    net: Any, spec: Spec, backend: Backend, normalizer: type[Normalizer] | None, dtype: torch.dtype = torch.float32
) -> tuple[Encoder, tuple[int, ...]]:
    """Returns the encoder that a kind of network reads, and the shape of what it gives for one observation."""
    shape, least = spec.shape, {"fruit": 1, "nature": 36, "compact": 36}.get(net, 0)
    if least and (len(shape) != 3 or min(shape[1:]) < least):
        needs = "images" + (f" of at least {least}x{least}" if least > 1 else "")
        found = "Dict observations. Use --net mixed" if spec.kind == "mixed" else f"observations of shape {shape}"
        raise UsageError(f"The {net} network needs {needs}, but {spec.name} has {found}.")
    if net == "mixed" and spec.kind != "mixed":
        raise UsageError(f"The mixed network needs a Dict or a Tuple that holds images, and {spec.name} has none.")
    if spec.kind == "mixed":
        for_vector = normalizer((spec.vector_size,), backend=backend) if normalizer and spec.vector_size else None
        encoder: Encoder = MixedEncoder(spec, for_vector)
        shape = (spec.vector_size + sum(map(math.prod, spec.image_shapes)),)
    elif least > 1:
        encoder = (Foreground if net == "compact" else Blocks)(spec, backend, dtype)
        shape = (16 * shape[0], shape[1] // 4, shape[2] // 4)
    else:
        encoder = normalizer(shape, backend=backend) if normalizer else Encoder()
    return encoder.to(backend.device), shape
