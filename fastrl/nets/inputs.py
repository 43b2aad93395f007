"""From observations to a network's inputs: running normalisation for numbers, and fast paths for pixels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl.backend import Backend
from fastrl.envs.spec import Spec
from fastrl.errors import UsageError
from fastrl.kernels import kernel
from fastrl.nets import sparse


class Encoder(nn.Module):
    """Pixels to [0, 1], and other observations as they are. Subclasses keep what they learn in buffers."""

    def forward(self, obs: Tensor) -> Tensor:
        return obs / 255 if obs.dtype == torch.uint8 else obs

    def update(self, obs: Tensor) -> None:
        """Learns from a batch of observations. Encoding alone never does."""

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """A copy, as a model's is."""
        return {name: buffer.clone() for name, buffer in self.named_buffers()}

    def __call__(self, obs: Tensor) -> Tensor:
        return self.forward(obs)  # nn.Module's hooks would cost more than most encodings


class Normalizer(Encoder):
    """(obs - mean) / deviation over everything seen, clipped. A feature that has never varied is only centred."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, shape: tuple[int, ...], clip: float | None = 10.0, backend: Backend | None = None) -> None:
        super().__init__()
        self.clip, self._kernels = clip, bool(backend and backend.kernels)
        for name, size in (("count", ()), ("mean", shape), ("variance", shape)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("shift", torch.zeros(shape))

    def forward(self, obs: Tensor) -> Tensor:
        x = torch.addcmul(self.shift, obs, self.scale)
        return x if self.clip is None else x.clamp_(-self.clip, self.clip)

    def update(self, obs: Tensor) -> None:
        self.merge(len(obs), self.sums(obs))

    def sums(self, obs: Tensor, counted: Tensor | None = None) -> Tensor:
        """[2, ...]: the sums of the observations' distances from the present mean, and of their squares.

        Where the statistics have size 1 and the observations more, each observation gives its average.
        """
        if self._kernels and counted is None and obs.shape[1:] == self.mean.shape:
            sums = np.zeros((2, self.mean.numel()))
            _add_sums(obs.contiguous().numpy().reshape(len(obs), sums.shape[1]), self.mean.numpy().ravel(), sums)
            return torch.from_numpy(sums).view(2, *self.mean.shape)
        centred = obs.double() - self.mean
        if counted is not None:
            centred *= counted.view(-1, *[1] * self.mean.ndim)
        share = self.mean.numel() / centred[0].numel()
        return torch.stack([x.sum(0).sum_to_size(self.mean.shape) for x in (centred, centred.square())]) * share

    def merge(self, count: int | Tensor, sums: Tensor) -> None:
        total, squares = sums
        before = self.count.clone()
        self.count += count
        drift = total / self.count
        self.variance.copy_(((self.variance * before + squares) / self.count - drift.square()).clamp(min=0))
        self.mean += drift
        deviation = self.variance.sqrt()
        self.scale.copy_(torch.where(deviation > 1e-12 + 1e-6 * self.mean.abs(), 1 / deviation, 1))
        self.shift.copy_(-self.mean * self.scale)


class Rescaler(Normalizer):
    """Standardises only the features that are very large or very small, and leaves the rest as they are.

    It is fitted once, on early data. Standardising everything on that would blow up whatever varies more later.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape, clip=None)

    def update(self, obs: Tensor) -> None:
        super().update(obs)
        largest = obs.abs().amax(0)
        ordinary = (largest > 0.05) & (largest < 30)
        self.scale.masked_fill_(ordinary, 1)
        self.shift.masked_fill_(ordinary, 0)


class GreyFrame(Encoder):
    """The newest frame of a stack, or the mean of an image's colours, as [B, H, W] of at most 42x42."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        if len(spec.shape) != 3:
            raise UsageError(f"conv-lstm needs images, but {spec.name} has observations of shape {spec.shape}.")
        self.size, self._channels = (min(spec.shape[1], 42), min(spec.shape[2], 42)), spec.shape[0] // spec.stack

    def forward(self, obs: Tensor) -> Tensor:
        frames = super().forward(obs[:, -self._channels :])
        frames = frames[:, 0] if self._channels == 1 else frames.mean(1)
        if frames.shape[1:] == (2 * self.size[0], 2 * self.size[1]):  # several times faster than pooling
            lines = frames[:, 0::2] + frames[:, 1::2]
            return (lines[:, :, 0::2] + lines[:, :, 1::2]).mul_(0.25)
        return nn.functional.adaptive_avg_pool2d(frames, self.size)


class Blocks(Encoder):
    """Images as channels-last 4x4 blocks, [B, 16 C, H / 4, W / 4].

    An 8x8 convolution of stride 4 over pixels is a 2x2 one over blocks, which CPUs and GPUs run several times faster.
    Pixels are divided by 256, so they are exact in bf16.
    """

    def __init__(self, spec: Spec, backend: Backend, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self._scale = dtype, 1 / 256 if spec.pixels else 1.0
        self.fast = backend.kernels and spec.pixels and spec.shape[2] % 4 == 0

    def forward(self, obs: Tensor) -> Any:
        count, channels, height, width = obs.shape
        if self.fast:
            out = torch.empty(count, height // 4, width // 4, 16 * channels, dtype=self.dtype)
            bits = out.view(torch.uint16 if self.dtype == torch.bfloat16 else torch.uint32).flatten(1)
            _blocks(obs.contiguous().numpy().view(np.uint32), bits.numpy())
        else:
            cut = obs[:, :, : height // 4 * 4, : width // 4 * 4].unflatten(3, (-1, 4)).unflatten(2, (-1, 4))
            out = cut.permute(0, 2, 4, 1, 3, 5).flatten(3).to(self.dtype) * self._scale
        return out.permute(0, 3, 1, 2)


class Foreground(Blocks):
    """The blocks of an image's difference from the usual picture. On the CPU, just the `Cells` that are not zero."""

    background: Tensor

    def __init__(self, spec: Spec, backend: Backend, dtype: torch.dtype) -> None:
        super().__init__(spec, backend, dtype)
        self.register_buffer("background", torch.zeros(spec.shape, dtype=torch.uint8 if spec.pixels else torch.float32))

    def forward(self, obs: Tensor) -> Any:
        if self.fast:
            return sparse.pixel_cells(obs.contiguous().numpy(), self.background.numpy())
        return super().forward(obs.to(self.dtype) - self.background)

    def update(self, obs: Tensor) -> None:
        self.background.copy_(obs.median(0).values)


def encoder_for(
    net: Any, spec: Spec, backend: Backend, normalizer: Normalizer | None, dtype: torch.dtype = torch.float32
) -> tuple[Encoder, tuple[int, ...]]:
    """The encoder that a kind of network reads, and the shape that it gives."""
    shape, least = spec.shape, {"fruit": 1, "nature": 36, "compact": 36}.get(net, 0)
    if least and (len(shape) != 3 or min(shape[1:]) < least):
        needs = "images" + (f" of at least {least}x{least}" if least > 1 else "")
        raise UsageError(f"The {net} network needs {needs}, but {spec.name} has observations of shape {shape}.")
    if least > 1:
        encoder = (Foreground if net == "compact" else Blocks)(spec, backend, dtype)
        return encoder.to(backend.device), (16 * shape[0], shape[1] // 4, shape[2] // 4)
    return (normalizer or Encoder()).to(backend.device), shape


@kernel
def _add_sums(obs: np.ndarray, mean: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(obs)):
        for i in range(len(mean)):
            centred = obs[row, i] - mean[i]
            sums[0, i] += centred
            sums[1, i] += centred * centred


@kernel
def _blocks(quads: np.ndarray, out: np.ndarray) -> None:
    """`quads` is the images as words of four pixels. `out` takes float32 bits, or their upper half, which is bf16."""
    _, channels, height, columns = quads.shape
    moved = np.empty((height // 4, columns, 4 * channels), np.uint32)
    pixels, drop = moved.ravel().view(np.uint8), 32 - 8 * out.itemsize
    for image in range(len(quads)):
        for row in range(height // 4):
            for channel in range(channels):
                for column in range(columns):
                    for line in range(4):
                        moved[row, column, 4 * channel + line] = quads[image, channel, 4 * row + line, column]
        bits = out[image]
        for i in range(len(pixels)):
            bits[i] = np.float32(np.float32(pixels[i]) * np.float32(1 / 256)).view(np.uint32) >> drop
