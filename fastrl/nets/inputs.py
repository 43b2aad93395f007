"""From observations to a network's inputs: running normalisation for numbers, and fast paths for pixels."""

import numpy as np
import torch
from torch import Tensor, nn

from fastrl import kernels
from fastrl.kernels import kernel


class Encoder(nn.Module):
    """Pixels to [0, 1], and other observations as they are. Subclasses keep what they learn in buffers."""

    def forward(self, obs: Tensor) -> Tensor:
        return obs / 255 if obs.dtype == torch.uint8 else obs

    def update(self, obs: Tensor) -> None:
        """Learns from a batch of observations. Encoding alone never does."""

    def __call__(self, obs: Tensor) -> Tensor:
        return self.forward(obs)  # nn.Module's hooks would cost more than most encodings


class Normalizer(Encoder):
    """(obs - mean) / deviation over everything seen, clipped. A feature that has never varied is only centred."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, shape: tuple[int, ...], clip: float | None = 10.0) -> None:
        super().__init__()
        self.clip = clip
        for name, size in (("count", ()), ("mean", shape), ("variance", shape)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("shift", torch.zeros(shape))

    def forward(self, obs: Tensor) -> Tensor:
        x = torch.addcmul(self.shift, obs, self.scale)
        return x if self.clip is None else x.clamp_(-self.clip, self.clip)

    def update(self, obs: Tensor) -> None:
        centred = obs.double() - self.mean
        self.merge(len(obs), centred.sum(0), centred.square().sum(0))

    def merge(self, count: int | Tensor, total: Tensor, squares: Tensor) -> None:
        """Adds observations given as sums of their distances, and squared distances, from the present mean."""
        before = self.count.clone()
        self.count += count
        drift = total / self.count
        self.variance.copy_(((self.variance * before + squares) / self.count - drift.square()).clamp(min=0))
        self.mean += drift
        deviation = self.variance.sqrt()
        self.scale.copy_(torch.where(deviation > 1e-12 + 1e-6 * self.mean.abs(), 1 / deviation, 1))
        self.shift.copy_(-self.mean * self.scale)


class Blocks(Encoder):
    """Images as channels-last 4x4 blocks, [B, 16 C, H / 4, W / 4], less a fixed background.

    An 8x8 convolution of stride 4 over pixels is a 2x2 one over blocks, which CPUs and GPUs run several times faster.
    Pixels are divided by 256, so they are exact in bf16.
    """

    background: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, subtract_background: bool) -> None:
        super().__init__()
        self.dtype, self.subtract_background = dtype, subtract_background
        self.register_buffer("background", torch.zeros(shape[1] // 4, shape[2] // 4, 16 * shape[0]))
        self._fast = kernels.serve(torch.device("cpu")) and shape[2] % 4 == 0

    def _blocks(self, obs: Tensor) -> Tensor:
        rows, columns, _ = self.background.shape
        cut = obs[:, :, : 4 * rows, : 4 * columns].unflatten(3, (columns, 4)).unflatten(2, (rows, 4))
        return cut.permute(0, 2, 4, 1, 3, 5).flatten(3)

    def forward(self, obs: Tensor) -> Tensor:
        if self._fast and obs.is_cpu and obs.dtype == torch.uint8:
            out = torch.empty(len(obs), *self.background.shape, dtype=self.dtype)
            bits = out.view(torch.uint16 if self.dtype == torch.bfloat16 else torch.uint32).flatten(1)
            _blocks(obs.contiguous().numpy().view(np.uint32), self.background.numpy().ravel(), bits.numpy())
        else:
            out = ((self._blocks(obs) - self.background) / (256 if obs.dtype == torch.uint8 else 1)).to(self.dtype)
        return out.permute(0, 3, 1, 2)

    def update(self, obs: Tensor) -> None:
        if self.subtract_background:
            self.background.copy_(self._blocks(obs).median(0).values)


@kernel
def _blocks(quads: np.ndarray, background: np.ndarray, out: np.ndarray) -> None:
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
        for i in range(len(pixels)):
            value = np.float32((np.float32(pixels[i]) - background[i]) * np.float32(1 / 256))
            out[image, i] = value.view(np.uint32) >> drop
