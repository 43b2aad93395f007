import pytest

from benchmarks import atari


def test_scores_are_normalised_between_random_and_human_play():
    assert [atari.normalised("Pong", points) for points in (-20.7, -3.05, 14.6)] == pytest.approx([0, 0.5, 1])


def test_it_goes_on_where_it_was_stopped_and_repeats_runs_whose_settings_changed(capsys, monkeypatch):
    def attempt(job):
        games.append(job.game)
        if len(games) == 2:
            raise KeyboardInterrupt
        points = atari.BASELINES[job.game][job.game != "Alien"]
        return {"eval_return": points, "env_steps": 5000, "cpu": "AMD EPYC, AVX2"}

    games = []
    monkeypatch.setattr(atari, "attempt", attempt)
    monkeypatch.setitem(atari.STUDIES, "games", atari.STUDIES["games"][:3])
    for _ in range(3):
        atari.main(["--out", "results.jsonl"])
    assert games == ["Alien", "Amidar", "Amidar", "Assault"]
    assert "EPYC, AVX2\n**Median of 3** | 5k |  |  |  | **1.00** | \nMean |  |  |  |  | 0.67" in capsys.readouterr().out
    monkeypatch.setitem(atari.CHANGES, "", {"lr": 0.5})
    atari.main(["--out", "results.jsonl"])
    assert games[4:] == ["Alien", "Amidar", "Assault"]
