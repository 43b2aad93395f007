"""The learning curve. It draws on a bare Figure, so matplotlib's backend and pyplot are never touched."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fastrl.runs.files import replacing

_LONGEST_SETTING = 200  # an env's arguments may hold a whole data set
_LINES = {
    "return_mean": ("training, mean", "-"),
    "return_best": ("best member", ":"),
    "return_worst": ("worst member", ":"),
    "eval_return": ("greedy evaluation", ".-"),
}


def draw(path: Path, metrics: dict[str, list[float]], settings: dict[str, Any], env: str) -> None:
    figure = Figure(figsize=(8, 6))
    axes = figure.add_axes((0.1, 0.36, 0.87, 0.58))
    steps = np.array(metrics["env_steps"])
    for name, (label, style) in _LINES.items():
        if name in metrics:
            values = np.array(metrics[name])
            axes.plot(steps[~np.isnan(values)], values[~np.isnan(values)], style, label=label)
    axes.set(xlabel="steps", ylabel="return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_title(f"{settings['agent']} on {env}", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    words = "  ".join(f"{key}={value}".replace(", ", ",")[:_LONGEST_SETTING] for key, value in settings.items())
    listing = textwrap.fill(words, 130, break_on_hyphens=False)
    figure.text(0.03, 0.26, listing, va="top", size=6.8, family="monospace", parse_math=False)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
