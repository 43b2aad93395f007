"""From a network's outputs to continuous actions."""

import torch
from torch import Tensor

from fastrl.envs.spec import Spec


class ActionScale:
    """Maps outputs of -1 to 1 onto the bounds of continuous actions. With one bound, 0 lies 1 inside it."""

    def __init__(self, spec: Spec, scale: bool, device: torch.device) -> None:
        low, high = (torch.tensor(spec.actions.get(side, []), dtype=torch.float64) for side in ("low", "high"))
        floored, capped = (scale & (bound.abs() < 1e6) for bound in (low, high))  # a huge bound means none
        half = torch.where(floored & capped, (high - low) / 2, 1)
        centre = torch.where(floored, low + half, torch.where(capped, high - half, 0))
        self.table = torch.stack([centre, half]).to(device, torch.float32)
        # The outputs that give the lowest and the highest action.
        self.bounds = tuple(((torch.stack([low, high]) - centre) / half).nan_to_num().to(device, torch.float32))
        self._terms = tuple(self.table) if (centre != 0).any() or (half != 1).any() else None

    def __call__(self, outputs: Tensor) -> Tensor:
        return torch.addcmul(self._terms[0], outputs, self._terms[1]) if self._terms else outputs
