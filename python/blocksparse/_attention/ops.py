"""Ties the kernels to autograd and to torch's compilers.

Whatever traces a call sees an operator, and another for its backward. A plain eager call reaches the same
functions directly, since the dispatcher would cost as much as a step of decoding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import fall_back
from .._operators import define
from . import gathered, native
from .call import BASIC, DIFFERENTIABLE, EXTENDED, TENSORS, Call, Saved, Signature
from .modes import is_traced, why_backward_needs_torch


def traced(call: Call) -> tuple[Tensor, Tensor]:
    if call.is_extended():
        out, lse = torch.ops.blocksparse.extended_attention(*EXTENDED.arguments(call))
    else:
        out, lse = torch.ops.blocksparse.attention(*BASIC.arguments(call))
    return out, lse


def differentiable(call: Call) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = _Attention.apply(*call)
    return outputs


def _forward(call: Call) -> tuple[Tensor, Tensor, native.Layout | None]:
    return (*gathered.forward(call), None) if call.backend == "torch" else native.forward(call)


def _backward(
    call: Call, saved: Saved, wanted: Sequence[bool], layout: native.Layout | None = None
) -> list[Tensor]:
    """The wanted gradients only, in float32 or float64; autograd rounds them to their inputs' dtypes."""
    if call.backend == "torch" or not saved.statistics.numel():
        gradients = gathered.backward(call, saved, wanted)
    else:
        gradients = native.backward(call, saved, wanted, layout)
    return [gradient for gradient in gradients if gradient is not None]


def _save(ctx: Any, call: Call, output: Sequence[Tensor], layout: native.Layout | None = None) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*call[:TENSORS], *output)
    ctx.settings, ctx.layout = call[TENSORS:], layout


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_statistics: Tensor | None) -> tuple[Any, ...]:
    *tensors, out, statistics = ctx.saved_tensors
    call = Call(*tensors, *ctx.settings)
    if grad_out is None:
        grad_out = (out if grad_statistics is None else grad_statistics).new_zeros(()).expand(out.shape)
    # The shift is a constant: any value gives the same result.
    saved = Saved(out, statistics, grad_out, None if grad_statistics is None else grad_statistics[1])
    wanted = list(ctx.needs_input_grad[:DIFFERENTIABLE])

    if cause := why_backward_needs_torch(grad_out):
        if call.backend != "torch":
            fall_back("attention's backward", cause, call.backend)
        gradients = _backward(call._replace(backend="torch"), saved, wanted)
    elif not is_traced([*saved, *tensors]):
        gradients = _backward(call, saved, wanted, ctx.layout)
    elif call.is_extended():
        gradients = torch.ops.blocksparse.extended_attention_backward(
            *EXTENDED.arguments(call), *saved, wanted
        )
    else:
        gradients = torch.ops.blocksparse.attention_backward(*BASIC.arguments(call), *saved, wanted)
    # The graph may outlive its saved tensors, and a layout can be as large as they are.
    ctx.layout = None
    found = iter(gradients)
    return tuple(
        next(found) if index < DIFFERENTIABLE and is_wanted else None
        for index, is_wanted in enumerate(ctx.needs_input_grad)
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        call = Call(*arguments)
        out, statistics, layout = _forward(call)
        _save(ctx, call, (out, statistics), layout)
        return out, statistics

    backward = staticmethod(_differentiate)  # type: ignore[assignment]


def _fake_forward(signature: Signature, *arguments: Any) -> tuple[Tensor, ...]:
    call = signature.call(arguments)
    return tuple(call.q.new_empty(shape, dtype=call.dtype) for shape in call.output_shapes())


def _fake_backward(*arguments: Any) -> list[Tensor]:
    saved, wanted = Saved(*arguments[-5:-1]), arguments[-1]
    return [saved.out.new_empty(arguments[index].shape) for index in range(DIFFERENTIABLE) if wanted[index]]


def _register(name: str, signature: Signature) -> None:
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return _forward(signature.call(arguments))[:2]

    def backward(*arguments: Any) -> list[Tensor]:
        return _backward(signature.call(arguments), Saved(*arguments[-5:-1]), arguments[-1])

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, signature.call(inputs), output)

    # Layouts are made on the host and uploaded, which a CUDA graph cannot replay.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    define(
        f"{name}({signature.schema}) -> (Tensor, Tensor)",
        forward,
        functools.partial(_fake_forward, signature),
        tags=tags,
        save=save,
        backward=_differentiate,
    )
    define(
        f"{name}_backward({signature.schema}, Tensor out, Tensor statistics, Tensor grad_out, "
        "Tensor? grad_total, bool[] wanted) -> Tensor[]",
        backward,
        _fake_backward,
        tags=tags,
    )


_register("attention", BASIC)
_register("extended_attention", EXTENDED)
