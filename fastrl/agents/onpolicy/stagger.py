"""Chooses envs to restart, so that each batch sees every part of an episode.

Envs whose episodes have one length stay in step for ever. A batch that is shorter than an episode then sees only one
part of it, and each update undoes what earlier ones learned about the other parts.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.envs.base import BatchedEnv
from fastrl.kernels.rows import as_arrays, on_card


def envs_to_restart(env: BatchedEnv, batch_length: int) -> Tensor:
    """Returns which envs [N] to restart before a batch of this many steps each. Usually it is none.

    If the phases were spread evenly, a certain number of episodes would begin in each batch. So many are taken from the
    largest group of envs that are in step, if that is clearly larger. Nothing is read back from a GPU.
    """
    live = env.episodes.running, env.episodes.gathered()[1]
    xp: Any = torch if on_card(live) else np  # on arrays this small, numpy is several times faster than torch
    ages, lengths = (table[:, 1] for table in (live if xp is torch else as_arrays(live)))
    ordered = ages.int().sort().values if xp is torch else np.sort(ages)
    sizes = (xp.searchsorted(ordered, ordered, side="right") - xp.searchsorted(ordered, ordered)) * (
        ordered >= batch_length
    )
    largest, longest = sizes.argmax()[None], lengths.max()
    length = xp.where(longest > 0, longest, env.time_limit or 0)
    share = xp.ceil(len(ages) * batch_length / xp.maximum(length, ordered[largest]).clip(min=1))
    group = (ages == ordered[largest]) & (sizes[largest] > 1.5 * share) & (length > 0)
    return torch.asarray(group & (group.cumsum(0) <= share))
