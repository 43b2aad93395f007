"""Pictures of the built-in envs, each drawn from one observation."""

import math

import numpy as np
from PIL import Image, ImageDraw

_SIDE = 320
_NIGHT, _SEA, _PALE, _RED, _GOLD = "#1b2230", "#123a5c", "#e6e9ef", "#f0604d", "#f2c14e"
RED, GOLD = _RED, _GOLD


def _canvas(colour: str, width: int = _SIDE, height: int = _SIDE) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (width, height), colour)
    return image, ImageDraw.Draw(image)


def _cell(row: int, column: int, size: int) -> tuple[float, float, float, float]:
    side = _SIDE / size
    return column * side, row * side, column * side + max(side - 1, 1), row * side + max(side - 1, 1)


def fruit(obs: np.ndarray) -> Image.Image:
    (image, pen), size = _canvas(_NIGHT), obs.shape[-1]
    for row, column in np.argwhere(obs[0]):
        if row == size - 1:
            pen.rectangle(_cell(row, column, size), _GOLD)
        else:
            pen.ellipse(_cell(row, column, size), _RED)
    return image


def deep_sea(obs: np.ndarray) -> Image.Image:
    (image, pen), size = _canvas(_SEA), len(obs)
    for row in range(size - 1):  # the cells above the diagonal cannot be reached
        pen.rectangle((_cell(row, row + 1, size)[0], _cell(row, 0, size)[1], _SIDE + 1, _cell(row, 0, size)[3]), _NIGHT)
    pen.rectangle(_cell(size - 1, size - 1, size), _GOLD)
    for row, column in np.argwhere(obs):
        pen.ellipse(_cell(row, column, size), _PALE)
    return image


def cartpole(obs: np.ndarray) -> Image.Image:
    (image, pen), track, pole = _canvas(_NIGHT, 480, 240), 180, 110
    x, angle = 240 + 90 * float(obs[0]), float(obs[2])
    pen.line((0, track + 12, 480, track + 12), _PALE)
    pen.rectangle((x - 24, track - 12, x + 24, track + 11), _GOLD)
    pen.line((x, track, x + pole * math.sin(angle), track - pole * math.cos(angle)), _RED, 7)
    return image


def pendulum(obs: np.ndarray) -> Image.Image:
    (image, pen), centre = _canvas(_NIGHT), _SIDE / 2
    tip = centre - 120 * float(obs[1]), centre - 120 * float(obs[0])
    pen.line((centre, centre, *tip), _PALE, 7)
    pen.circle((centre, centre), 6, _GOLD)
    pen.circle(tip, 16, _RED)
    return image


PICTURES = {"Fruit-v0": fruit, "DeepSea-v0": deep_sea, "CartPole-v1": cartpole, "Pendulum-v1": pendulum}
