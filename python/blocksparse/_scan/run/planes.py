"""Between a trace's tensors and an engine's, which are real: a complex tensor is two planes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..capture.trace import Slot, Trace
from ..trees import Leaves


def split(tensors: Leaves) -> Leaves:
    if not any(map(Tensor.is_complex, tensors)):
        return tensors
    return [
        plane
        for tensor in tensors
        for plane in (
            torch.view_as_real(tensor.resolve_conj()).unbind(-1) if tensor.is_complex() else (tensor,)
        )
    ]


def joined(trace: Trace, slots: Sequence[Slot], planes: Iterable[Tensor]) -> Leaves:
    rest = iter(planes)
    return [
        torch.complex(next(rest), next(rest)) if trace.types[slot.index].dtype.is_complex else next(rest)
        for slot in slots
    ]
