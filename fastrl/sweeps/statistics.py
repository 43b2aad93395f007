"""What the seeds of a sweep say together."""

import collections
import math
from typing import Any

import numpy as np


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Returns the mean along the last axis, without the lowest and the highest quarter (rounded down) of the values."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def _interval(ordered: np.ndarray) -> list[float]:
    """Returns the 95% interval of a trimmed mean (Tukey and McLaughlin, 1963). With no trimming, it is Student's.

    A bootstrap would be far too narrow for a few seeds, as it never leaves their range.
    """
    count, cut = len(ordered), len(ordered) // 4
    kept, winsorized = count - 2 * cut, ordered.clip(ordered[cut], ordered[-1 - cut])
    error = math.sqrt(count * winsorized.var() / (kept * (kept - 1)))
    return [float(interquartile_mean(ordered) + side * _student_t(kept - 1) * error) for side in (-1, 1)]


def _student_t(degrees: int) -> float:
    """Returns the 97.5% quantile. The angle arctan(t / sqrt(degrees)) has the density cos^(degrees - 1)."""
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def spread(values: list[float]) -> dict[str, Any]:
    """Returns the interquartile mean with its 95% interval, and the median and the range."""
    array = np.sort(values)
    return {
        "iqm": float(interquartile_mean(array)),
        "interval": _interval(array) if len(array) > 1 else None,
        "median": float(np.median(array)),
        "range": [float(array[0]), float(array[-1])],
    }


def by_group(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Takes the entries of results.json. Returns the figures of each point of the grid, over its finished seeds."""
    groups = collections.defaultdict(list)
    for result in results:
        if result["status"] == "finished" and result["summary"]["eval_return"] is not None:
            groups[result["run"].rpartition("/")[0] or result["summary"]["env"]].append(result["summary"])
    return [_figures(name, summaries) for name, summaries in groups.items()]


def _figures(name: str, summaries: list[dict[str, Any]]) -> dict[str, Any]:
    info = collections.defaultdict(list)
    for summary in summaries:
        for key, value in summary.get("eval_info", {}).items():
            if value is not None:
                info[key].append(value)
    return {
        "group": name,
        "seeds": len(summaries),
        **{key: spread([summary[key] for summary in summaries]) for key in ("eval_return", "train_seconds")},
        "eval_info": {key: spread(values) for key, values in info.items()},
    }


def describe(group: dict[str, Any]) -> str:
    """Returns the figures of one group in words."""
    returns = group["eval_return"]
    median, low, high = map(_rounded, (returns["median"], *returns["range"]))
    info = "".join(f"; {key} IQM {_with_interval(values)}" for key, values in group["eval_info"].items())
    seconds = group["train_seconds"]["median"]
    return (
        f"eval return IQM {_with_interval(returns)}, median {median} ({low} to {high}) over {group['seeds']} "
        f"seed(s){info}; median {seconds:,.1f} s of training"
    )


def verdict(groups: list[dict[str, Any]]) -> str:
    """Names the group with the highest return, and those whose intervals overlap its own. It needs two groups."""
    best, *others = sorted(groups, key=lambda group: -group["eval_return"]["iqm"])

    def interval(group: dict[str, Any]) -> list[float]:
        return group["eval_return"]["interval"] or [-math.inf, math.inf]

    close = [group["group"] for group in others if interval(group)[1] >= interval(best)[0]]
    if not close:
        return f"Best: {best['group']}. Its interval lies above all the others."
    if not best["eval_return"]["interval"]:
        return f"Best: {best['group']}, but one seed gives no interval. More --seeds would tell."
    return f"Best: {best['group']}, but its interval overlaps that of {'; '.join(close)}. More --seeds would tell."


def _with_interval(figures: dict[str, Any]) -> str:
    interval = figures["interval"] and " to ".join(map(_rounded, figures["interval"]))
    return _rounded(figures["iqm"]) + (f" (95% interval {interval})" if interval else "")


def _rounded(value: float) -> str:
    """Returns four significant digits, or a larger number whole."""
    return format(value, "z,.0f" if abs(value) >= 1000 else "z,.4g")
