import numpy as np

from benchmarks import optima, suite


def test_the_rules_of_a_pass():
    assert suite.holds(np.array([8.0, 10]), 10.9) and not suite.holds(np.array([8.0, 10]), 11.1)
    assert suite.keeps_its_gain(-200, -290, random=-1200) and not suite.keeps_its_gain(-200, -310, random=-1200)
    good, bad = {"missed": None}, {"missed": "time"}
    runs = ([good] * 4 + [bad], [good] * 3 + [bad] * 2, [good] * 3)
    assert [suite.verdict(some, 5) for some in runs] == ["pass", "FAIL", "not run"]


def test_a_row_of_the_table_counts_a_missed_time_as_for_ever():
    table = suite.table("suite", suite.ROWS[:2])
    runs = [{"train_seconds": 0.1 * seed, "missed": None if seed else "time"} for seed in range(5)]
    _, row, total = table.rows(list(zip(table.jobs, runs, strict=False)))
    assert row == ("dqn", "CartPole-v1", "475", 1, "0.3", "4 of 5", "time", "pass") and total[-1] == "**1 of 1**"


def test_dynamic_programming_gives_a_tasks_best_and_worst_return():
    next_state = np.tile([0, 1, 2], (optima.STATES, 1))
    task = optima.Task(next_state, next_state * 2.0 - 1, next_state == 2, time_limit=4)
    assert (task.extreme(np.max), task.extreme(np.min)) == (1 + 1 + 1 + 3, -4)
