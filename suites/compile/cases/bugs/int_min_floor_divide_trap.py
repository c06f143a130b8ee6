"""Floor-dividing the smallest int32 by minus one kills the process where eager wraps."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/184406"
FIXED_IN = {"cpu": "2.13.0"}
SHOWS_AS = {"cpu": ["crash"]}
PLATFORMS = ["cpu"]  # The trap is the CPU's.
TIER = "full"


def fn(top: Tensor, bottom: Tensor) -> Any:
    return top // bottom


def inputs() -> tuple[object, ...]:
    return torch.tensor([9, -(2**31), 4], dtype=torch.int32), torch.tensor([2, -1, -3], dtype=torch.int32)
