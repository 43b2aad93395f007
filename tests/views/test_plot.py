from pathlib import Path

import numpy as np
import pytest
import tomli_w

from fastrl import UsageError
from fastrl.views.plot import band, plot


def write_run(path, returns, **settings):
    Path(path).mkdir(parents=True)
    Path(path, "config.toml").write_text(tomli_w.dumps({"agent": "dqn", "env": "A-v0", "seed": 0} | settings))
    rows = [f"{100 * i},{i / 2},{value},{-i}" for i, value in enumerate(returns, 1)]
    Path(path, "metrics.csv").write_text("\n".join(["env_steps,train_seconds,eval_return,return_mean", *rows, ""]))


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_seeds_share_a_median_curve_and_envs_get_panels():
    for seed, returns in enumerate([[1, "", 3], [2, "", 9], [7, "", 4]]):
        write_run(f"s/lr=1/seed-{seed}", returns, seed=seed, lr=1, threads=seed + 1)
    write_run("s/lr=2/seed-0", [5, 6], lr=2)
    write_run("s/other", [0, 1], env="B-v0", env_kwargs={"size": 3})
    first, second = plot(["s"], Path("s.png"), x="seconds").axes
    assert legend(first) == ["lr=1 (3 seeds, range)", "lr=2/seed-0"] and second.get_title() == "B-v0 size=3"
    assert first.lines[0].get_xydata().tolist() == [[0.5, 2], [1.5, 4]]
    assert set(first.collections[0].get_paths()[0].vertices[:, 1]) == {1, 7, 3, 9}


def test_a_seed_that_reached_its_target_keeps_its_value_and_others_drop_out():
    curves = [np.array([[0, 1], [0, 10]]), np.array([[0, 2], [0, 4]]), np.array([[0, 4], [0, 4]])]
    x, low, middle, high = band(curves, [True, False, False])
    assert (x.tolist(), low.tolist(), middle.tolist()) == ([0, 1, 2, 4], [0, 1, 2, 4], [0, 2, 4, 7])
    assert band(curves, [False] * 3)[0].tolist() == [0, 1, 2] and high.tolist() == [0, 10, 10, 10]


def test_names_stay_text_and_a_repeated_seed_is_not_pooled():
    for name in ("_a $x^$", "b"):
        write_run(name, [1], env="$\\frac$")
    with Path("b/metrics.csv").open("a") as file:
        file.write("200,1")  # cut short by a kill
    (axes,) = plot(["_a $x^$", "b"], Path("out.svg")).axes
    assert legend(axes) == ["_a $x^$", "b"] and axes.get_ylabel() == "training return"


@pytest.mark.parametrize(
    ("folder", "out", "options", "message"),
    [
        ("nowhere", "a.png", {}, "holds no run"),
        ("run", "a.txt", {}, "must end in"),
        ("run", "nowhere/a.png", {}, "Cannot write"),
        ("run", "a.png", {"metric": "return_man"}, "Did you mean return_mean"),
        ("run", "a.png", {"labels": ["a", "b"]}, "2 labels for 1"),
    ],
)
def test_mistakes_are_named(folder, out, options, message):
    write_run("run", [1, 2])
    with pytest.raises(UsageError, match=message):
        plot([folder], Path(out), **options)


def test_curves_that_do_not_overlap_make_one_point():
    curves = [np.array([[10.0], [1]]), np.array([[11.0], [5]]), np.array([[15.0], [2]])]
    assert np.ravel(band(curves, [False] * 3)).tolist() == [11, 1, 2, 5]
