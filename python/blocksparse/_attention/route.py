"""The one place that decides what runs a call's forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._backend import fall_back
from .._patterns import BlockPattern2d
from . import flex, gathered, native, ops
from .call import TENSORS, Call
from .layouts import check_indices, checked_offsets
from .modes import is_traced, is_transformed, needs_gradient


def attend(
    call: Call, patterns: Sequence[BlockPattern2d], with_statistics: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, in the dtype of `q` or a wider one, and its statistics if they are wanted.

    `patterns` are the call's static patterns, if it has nothing else.
    """
    if call.dropout_p > 0:
        if not is_traced(call[:TENSORS]):
            # A refused call must leave the generator as it was.
            checked_offsets(call)
            if call.indices is not None:
                check_indices(call.indices)
        call = call._replace(seeds=torch.randint(2**32, (2,), device=call.q.device))
    if call.backend == "auto" and not with_statistics and call.q.device.type in flex.DEVICES:
        flexed = flex.attend(call, patterns)
        if flexed is not None:
            return flexed, None
    if call.backend != "torch" and not call.q.is_cpu:
        call = call._replace(backend="torch")
    if is_transformed(call):
        if call.backend != "torch":
            fall_back(
                "attention", "it is under a torch.func transform or forward-mode autograd", call.backend
            )
        return gathered.forward(call, may_read_values=False)
    if is_traced(call[:TENSORS]):
        return ops.traced(call)
    if needs_gradient(call):
        return ops.differentiable(call)
    if call.backend == "torch":
        return gathered.forward(call)
    return native.forward(call)[:2] if with_statistics else (native.result(call), None)
