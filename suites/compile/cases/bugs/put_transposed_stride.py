"""Out-of-place put on a column-major tensor returns row-major strides."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/198364"
SHOWS_AS = {"cpu": ["stride"]}
TIER = "full"


def fn(grid: Tensor, where: Tensor, what: Tensor) -> Any:
    return grid.put(where, what)


def inputs() -> tuple[object, ...]:
    return torch.randn(4, 3).t(), torch.tensor([2, 9]), torch.tensor([-5.0, 5.0])
