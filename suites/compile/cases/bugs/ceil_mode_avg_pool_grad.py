"""The overhanging last window of a ceil-mode average pool gets too small a gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/198119"
SHOWS_AS = {"cpu": ["grad"]}
TIER = "full"


def fn(signal: Tensor) -> Any:
    return F.avg_pool1d(signal, kernel_size=4, stride=3, ceil_mode=True)


def inputs() -> tuple[object, ...]:
    return (torch.randn(2, 3, 9).requires_grad_(),)
