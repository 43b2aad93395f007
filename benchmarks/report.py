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
    if unit == "steps/s" and (missed := samples.count(0)):
        return f"{_number(median(samples))} {unit} ({missed} of {len(samples)} runs did not learn, and count as 0)"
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


def _table(measured):
    rows = [["", "fastrl", "Beside", "Ratio", "Aim", "CPU"]]
    rows += [[*_row(contest, results), cpu.partition(" ")[2]] for contest, cpu, results in measured]
    columns = [column for column in range(6) if any(row[column] for row in rows[1:])]
    return [[row[column] for column in columns] for row in rows]


def fill(page, name, rows):
    """Puts a table between `<!-- name -->` and the next `<!-- end -->`."""
    table = "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
    pattern = f"(<!-- {name} -->\n).*?(<!-- end -->)"
    page.write_text(re.sub(pattern, lambda found: found[1] + table + found[2], page.read_text(), flags=re.DOTALL))


def _chart(tables):
    figure = Figure(figsize=(8, 8), layout="constrained")
    axes, labels = figure.add_subplot(), []
    for name, legend in (("compiled", "same work, compiled peers"), ("work", "same work"), ("score", "time to score")):
        contests = [contest for contest, *_ in tables[name] if contest.other]
        ratios = [ratio(contest, results) for contest, _, results in tables[name] if contest.other]
        bars = axes.barh(range(len(labels), len(labels) + len(ratios)), [r - 1 for r in ratios], left=1, label=legend)
        axes.bar_label(bars, [f"{_number(r)}x" for r in ratios], padding=3)
        labels += [f"{contest.title.replace('`', '')}  vs {contest.other.label}" for contest in contests]
    axes.set_yticks(range(len(labels)), labels, size=9)
    axes.set(xscale="log", xlabel="times faster than the peer, on the same two cores", xmargin=0.15)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "peers.png", dpi=110)


def _latest(contest, by_cpu):
    """The last CPU on which every side was measured, if any."""
    keys = {side.key for side in contest.sides}
    return [(contest, cpu, results) for cpu, results in by_cpu.items() if keys <= results.keys()][-1:]


def write(by_cpu):
    tables = {name: [row for c in contests for row in _latest(c, by_cpu)] for name, contests in TABLES.items()}
    for name, measured in tables.items():
        if measured:
            fill(DOCS / "performance.md", name, _table(measured))
    _chart(tables)
