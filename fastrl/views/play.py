"""A saved policy's episodes, as pictures captioned with their rewards."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from fastrl.envs.base import BatchedEnv
from fastrl.runs.evaluate import greedy
from fastrl.runs.files import output_path
from fastrl.runs.policy import Policy, load
from fastrl.runs.scoring import find_env
from fastrl.seeding import derive
from fastrl.views import video

_LEAST_WIDTH, _CAPTION = 320, 48
_LEAST_SECONDS = 8  # unless told how many episodes to play


@dataclasses.dataclass(frozen=True)
class Moment:
    picture: np.ndarray
    episode: int
    step: int
    reward: float
    total: float
    done: bool


def moments(policy: Policy, env: BatchedEnv) -> Iterator[Moment]:
    """Yields the moments of one env, episode after episode, from each first observation to the last."""
    row = torch.zeros(1, dtype=torch.int64)
    for episode in itertools.count(1):
        obs, total = env.reset()[:1], 0.0
        policy.reset()
        yield Moment(env.picture(), episode, 0, 0.0, 0.0, False)
        for count in itertools.count(1):
            with torch.no_grad():
                action = greedy(policy.actor, obs, None if env.action_mask is None else env.action_mask[:1])
            step = env.step_rows(action, row)
            obs, reward, done = step.obs, float(step.reward), bool(step.done)
            total += reward
            yield Moment(env.picture(), episode, count, reward, total, done)
            if done:
                break


def caption(moment: Moment) -> Image.Image:
    """Small pictures are enlarged, and all are padded to the even sides that MP4 needs."""
    picture = Image.fromarray(moment.picture).convert("RGB")
    zoom = -(-_LEAST_WIDTH // picture.width)
    picture = picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
    frame = Image.new("RGB", (picture.width + picture.width % 2, _CAPTION + picture.height + picture.height % 2))
    frame.paste(picture, (0, _CAPTION))
    pen, font = ImageDraw.Draw(frame), ImageFont.load_default(16)
    pen.fontmode = "1"  # soft edges would use up a GIF's colours
    colour = "white" if not moment.reward else "#7ddc8b" if moment.reward > 0 else "#ff8a7a"
    pen.text((8, 4), f"episode {moment.episode}", "white", font)
    pen.text((160, 4), f"step {moment.step:,}", "white", font)
    pen.text((8, 25), f"reward {moment.reward:+z.4g}", colour, font)
    pen.text((160, 25), f"return {moment.total:,.5g}", "white", font)
    return frame


def play(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str] | None,
    window: bool = False,
    episodes: int | None = None,
    max_steps: int = 3000,
    fps: float | None = None,
    seed: int = 0,
    best: bool = False,
    net: Any = None,
    agent: Any = None,
    env: Any = None,
    env_kwargs: dict[str, Any] | None = None,
) -> list[Moment]:
    """Writes the episodes to `out`, shows them in a window, or both. Returns the last moment of each."""
    file = output_path(out, *video.WRITERS) if out else None
    policy = load(path, best=best, net=net, agent=agent)
    source = find_env(policy, env, env_kwargs)
    rate = fps or source.fps
    last: dict[int, Moment] = {}

    def frames(env: BatchedEnv) -> Iterator[Image.Image]:
        steps = 0
        for moment in moments(policy, env):
            last[moment.episode], steps = moment, steps + bool(moment.step)
            yield caption(moment)
            enough = moment.episode == episodes if episodes else steps >= _LEAST_SECONDS * rate
            if steps >= max_steps or (moment.done and enough):
                return

    with contextlib.closing(source.make(1, derive(seed, "play"), render=True)) as drawn:
        shown = video.in_window(frames(drawn), rate, source.spec.name) if window else frames(drawn)
        if file:
            video.write(file, shown, rate)
        else:
            for _ in shown:
                pass
    return list(last.values())
