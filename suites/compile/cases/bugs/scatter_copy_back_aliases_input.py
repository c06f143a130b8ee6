"""A scatter result that is also copied into the input comes back sharing the input's storage."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/195451"
SHOWS_AS = {"cpu": ["alias"]}
TIER = "full"


def fn(cache: Tensor, entry: Tensor) -> Any:
    merged = torch.slice_scatter(cache, entry, 0, 2, 4)
    cache.copy_(merged)
    return merged


def inputs() -> tuple[object, ...]:
    return torch.randn(5, 3), torch.randn(2, 3)
