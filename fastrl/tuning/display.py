"""A search as a live table, and as a plot of score against time."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import box
from rich.live import Live
from rich.table import Column, Table

from fastrl.runs.files import replacing
from fastrl.runs.progress import open_console
from fastrl.runs.summary import describe_mean
from fastrl.tuning.results import Leg
from fastrl.tuning.search import Search

_ROWS = 8


@contextlib.contextmanager
def watching(search: Search, title: str, quiet: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each leg. A terminal gets a live table, and a log a line for each new leader."""
    console, leader = open_console(quiet), search.results.best()
    console.print(title)

    def announce() -> None:
        nonlocal leader
        if (best := search.results.best()) and best is not leader:
            leader = best
            console.print(f"{best.wall_seconds:5.1f} s  {best.agent}: {_score(best)}  {_settings(best)}")

    if console.is_terminal and not quiet:
        with Live(console=console, get_renderable=lambda: _table(search), refresh_per_second=2):
            yield lambda: None
    else:
        yield announce
        console.print(_table(search), soft_wrap=False, width=120)
    failed = {leg.error: leg for leg in reversed(search.results.legs) if leg.error}
    for error, leg in itertools.islice(reversed(failed.items()), 3 if search.results.best() else 0):
        console.print(f"Trial {leg.trial} of {leg.agent} failed: {error}")


def _table(search: Search) -> Table:
    latest = search.results.latest()
    failed = sum(leg.error is not None for leg in latest)
    title = f"{search.clock():.0f} of {search.seconds:g} s, {len(latest)} trials" + f", {failed} failed" * bool(failed)
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("return", "trained", "steps")]
    settings = Column("settings", overflow="fold")
    table = Table("trial", "agent", *numbers, settings, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for leg in search.results.peaks()[:_ROWS]:
        figures = _score(leg), f"{leg.train_seconds:.1f} s", f"{leg.env_steps:,}"
        table.add_row(str(leg.trial), leg.agent, *figures, _settings(leg))
    return table


def _score(leg: Leg) -> str:
    return describe_mean(leg.eval_return or 0.0, leg.eval_return_se)


def _settings(leg: Leg) -> str:
    return " ".join(f"{key}={value}".replace(" ", "") for key, value in leg.settings.items()) or "defaults"


def plot(path: Path, legs: list[Leg], env: str, fresh: float) -> None:
    """Draws each leg's score at the time when it ended, the best so far, and the winner's score on fresh episodes."""
    import numpy as np
    from matplotlib.figure import Figure

    legs = [leg for leg in legs if leg.eval_return is not None]
    times, scores = np.array([(leg.wall_seconds, leg.eval_return) for leg in legs]).T
    axes = (figure := Figure(figsize=(8, 4.5), layout="constrained")).add_subplot()
    for agent in dict.fromkeys(leg.agent for leg in legs):
        own = [leg.agent == agent for leg in legs]
        axes.scatter(times[own], scores[own], s=16, label=agent)
    axes.step(times, np.maximum.accumulate(scores), "k", where="post", linewidth=1, label="best so far")
    axes.axhline(fresh, color="gray", linestyle="--", label="the winner, on fresh episodes")
    if span := scores.max() - np.percentile(scores, 25):  # A few very poor trials would flatten the rest.
        axes.set_ylim(
            min(fresh, max(scores.min(), scores.max() - 2 * span)) - span / 20, max(fresh, scores.max()) + span / 20
        )
    axes.set(xlabel="seconds", ylabel="greedy return", xlim=(0, None))
    axes.set_title(env, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", loc="lower right")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=110)
