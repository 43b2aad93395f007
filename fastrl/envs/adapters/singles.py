"""A batch of single Gymnasium envs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastrl.backend.transfer import download
from fastrl.envs import masks
from fastrl.envs import observations as layouts
from fastrl.envs.adapters.groups import Group
from fastrl.envs.adapters.host import HostEnv, View, replaced
from fastrl.envs.adapters.instance import Outcome
from fastrl.envs.base import EnvSource, Request, RowStep, Step
from fastrl.errors import UsageError
from fastrl.seeding import seeds


class GymnasiumEnv(HostEnv):
    """Resets an env within the step that ends its episode, so every row is a transition."""

    def __init__(self, source: EnvSource, request: Request, group: Group) -> None:
        super().__init__(source, request._replace(num_envs=len(group)))
        self.group, self.time_limit, self._all = group, request.time_limit, range(len(group))

    def _call(self, method: str, rows: Sequence[int], arguments: Iterable[Any]) -> list[Any]:
        self.group.send(method, rows, arguments)
        return self.group.recv()

    def _stack(self, views: Sequence[View], rows: Any = None) -> View:
        """Returns the raw views of the envs `rows`, or of all, as one encoded view."""
        obs = self._encode(layouts.stack(self.spec.observations, [view.obs for view in views]), rows)
        if not self.spec.masked:
            return View(obs)
        nothing = np.zeros(self.spec.action_size, bool)
        rows = np.array([nothing if view.mask is None else view.mask for view in views])
        return View(obs, masks.encode(self.spec, rows, len(views), check=False))

    def reset(self, same_seed: int = 1, again: bool = False) -> Tensor:
        each = seeds(self._reset_seed(again), "envs", self.num_envs)[np.arange(self.num_envs) // same_seed]
        with self._blame():
            view = self._stack(self._call("reset", self._all, each.tolist()))
        return self._finish_reset(view)

    def restart(self, chosen: Tensor) -> Tensor:
        view, rows = self._view, download(chosen).nonzero()[0]
        if len(rows):
            with self._blame():
                view = replaced(view, rows, self._stack(self._call("reset", rows.tolist(), [None] * len(rows)), rows))
        return self._finish_reset(view, chosen)

    def send(self, actions: Tensor) -> None:
        self.group.send("step", self._all, self._decode(actions, self.num_envs))

    def recv(self) -> Step:
        with self._blame():
            outcomes = self.group.recv()
            views, reward, terminated, done = _columns(outcomes)
            view = final = self._stack(views)
            if len(rows := done.nonzero()[0]):
                view = replaced(final, rows, self._stack([outcomes[row].first for row in rows], rows))
        if self.spec.masked and (unknown := [row for row in rows.tolist() if views[row].mask is None]):
            self._notices.stand_in("final action mask")
            final = replaced(final, unknown, View(*(part[unknown] for part in self._view)))
        self._read_info(outcomes, done)
        return self._finish(view, final, reward, terminated, done)

    def step_rows(self, actions: Tensor, rows: Tensor) -> RowStep:
        ids = download(rows)
        decoded = self._decode(actions, len(ids))
        with self._blame():
            outcomes = self._call("play", ids.tolist(), decoded)
            views, reward, _, done = _columns(outcomes)
            view = self._stack(views, ids)
        return self._finish_rows(rows, ids, view, reward, done, self._read_info(outcomes, done))

    def _read_info(self, outcomes: list[Outcome], done: np.ndarray) -> Any:
        offered = (key for outcome in outcomes for key in outcome.offered)
        return self._note_info(done, lambda ended: [outcomes[i].info for i in ended], offered)

    def picture(self) -> np.ndarray:
        return drawn(self.spec.name, lambda: self._call("render", [0], [None])[0])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor | None:
        """With its seed restored, an env that only evaluates goes on to the episodes that it would have met anyway."""
        super().load_state_dict(state)
        self._seed = state.get("seed", self._seed)
        return None

    def close(self) -> None:
        if not self.closed:
            self.group.close(self._failed)
            super().close()


def _columns(outcomes: list[Outcome]) -> tuple[Sequence[View], np.ndarray, np.ndarray, np.ndarray]:
    views, reward, terminated, done, *_ = zip(*outcomes, strict=True)
    with np.errstate(over="ignore"):  # a reward too large for float32 is refused as infinite
        return views, np.array(reward, np.float32), np.array(terminated), np.array(done)


def drawn(name: str, render: Any) -> np.ndarray:
    """Returns the picture that `render()` gives of the env `name`, or the first if it gives several."""
    try:
        frame = render()
    except Exception as error:
        if isinstance(error, NotImplementedError) and not str(error):  # as Gymnasium's base classes raise it
            raise UsageError(f"{name} cannot be drawn. Give it a render() that returns an RGB array.") from error
        remedy = ". Without a display, set MUJOCO_GL=egl." if "OpenGL" in str(error) else ""
        raise UsageError(f"{name} cannot be drawn: {type(error).__name__}: {error}{remedy}") from error
    if isinstance(frame, list | tuple) and len(frame) and np.ndim(frame[0]) != 2:
        frame = frame[0]
    picture = layouts.to_numpy(frame)
    if picture.ndim not in (3, 4):
        raise UsageError(f"{name} cannot be drawn: its render() gives no image in rgb_array mode.")
    picture = picture * 255.0 if picture.dtype.kind in "fb" and picture.max() <= 1 else picture
    return np.array(picture[0] if picture.ndim == 4 else picture, np.uint8)
