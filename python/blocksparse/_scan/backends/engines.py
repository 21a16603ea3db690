"""Which engine serves a `backend` argument on a device."""

import torch

from ..errors import Declined
from ..run.engine import Engine
from .cpu import CPU


def engine_for(backend: str, device: torch.device) -> Engine:
    if device.type == "cpu":
        return CPU
    raise Declined(f"the tensors are on {device}, and backend={backend!r} has no engine for that")
