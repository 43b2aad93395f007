"""What the pictures of the built-in envs share."""

from typing import Any

SIDE = 320
NIGHT, SEA, PALE, RED, GOLD = "#1b2230", "#123a5c", "#e6e9ef", "#f0604d", "#f2c14e"


def canvas(colour: str, width: int = SIDE, height: int = SIDE) -> tuple[Any, Any]:
    """Returns a Pillow image of one colour, and a pen that draws on it."""
    from PIL import Image, ImageDraw  # training does not need it

    image = Image.new("RGB", (width, height), colour)
    return image, ImageDraw.Draw(image)


def cell(row: float, column: float, size: int) -> tuple[float, float, float, float]:
    """Returns the left, top, right and bottom of a cell of a `size` by `size` grid."""
    side = SIDE / size
    return column * side, row * side, column * side + max(side - 1, 1), row * side + max(side - 1, 1)
