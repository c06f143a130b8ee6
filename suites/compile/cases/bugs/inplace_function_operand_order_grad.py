"""An in-place Function on a view that reads another argument first gives wrong and lost gradients."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/184113"
SHOWS_AS = {"cpu": ["grad"]}


class ShiftInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Tensor, shift: Tensor) -> Any:
        tripled = shift * 3
        block.add_(tripled)
        ctx.mark_dirty(block)
        return block

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad, grad * 3


def fn(x: Tensor, shift: Tensor) -> Any:
    hidden = x.sin()
    ShiftInPlace.apply(hidden.view(3, 4), shift)  # type: ignore[no-untyped-call]
    return hidden


def inputs() -> tuple[object, ...]:
    return torch.randn(12).requires_grad_(), torch.randn(3, 4).requires_grad_()
