"""Reports as TensorBoard events."""

import math
from pathlib import Path
from typing import Any

from fastrl.errors import require


class EventWriter:
    """Does nothing unless it is `wanted`."""

    def __init__(self, wanted: bool) -> None:
        self._library = require("torch.utils.tensorboard", "tensorboard") if wanted else None
        self._writer: Any = None

    def open(self, folder: Path, first_new_step: int) -> None:
        """TensorBoard hides the earlier events from `first_new_step` on, which a resumed run reports again."""
        if self._library:
            self._writer = self._library.SummaryWriter(folder.absolute(), purge_step=first_new_step, flush_secs=5)

    def add(self, row: dict[str, float]) -> None:
        if self._writer:
            for name, value in row.items():
                if name != "env_steps" and not math.isnan(value):
                    self._writer.add_scalar(name, value, row["env_steps"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
