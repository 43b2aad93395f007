"""The commands that read saved runs."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from fastrl.cli.flags import parse_into
from fastrl.config.options import option
from fastrl.errors import UsageError

_BEST = "Take the policy that evaluated best, not the latest."


@dataclasses.dataclass
class EvalFlags:
    episodes: int = option(20, "Episodes to play (20).", low=1)
    seed: int = option(0, "Seeds the envs (0).", low=0)
    best: bool = option(False, _BEST)
    json: bool = option(False, "Print JSON.")


def evaluate(args: Sequence[str]) -> None:
    """Score a saved policy."""
    path, flags = parse_into(EvalFlags, "eval", str(evaluate.__doc__), args, "dir")
    from fastrl.runs.policy import score

    returns = score(path, flags.episodes, flags.seed, flags.best)
    result = {"episodes": len(returns), "mean_return": returns.mean(), "std_return": returns.std()}
    if flags.json:
        print(json.dumps(result | {"eval_return": returns.mean(), "returns": returns.tolist()}))
    else:
        spread = f"deviation {returns.std():,.2f}, from {returns.min():,.2f} to {returns.max():,.2f}"
        print(f"Mean return {returns.mean():,.2f} over {len(returns)} episodes ({spread})")


@dataclasses.dataclass
class PlayFlags:
    out: str | None = option(None, "A .gif or .mp4 file to write.")
    window: bool = option(False, "Show the episodes live.")
    episodes: int | None = option(None, "Episodes to play; by default enough for eight seconds.", low=1)
    max_steps: int = option(3000, "Stop after this many steps in all (3000).", low=1)
    fps: float | None = option(None, "Steps shown in a second (25, or 8 on the built-in grids).", low=0.1, high=1000)
    seed: int = option(0, "Seeds the env (0).", low=0)
    best: bool = option(False, _BEST)


def play(args: Sequence[str]) -> None:
    """Watch a saved policy, as a GIF, an MP4 or a window."""
    path, flags = parse_into(PlayFlags, "play", str(play.__doc__), args, "dir")
    if not (flags.out or flags.window):
        raise UsageError("Give --out FILE.gif, --out FILE.mp4 or --window.")
    from fastrl.views import play as playing

    options: dict[str, Any] = vars(flags) | {"out": Path(flags.out) if flags.out else None}
    endings = playing.play(path, **options)
    returns = ", ".join(f"{last.total:,.5g}{'' if last.done else f' (cut at step {last.step:,})'}" for last in endings)
    print(f"Returns: {returns}.{f' Wrote {flags.out}' if flags.out else ''}")


@dataclasses.dataclass
class PlotFlags:
    out: str = option("", "A .png, .svg or .pdf file to write.")
    x: Literal["steps", "seconds"] = option("steps", "What to plot against (steps).")
    metric: str | None = option(None, "A column of metrics.csv; by default eval_return, or else return_mean.")
    labels: tuple[str, ...] = option((), "A name for each curve, in place of its folder's.")


def plot(args: Sequence[str]) -> None:
    """Draw the learning curves of runs and sweeps, with the median and a band across seeds."""
    folders, flags = parse_into(PlotFlags, "plot", str(plot.__doc__), args, "dir...")
    if not folders or not flags.out:
        raise UsageError("Name the folders and the file: fastrl plot DIR... --out FILE.png")
    from fastrl.views import plot as plotting

    plotting.plot(folders, Path(flags.out), flags.x, flags.metric, flags.labels)
    print(f"Wrote {flags.out}")


@dataclasses.dataclass
class ExportFlags:
    out: str = option("", "The .onnx file to write.")
    best: bool = option(False, _BEST)


def export(args: Sequence[str]) -> None:
    """Write a saved policy as an ONNX model."""
    path, flags = parse_into(ExportFlags, "export", str(export.__doc__), args, "dir")
    if not flags.out:
        raise UsageError("Name the file: fastrl export DIR --out FILE.onnx")
    from fastrl.views import export as exporting

    exporting.export(path, flags.out, best=flags.best)
    print(f"Wrote {flags.out}")
