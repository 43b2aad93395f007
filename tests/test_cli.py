import json
import subprocess
import sys
from pathlib import Path

import pytest

from fastrl.cli import main


def test_train_then_eval(capsys):
    main("train dqn --env DeepSea-v0 --env-kwargs size=4 --steps 2e3 --hidden 16 8 --no-double --out run".split())
    assert "steps/s" in capsys.readouterr().out
    config = Path("run/config.toml").read_text()
    assert "double = false" in config and "size = 4" in config and "steps = 2000\n" in config
    main("eval run --episodes 7 --seed 3 --json".split())
    result = json.loads(capsys.readouterr().out)
    assert len(result["returns"]) == 7
    assert result["mean_return"] == pytest.approx(json.loads(Path("run/summary.json").read_text())["eval_return"])


def test_a_dry_run_prints_the_config_and_writes_nothing(capsys):
    words = "train ppo --env CartPole-v1 --steps 64 --batch-steps 64 --env-kwargs max_episode_steps=5 --out run".split()
    main([*words, "--dry-run"])
    printed = capsys.readouterr()
    assert not list(Path().iterdir()) and printed.err.startswith("Using the CPU, because")
    main(words)
    assert printed.out == Path("run/config.toml").read_text()


def test_the_help_shows_defaults_and_says_which_depend_on_the_task(capsys):
    with pytest.raises(SystemExit, match="0"):
        main("train dqn --help".split())
    text = " ".join(capsys.readouterr().out.replace("│", "").split())
    assert "between checkpoints. (default: 600)" in text and "The network. (default: mlp; depends on the task)" in text


def test_envs_lists_every_backend(capsys):
    main(["envs"])
    lines = {tuple(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {("native", "Fruit-v0"), ("envpool", "Pong-v5"), ("gymnasium", "Acrobot-v1")} < lines


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train dqn --env Pong-v6", "Pong-v5"),
        ("train dqn --env cartpole-v1", "Did you mean CartPole-v1"),
        ("train dqn --env Pendulum-v1", "continuous actions"),
        ("train dqn --env Pong-v5 --backend native", "not built in"),
        ("train dqn --env nowhere:Env-v0", "Cannot import 'nowhere'"),
        ("train dqn --env nowhere:Env", "Work in the folder that holds the module"),
        ("train dqn --env shop.py", "is module:Name"),
        ("train dqn --env collections:Counter", "must be a subclass of gymnasium.Env"),
        ("train dqn", "Name an env"),
        ("train td3 --env Fruit-v0", "Unknown agent"),
        ("trian dqn", "Did you mean train"),
        ("train dqn --env CartPole-v1 --gamma 1.5", "gamma must be at most 1"),
        ("train dqn --env CartPole-v1 --lr nan", "lr must be a finite number"),
        ("train dqn --env CartPole-v1 --num-envs 0", "num_envs must be at least 1"),
        ("train dqn --env CartPole-v1 --steps 1.5", "steps must be a whole number"),
        ("train dqn --env CartPole-v1 --replay rnak", "Did you mean rank"),
        ("train dqn --env CartPole-v1 --batch-size 64 --capacity 10", "cannot exceed capacity"),
        ("train dqn --env CartPole-v1 --net nature", "needs images"),
        ("train dqn --env CartPole-v1 --target-return 5 --eval-episodes 3", "at least 20"),
        ("train dqn --env CartPole-v1 --config missing.toml", "Cannot read missing.toml"),
        ("train dqn --env Pong-v5 --capacity 1e9", "needs 7,0"),
        ("train dqn --env Fruit-v0 --batchsize 3", "--batchsize"),
        ("train dqn --env CartPole-v1 --hidden 1e6 1e6", "smaller network"),
        ("train dqn --env ALE/Pnog-v5", "Pong-v5"),
        ("eval nowhere", "no policy"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_2(capsys, command, message):
    with pytest.raises(SystemExit) as exit:
        main(command.split())
    assert exit.value.code == 2 and message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_help_does_not_load_torch():
    command = [sys.executable, *"-X importtime -m fastrl train dqn --help".split()]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "--replay-ratio" in result.stdout and " torch\n" not in result.stderr


def test_a_users_module_in_the_working_folder():
    Path("mine.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=5)\n"
    )
    program = Path(sys.executable).with_name("fastrl")
    subprocess.run([program, *"train dqn --env mine:Mine-v0 --steps 64 --out run --quiet".split()], check=True)
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["backend"], summary["eval_return"]) == ("gymnasium", 5)
