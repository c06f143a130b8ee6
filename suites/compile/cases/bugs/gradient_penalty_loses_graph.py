"""A gradient taken with create_graph inside the function comes back without its graph."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/181581"
SHOWS_AS = {"cpu": ["grad"]}
TIER = "full"


def fn(x: Tensor, weight: Tensor) -> Any:
    (slope,) = torch.autograd.grad((x @ weight).sum(), x, create_graph=True)
    return slope


def inputs() -> tuple[object, ...]:
    return torch.randn(3, 4).requires_grad_(), torch.randn(4, 2).requires_grad_()
