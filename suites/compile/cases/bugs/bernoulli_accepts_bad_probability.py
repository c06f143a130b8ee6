"""Bernoulli sampling accepts probabilities outside the unit interval, which eager rejects."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/185246"
SHOWS_AS = {"cpu": ["missing-error"]}
PLATFORMS = ["cpu"]  # On a GPU, eager fails with an assertion on the device.
TIER = "full"


def fn(prob: Tensor) -> Any:
    return torch.bernoulli(prob)


def inputs() -> tuple[object, ...]:
    return (torch.tensor([1.0, 3.0, -2.0, 0.0]),)
