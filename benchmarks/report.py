"""Turns the samples into the tables and the chart of docs/performance.md."""

import math
import re
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.contests import TABLES
from fastrl.perf.display import short

DOCS = Path(__file__).parent.parent / "docs"


def _number(x):
    return "missed" if x == math.inf else short(x) if x >= 1000 else f"{x:.3g}"


def _figure(samples, unit):
    spread = f" ({_number(min(samples))} to {_number(max(samples))})" if len(samples) > 1 else ""
    return f"{_number(median(samples))} {unit}{spread}"


def ratio(contest, results):
    """How many times better fastrl is."""
    ours, other = median(results[contest.ours.key]), median(results[contest.other.key])
    return ours / other if contest.higher_is_better else other / ours


def _row(contest, results):
    ours = results[contest.ours.key]
    cells = [contest.title, _figure(ours, contest.unit), "", "", ""]
    if contest.other:
        times = ratio(contest, results)
        cells[2:4] = (
            f"{contest.other.label}: {_figure(results[contest.other.key], contest.unit)}",
            f"**{_number(times)}x**",
        )
        met, aim = contest.aim and times >= contest.aim, f"{contest.aim}x"
    elif contest.aim:
        met = median(ours) >= contest.aim if contest.higher_is_better else median(ours) <= contest.aim
        aim = f"{_number(contest.aim)} {contest.unit}"
    if contest.aim:
        cells[4] = aim if met else f"{aim}, **not met**"
    return cells


def _table(contests, results):
    rows = [
        ["", "fastrl", "Beside", "Ratio", "Aim"],
        ["---"] * 5,
        *(_row(contest, results) for contest in contests),
    ]
    columns = [column for column in range(5) if column < 2 or any(row[column] for row in rows[2:])]
    return "".join(f"| {' | '.join(row[column] for column in columns)} |\n" for row in rows)


def _chart(tables, results):
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes, labels = figure.add_subplot(), []
    for name, legend in (("score", "time to score"), ("work", "same work")):
        contests = [contest for contest in tables[name] if contest.other]
        ratios = [ratio(contest, results) for contest in contests]
        bars = axes.barh(
            range(len(labels), len(labels) + len(ratios)),
            [r - 1 for r in ratios],
            left=1,
            label=legend,
        )
        axes.bar_label(bars, [f"{_number(r)}x" for r in ratios], padding=3)
        labels += [f"{contest.title.replace('`', '')}  vs {contest.other.label}" for contest in contests]
    axes.set_yticks(range(len(labels)), labels, size=9)
    axes.set(
        xscale="log",
        xlabel="times faster than the peer, on the same two cores",
        xmargin=0.15,
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "peers.png", dpi=110)


def write(results):
    """Each table goes between its `<!-- name -->` and the next `<!-- end -->`."""
    page = DOCS / "performance.md"
    text = page.read_text()
    tables = {
        name: [c for c in contests if all(side.key in results for side in (c.ours, c.other) if side)]
        for name, contests in TABLES.items()
    }
    for name, contests in tables.items():
        text = re.sub(
            f"(<!-- {name} -->\n).*?(<!-- end -->)",
            rf"\g<1>{_table(contests, results)}\2",
            text,
            flags=re.DOTALL,
        )
    page.write_text(text)
    if any(contest.other for contest in tables["score"] + tables["work"]):
        _chart(tables, results)
