"""Independent random streams from one seed."""

import zlib

import numpy as np


def seeds(seed: int, purpose: str, count: int) -> np.ndarray:
    """`count` seeds below 2**31 (envpool's limit). Nearby seeds and other purposes give unrelated ones."""
    words = np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(count)
    return (words >> 1).astype(np.int64)


def derive(seed: int, purpose: str) -> int:
    return int(seeds(seed, purpose, 1)[0])
