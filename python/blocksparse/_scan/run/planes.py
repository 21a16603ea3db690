"""Between a trace's tensors and an engine's, which are real: a complex tensor is two planes."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from ..capture.trace import Slot, Trace
from ..trees import Leaves

Gradients = list[Tensor | None]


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


def split_gradients(trace: Trace, slots: Sequence[Slot], gradients: Iterable[Tensor | None]) -> Gradients:
    planes: Gradients = []
    for slot, each in zip(slots, gradients, strict=True):
        planes += [None] * (1 + trace.type(slot).dtype.is_complex) if each is None else split([each])
    return planes


def joined_gradients(trace: Trace, slots: Sequence[Slot], planes: Iterable[Tensor | None]) -> Gradients:
    """One missing plane of two is zeros."""
    rest, gradients = iter(planes), []
    for slot in slots:
        first = next(rest)
        if trace.type(slot).dtype.is_complex:
            if (second := next(rest)) is not None:
                first = torch.complex(torch.zeros_like(second) if first is None else first, second)
            elif first is not None:
                first = torch.complex(first, torch.zeros_like(first))
        gradients.append(first)
    return gradients


def joined(trace: Trace, slots: Sequence[Slot], planes: Iterable[Tensor]) -> Leaves:
    """Where no plane is missing, no tensor is."""
    return cast("Leaves", joined_gradients(trace, slots, planes))
