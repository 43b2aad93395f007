"""A table holds the samples of one code on one machine, and says when that code is not the checkout's."""

import math
import shutil
import subprocess

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import ablation, atari, compare, ours, store, suite, tables
from benchmarks.compare import Contest, Side

SOURCE = '''"""A module."""
__version__ = "1"
def f(x):
    """A docstring
    of two lines."""
    return x + "#"  # a comment
'''
PAGE = "Before\n<!-- squares -->\n<!-- end -->\nBetween\n<!-- other -->\n<!-- end -->\n"


@pytest.fixture
def source(monkeypatch, tmp_path):
    """Gives the one file of a package that stands in for fastrl, with a store and a page of its own."""
    (tmp_path / "package").mkdir()
    (file := tmp_path / "package" / "module.py").write_text(SOURCE)
    (tmp_path / "page.md").write_text(PAGE)
    monkeypatch.setattr(store, "PACKAGE", file.parent)
    monkeypatch.setattr(store, "_code_in", store._code_in.__wrapped__)  # edits come faster than a file's clock ticks
    for name, value in (("PUBLISHED", tmp_path / "results"), ("SCRATCH", tmp_path), ("PAGES", [tmp_path / "page.md"])):
        monkeypatch.setattr(tables, name, value)
    return file


def squares(calls, stop_at=None):
    def measure(job):
        if job == stop_at:
            raise KeyboardInterrupt
        calls.append(job)
        return job**2

    return tables.Table("squares", [0, 2, 3], measure, lambda done: [("Job", "Square"), *done])


def page():
    return tables.PAGES[0].read_text()


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("a comment", "another\n\n# and more", True),
        ("two lines", "more\nthan two", True),
        ('"1"', '"2"', True),
        ('"#"', '"#!"', False),
        ("x +", "x *", False),
    ],
)
def test_the_hash_follows_the_code_and_not_its_prose(source, old, new, same):
    before = store.code_hash()
    source.write_text(SOURCE.replace(old, new))
    assert (store.code_hash() == before) == same


def test_a_stopped_run_goes_on_and_only_its_own_part_of_the_page_changes(source):
    calls = []
    with pytest.raises(SystemExit, match="goes on"):
        tables.run(squares(calls, stop_at=3))
    assert "Only 2 of 3" in page()
    tables.run(squares(calls))
    assert calls == [0, 2, 3] and "Only" not in page() and "older" not in page()
    assert f"at code {store.code_hash()}, with {store.here().machine}." in page()
    assert page().endswith("| 0 | 0 |\n| 2 | 4 |\n| 3 | 9 |\n<!-- end -->\nBetween\n<!-- other -->\n<!-- end -->\n")


def test_a_table_is_marked_once_the_code_changes(source):
    tables.run(table := squares([]))
    source.write_text("y = 1")
    tables.publish(table)
    assert "for older code" in page() and "| 3 | 9 |" in page()


@pytest.mark.parametrize("change", ["code", "machine"])
def test_samples_of_another_code_or_machine_replace_them_all(source, monkeypatch, change):
    tables.run(squares([]))
    other = store.here()._replace(**{change: "other"})
    monkeypatch.setattr(store, "here", lambda device: other)
    monkeypatch.setattr(store, "code_hash", lambda: other.code)
    with pytest.raises(SystemExit):
        tables.run(table := squares([], stop_at=2))
    assert table.done() == [(0, 0)] and len(table.results().path.read_text().splitlines()) == 1


def test_a_sample_is_not_kept_if_the_code_changed_under_it(source):
    table = squares([])._replace(measure=lambda job: source.write_text("y = 1"))
    with pytest.raises(SystemExit, match="source changed"):
        tables.run(table)
    assert not table.done()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_samples_from_a_machine_without_git_get_their_commit_later(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        tables.run(table := squares([]))
    for words in ("init", "add .", "-c user.name=a -c user.email=a@b commit --no-gpg-sign -m a"):
        assert "commit" not in page()
        subprocess.run(["git", *words.split()], cwd=source.parent, check=True, capture_output=True)
        tables.publish(table)
    assert f"at commit {store.commit()}," in page() and "None" not in page()


def test_a_variant_leaves_the_published_table_as_it_is(source, capsys):
    tables.run(table := squares([]))
    before = page(), table.done()
    tables.run(table.with_jobs([5]))
    assert (page(), table.done()) == before and "| 5 | 25 |" in capsys.readouterr().out


def test_one_tables_fault_does_not_stop_the_next(source, monkeypatch):
    both = [squares([])._replace(name="other", measure=lambda job: 1 / 0), squares([])]
    monkeypatch.setattr(command, "TABLES", {table.name: table for table in both})
    with pytest.raises(SystemExit, match="failed: other"):
        command.main(["other", "squares"])
    assert "| 3 | 9 |" in page()


@pytest.mark.parametrize("name", command.TABLES)
def test_each_table_has_one_place_in_the_docs_and_can_be_written(name):
    table = command.TABLES[name]
    assert sum(path.read_text(encoding="utf-8").count(f"<!-- {name} -->") for path in tables.PAGES) == 1
    header, *body = table.rows(done) if (done := table.done()) else [()]
    assert all(len(row) == len(header) for row in body)


def test_a_time_to_score_and_its_wall_time_each_get_a_row():
    contest = Contest("s", [Side("Race", "", {})], (Side("SB3", "", {}),))
    _, training, wall = compare.rows([(contest, [[[1, 4], [2, 5], [math.inf] * 2], [[40, 45]]])])
    assert training == ["Race", "2 s (1 to missed)", "SB3: 40 s", "**20x**"]
    assert wall == ["The same, launch to exit", "5 s (4 to missed)", "SB3: 45 s", "**9x**"]


def test_an_ablation_takes_the_geometric_mean_over_seeds_and_then_rows():
    first, second = suite.ROWS[:2]
    costs = [(first, 0, 10, 20), (first, 1, 10, 80), (second, 0, 10, 10)]
    done = [
        (ablation.Job(row, seed, change), {"cost": cost, "missed": cost == 80})
        for row, seed, *pair in costs
        for change, cost in zip(("", "lr=1"), pair, strict=True)
    ]
    assert list(ablation.rows(done))[1] == ("dqn", "lr=1", "2.00", "1, beside 0", "CartPole-v1 4.00, Acrobot-v1 1.00")


def test_atari_scores_are_normalised_between_random_and_human_play():
    assert [atari.normalised("Pong", points) for points in (-20.7, -3.05, 14.6)] == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize(
    ("main", "flags", "published"),
    [
        (atari.main, "pong", True),
        (atari.main, "pong --seconds 600", False),
        (atari.main, "--preset wide", False),
        (suite.main, "--held-out", True),
        (suite.main, "--agents ppo", False),
        (suite.main, "--seeds 100", False),
    ],
)
def test_only_the_usual_setup_is_published(monkeypatch, main, flags, published):
    found = []
    monkeypatch.setattr(tables, "run", lambda table, again=False: found.append(table.published))
    main(flags.split())
    assert found == [published]


@pytest.mark.parametrize(
    ("main", "flags", "message"),
    [
        (atari.main, "--device cuda", "cuda was asked for"),
        (atari.main, "--seconds 0", "at least 1"),
        (command.main, "pears", "unknown tables: pears"),
    ],
)
def test_bad_arguments_are_refused(capsys, monkeypatch, main, flags, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        main(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_both_times_come_from_one_run_of_each_seed():
    side = Side("", "ours.time_to_score", {"agent": "es", "env": "CartPole-v1", "score": 100, "seeds": 2})
    (samples,) = compare.take_turns(Contest("s", [side]))
    assert len(samples) == 2 and all(0 < trained < whole for trained, whole in samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (ours.update_milliseconds, ("trpo", "Pendulum-v1")),
        (ours.bare_rates, ("trpo", "Hopper-v5")),
        (ours.sac_update_rates, (64, 2)),
    ],
)
def test_the_measurements_that_use_private_code_still_run(function, arguments):
    assert 0 < next(function(*arguments)) < math.inf
