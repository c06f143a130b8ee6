"""From the third call on, a Huber threshold derived from a changing float keeps an earlier value."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/197889"
SHOWS_AS = {"cpu": ["value"]}
TIER = "full"


def fn(guess: Tensor, truth: Tensor, scale: float) -> Any:
    return F.huber_loss(guess * scale, truth, delta=scale + 0.25)


def inputs() -> tuple[object, ...]:
    return torch.linspace(-5, 5, 9), torch.ones(9), 0.5


def more_inputs() -> list[tuple[object, ...]]:
    return [(torch.linspace(-5, 5, 9), torch.ones(9), scale) for scale in (1.5, 2.5, 4.0)]
