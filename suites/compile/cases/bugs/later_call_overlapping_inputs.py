"""A graph built for separate inputs is reused when a later call's inputs overlap, and misses the write."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/139789"
SHOWS_AS = {"cpu": ["value"]}
TIER = "full"


def fn(written: Tensor, read: Tensor) -> Any:
    written.sub_(10)
    return written * read


def inputs() -> tuple[object, ...]:
    return torch.arange(5.0), torch.arange(5.0) + 1


def more_inputs() -> list[tuple[object, ...]]:
    shared = torch.arange(8.0)
    return [(shared[:5], shared[3:])]
