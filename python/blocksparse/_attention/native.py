"""The Rust kernel."""

from collections.abc import Sequence

from torch import Tensor

from .._native import attention as native
from .._runtime import as_capsule, empty
from .call import Call, Saved
from .layouts import layout_of

Layout = native.Layout


def _dense(tensor: Tensor | None) -> object:
    return None if tensor is None else as_capsule(tensor.contiguous())


def _inputs(call: Call, layout: Layout) -> tuple[object, ...]:
    q, k, v, bias, alibi, key_mask = call[:6]
    return (
        layout,
        as_capsule(q.float() if q.itemsize == 2 else q),
        as_capsule(k),
        as_capsule(v),
        None if bias is None else as_capsule(bias.expand(*q.shape[:3], k.shape[2])),
        None if alibi is None else _dense(alibi),
        None if key_mask is None else _dense(key_mask),
        call.factor,
        call.normalize,
        call.softcap,
        None if call.seeds is None else (call.dropout_p, call.seeds.tolist()),
    )


def result(call: Call) -> Tensor:
    """`forward` for a call that needs nothing else."""
    shape = call.output_shapes()[0]
    out = empty(shape, call.dtype)
    if shape[0] and shape[1] and shape[2]:
        native.forward(_inputs(call, layout_of(call)), as_capsule(out), None)
    return out


def forward(call: Call) -> tuple[Tensor, Tensor, Layout | None]:
    """The result, its statistics, and the layout, which saves `backward` from planning again."""
    dtype, (out_shape, statistics_shape) = call.dtype, call.output_shapes()
    out, statistics, layout = empty(out_shape, dtype), empty(statistics_shape, dtype), None
    if all(statistics_shape):
        layout = layout_of(call)
        native.forward(_inputs(call, layout), as_capsule(out), as_capsule(statistics))
    return out, statistics, layout


def backward(call: Call, saved: Saved, wanted: Sequence[bool], layout: Layout | None) -> list[Tensor | None]:
    """For a call with at least one query."""
    # The kernel gives each query's term of the gradient of its head's slope.
    shapes = call.q.shape, call.k.shape, call.v.shape, getattr(call.bias, "shape", ()), (*call.q.shape[:3], 1)
    *gradients, terms = (
        empty(shape, call.dtype) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )
    views = _dense(saved.out), _dense(saved.statistics), as_capsule(saved.grad_out), _dense(saved.grad_total)
    inputs = _inputs(call, layout or layout_of(call))
    native.backward(inputs, views, [_dense(gradient) for gradient in (*gradients, terms)])
    return [*gradients, None if terms is None else terms.sum((0, 2, 3))]
