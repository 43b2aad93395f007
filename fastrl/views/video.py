"""Where a stream of pictures goes: a GIF, an MP4 or a window."""

import os
from collections.abc import Iterator
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
from PIL import Image

from fastrl.errors import UsageError, require
from fastrl.runs.files import replacing

_FASTEST_GIF = 20  # milliseconds a frame; browsers slow shorter ones down


def _gif(path: Path, frames: Iterator[Image.Image], fps: float) -> None:
    reduced = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    next(reduced).save(path, save_all=True, append_images=reduced, duration=max(_FASTEST_GIF, 1000 / fps), loop=0)


def _mp4(path: Path, frames: Iterator[Image.Image], fps: float) -> None:
    with imageio.get_writer(path.absolute(), fps=fps, macro_block_size=2, quality=7) as writer:
        for frame in frames:
            writer.append_data(np.asarray(frame))


WRITERS = {".gif": _gif, ".mp4": _mp4}


def write(path: Path, frames: Iterator[Image.Image], fps: float) -> None:
    with replacing(path) as partial:
        WRITERS[path.suffix.lower()](partial, frames, fps)


def in_window(frames: Iterator[Image.Image], fps: float, title: str) -> Iterator[Image.Image]:
    """Shows each frame and passes it on, until they end or the window is closed."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    pygame = require("pygame", "window")
    try:
        pygame.display.init()
        if pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ:
            raise pygame.error("no display was found")
    except pygame.error as error:
        raise UsageError(f"Cannot open a window: {error}. Write a file with --out instead.") from None
    clock, screen = pygame.time.Clock(), None
    try:
        pygame.display.set_caption(f"fastrl: {title}")
        for frame in frames:
            screen = screen or pygame.display.set_mode(frame.size)
            screen.blit(pygame.image.frombytes(frame.tobytes(), frame.size, "RGB"), (0, 0))
            pygame.display.flip()
            yield frame
            if any(event.type == pygame.QUIT for event in pygame.event.get()):
                return
            clock.tick(fps)
    finally:
        pygame.display.quit()
