"""An int64 range times a large constant overflows as if it were int32."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/183901"
SHOWS_AS = {"cpu": ["value"]}
TIER = "full"


def fn(x: Tensor) -> Any:
    return torch.arange(6, device=x.device) * torch.tensor([1_900_000_000], device=x.device) + x


def inputs() -> tuple[object, ...]:
    return (torch.zeros(6, dtype=torch.int64),)
