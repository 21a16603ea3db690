"""The Rust kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._native import attention as native
from .._runtime import as_array, empty
from .call import Call, Saved
from .layouts import layout_of


def _dense(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else as_array(tensor.contiguous())


def _inputs(call: Call) -> tuple[object, ...]:
    q, k = call.q, call.k
    settings = {
        "scale": call.factor,
        "normalize": call.normalize,
        "is_bfloat16": k.dtype == torch.bfloat16,
        "dropout": None if call.seeds is None else (call.dropout_p, call.seeds.tolist()),
    }
    return (
        layout_of(call).core,
        as_array(q.float() if q.itemsize == 2 else q),
        as_array(k),
        as_array(call.v),
        None if call.bias is None else as_array(call.bias.expand(*q.shape[:3], k.shape[2])),
        _dense(call.alibi),
        None if call.key_mask is None else _dense(call.key_mask.view(torch.uint8)),
        _dense(call.document_ids),
        settings,
    )


def forward(call: Call) -> tuple[Tensor, Tensor]:
    dtype, (out_shape, statistics_shape) = call.dtype, call.output_shapes()
    out, statistics = empty(out_shape, dtype), empty(statistics_shape, dtype)
    if all(statistics_shape):
        native.forward(_inputs(call), as_array(out), as_array(statistics))
    return out, statistics


def backward(call: Call, saved: Saved, wanted: Sequence[bool]) -> list[Tensor | None]:
    """For a call with at least one query."""
    # The kernel gives each query's term of the gradient of its head's slope.
    shapes = call.q.shape, call.k.shape, call.v.shape, getattr(call.bias, "shape", ()), (*call.q.shape[:3], 1)
    *gradients, terms = (
        empty(shape, call.dtype) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )
    arrays = _dense(saved.out), _dense(saved.statistics), as_array(saved.grad_out), _dense(saved.grad_total)
    native.backward(_inputs(call), arrays, [_dense(gradient) for gradient in (*gradients, terms)])
    return [*gradients, None if terms is None else terms.sum((0, 2, 3))]
