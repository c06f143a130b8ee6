"""An in-place autograd.Function on a view fails to compile when its forward reads another argument first."""

from typing import Any

import torch
from torch import Tensor

BUG = "https://github.com/pytorch/pytorch/issues/184113"
SHOWS_AS = {"cpu": ["crash", "grad"]}


class ScaleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Tensor, log_gain: Tensor) -> Any:
        gain = log_gain.exp()
        block.mul_(gain)
        ctx.mark_dirty(block)
        ctx.save_for_backward(log_gain)
        return block

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad * ctx.saved_tensors[0].exp(), None


def fn(x: Tensor, log_gain: Tensor) -> Any:
    hidden = x.sin()
    ScaleInPlace.apply(hidden.view(3, 4), log_gain)  # type: ignore[no-untyped-call]
    return hidden


def inputs() -> tuple[object, ...]:
    return torch.randn(12).requires_grad_(), torch.randn(3, 4)
