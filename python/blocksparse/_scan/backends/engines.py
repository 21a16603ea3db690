"""Which engine serves a `backend` argument on a device."""

import torch

from ..errors import Declined
from ..run.engine import Engine
from .cpu import CPU

_CPU_DEVICE = torch.device("cpu")


def engine_for(backend: str, device: torch.device) -> Engine:
    """`auto` leaves the CUDA kernel alone until that has passed its tests on a real GPU."""
    # Comparing devices takes a tenth of the time that reading `type` does.
    if (device == _CPU_DEVICE or device.type == "cpu") and backend != "parallel":
        return CPU
    if backend != "native":
        from .parallel import PARALLEL

        return PARALLEL
    if device.type != "cuda":
        raise Declined(f"the tensors are on {device}, and there is a native engine for the CPU and CUDA only")
    from .cuda import Cuda

    return Cuda(device)
