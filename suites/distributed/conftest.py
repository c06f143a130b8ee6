"""Every test runs over gloo on the CPU, and over NCCL or RCCL on all the GPUs where there are several."""

from __future__ import annotations

from collections.abc import Iterator

import pytest
import torch

from ..device import gpu_count
from .group import Group

# Three, since with two ranks a message sent the wrong way round a ring still arrives.
_GLOO_RANKS = 3


@pytest.fixture(scope="session", params=["gloo", "nccl"])
def group(request: pytest.FixtureRequest, device: torch.device) -> Iterator[Group]:
    gpus = gpu_count() if device.type == "cuda" else 0
    if request.param == "nccl" and gpus < 2:
        assert gpus or device.type == "cpu", "the platform has GPUs, and torch sees none"
        pytest.skip(f"NCCL and RCCL need a GPU for each of 2 ranks; there are {gpus}")
    ranks = Group(request.param, gpus if request.param == "nccl" else _GLOO_RANKS)
    yield ranks
    ranks.close()
