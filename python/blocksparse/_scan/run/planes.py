"""Between a trace's tensors and an engine's, which are real: a complex tensor is two planes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..capture.trace import Slot, Trace
from ..trees import Leaves


def split(tensors: Leaves) -> Leaves:
    if not any(map(Tensor.is_complex, tensors)):
        return tensors
    planes: Leaves = []
    for each in tensors:
        if each.is_complex():
            planes += torch.view_as_real(each.resolve_conj() if each.is_conj() else each).unbind(-1)
        else:
            planes.append(each)
    return planes


def joined(trace: Trace, slots: Sequence[Slot], planes: Iterable[Tensor]) -> Leaves:
    rest = iter(planes)
    return [
        torch.complex(next(rest), next(rest)) if trace.types[slot.index].dtype.is_complex else next(rest)
        for slot in slots
    ]
