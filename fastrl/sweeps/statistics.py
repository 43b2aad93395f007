"""What the seeds of a sweep say together."""

import collections
from typing import Any

import numpy as np

_RESAMPLES = 2000


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Returns the mean along the last axis, without the lowest and the highest quarter (rounded down) of the values."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def spread(values: list[float]) -> dict[str, Any]:
    """Returns the interquartile mean with its 95% bootstrap interval, and the median and the range."""
    array = np.sort(values)  # so that the interval does not depend on their order
    resampled = interquartile_mean(np.random.default_rng(0).choice(array, (_RESAMPLES, len(array))))
    return {
        "iqm": float(interquartile_mean(array)),
        "interval": np.percentile(resampled, [2.5, 97.5]).tolist() if len(array) > 1 else None,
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
    returns, (low, high) = group["eval_return"], group["eval_return"]["range"]
    info = "".join(f"; {key} IQM {_with_interval(values, ',.4g')}" for key, values in group["eval_info"].items())
    seconds = group["train_seconds"]["median"]
    return (
        f"eval return IQM {_with_interval(returns, ',.2f')}, median {returns['median']:,.2f} ({low:,.2f} to "
        f"{high:,.2f}) over {group['seeds']} seed(s){info}; median {seconds:,.1f} s of training"
    )


def _with_interval(figures: dict[str, Any], style: str) -> str:
    interval = figures["interval"] and " to ".join(format(edge, style) for edge in figures["interval"])
    return format(figures["iqm"], style) + (f" (95% bootstrap interval {interval})" if interval else "")
