"""Makes the best leg of a search the run in its folder."""

import filecmp
import json
import shlex
import shutil
from contextlib import closing
from typing import Any

from fastrl.agents.registry import family, name_of
from fastrl.config import code, options
from fastrl.config.run import ENVS
from fastrl.config.values import from_table, holds_code, parse, read_file, to_table
from fastrl.errors import UsageError
from fastrl.runs import curve, scoring
from fastrl.runs.config import SHARED, evaluated_env
from fastrl.runs.files import replacing
from fastrl.runs.folder import CHECKPOINT, CONFIG, EVENTS, RUN_FILES, SUMMARY, RunFolder
from fastrl.runs.policy import load
from fastrl.tuning.results import Leg
from fastrl.tuning.space import Space


def install(home: RunFolder, leg: Leg, space: Space, threads: int | None) -> dict[str, Any]:
    """Copies a leg's files into the search's folder, and returns its summary there.

    The leg has the highest of many noisy scores, so it is scored again on episodes that no trial has played.
    """
    source, given = home.path / leg.name, space.fixed
    summary, config = json.loads((source / SUMMARY).read_bytes()), read_file(source / CONFIG)
    fields = options.fields(family(space.agent).options)
    functions = {key: x for key, x in given.items() if key in fields and (callable(x) or code.is_reference(x))}
    env, env_kwargs = evaluated_env({key: given.get(key) for key in ENVS})
    few = summary["eval_episodes"] < space.evaluation["eval_episodes"]  # The env is too slow for more.
    policy = load(source, agent=space.agent, **functions)
    episodes = summary["eval_episodes"] if few else given.get("eval_episodes")
    with scoring.using_threads(threads) as threads, closing(scoring.source_for(policy, env, env_kwargs)) as envs:
        score = scoring.figures(scoring.score(policy, envs, episodes, summary["seed"], threads))
    is_best = summary["best_eval_return"] == summary["eval_return"]
    for key in ("eval_return", "eval_return_se", "eval_info"):
        unscored = dict.fromkeys(score[key]) if key == "eval_info" else None
        summary[f"best_{key}"] = score[key] if is_best else unscored
        summary[key] = score[key]
    summary |= {"eval_episodes": score["episodes"], "eval_cut_episodes": score["eval_cut_episodes"]}
    summary |= {"agent": leg.agent, "command": command(leg, space, home)}
    for name in set(RUN_FILES) - {CONFIG, SUMMARY}:
        if (source / name).exists():
            with replacing(home.path / name) as partial:
                shutil.copyfile(source / name, partial)
    if (source / EVENTS).exists():
        shutil.copytree(source / EVENTS, home.path / EVENTS, dirs_exist_ok=True)
    config = {key: x for key, x in config.items() if key not in ("seconds", "threads")} | {"steps": leg.env_steps}
    curve.draw_run(home.path, config, space.env)
    home.write_summary(summary)
    home.write_config(config)
    return summary


def remove(home: RunFolder, leg: Leg | None) -> None:
    """Clears the winner away so that the search can go on. The trials still hold it, unless it was trained further."""
    if not (home.path / CONFIG).exists():
        return
    if not leg or not filecmp.cmpfiles(home.path, home.path / leg.name, [CHECKPOINT], shallow=False)[0]:
        raise UsageError(f"The run in {home.path} is no longer among its search's trials. Choose another --out.")
    for name in RUN_FILES:
        (home.path / name).unlink(missing_ok=True)
    shutil.rmtree(home.path / EVENTS, ignore_errors=True)


def command(leg: Leg, space: Space, home: RunFolder) -> str:
    """Returns the command that trains a leg's policy again."""
    fields, agent = options.fields(*SHARED, family(space.agent).options), name_of(space.agent)
    settings = {"env": None} | from_table(to_table(space.fixed)) | leg.settings | {"steps": leg.env_steps}
    words = [word for key, value in settings.items() for word in _words(key, value, options.kind(fields[key]))]
    if None in words:
        words = ["--config", str(home.path / CONFIG)]
    return shlex.join(["fastrl", "train", agent, *map(str, words)])


def _words(name: str, value: Any, kind: Any) -> list[str | None]:
    """Returns a setting as flags. None stands for a value that only a file can hold."""
    flag = name.replace("_", "-")
    if kind is bool:
        return [f"--{'' if value else 'no-'}{flag}"]
    if holds_code(value) and isinstance(value, str):
        return [f"--{flag}", "MODULE:NAME"]
    if isinstance(value, dict):
        texts = {key: _text(item) for key, item in value.items()}
        return [f"--{flag}", *(text and f"{key}={text}" for key, text in texts.items())]
    return [f"--{flag}", *map(str, value if isinstance(value, list | tuple) else [value])]


def _text(value: Any) -> str | None:
    """Returns a word that the command line reads as this value, if there is one."""
    wanted = to_table({"value": [value]})
    return next((x for x in (str(value), repr(value)) if x and to_table({"value": [parse(x)]}) == wanted), None)
