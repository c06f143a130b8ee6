"""The backward pass rereads a buffer after its in-place update, so the gradient uses the new value."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/pull/197039"
SHOWS_AS = {"cpu": ["grad"]}
TIER = "full"


def fn(x: Tensor, running: Tensor) -> Any:
    out = (x * (running + 1)).sin()
    running.mul_(0.5)
    return out


def inputs() -> tuple[object, ...]:
    return torch.randn(10).requires_grad_(), torch.randn(10)
