"""Ties the kernels to autograd, to torch's compilers and to its function transforms.

Whatever traces a call sees the operators `blocksparse::attention` and `blocksparse::attention_backward`. A
plain eager call reaches the same functions directly, since the dispatcher would cost as much as a step of
decoding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import fall_back
from . import gathered, native
from .call import DIFFERENTIABLE, SCHEMA, TENSORS, Call, Saved
from .modes import is_traced, is_transformed, needs_gradient, why_backward_needs_torch


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """The result, in float32 or float64, and its statistics."""
    if is_transformed(call):
        if call.backend != "torch":
            fall_back(
                "attention", "it is under a torch.func transform or forward-mode autograd", call.backend
            )
        return gathered.forward(call, may_read_values=False)
    outputs: tuple[Tensor, Tensor]
    if is_traced(call[:TENSORS]):
        outputs = torch.ops.blocksparse.attention(*call)
    elif needs_gradient(call):
        outputs = _Attention.apply(*call)
    else:
        outputs = _forward(call)
    return outputs


def _forward(call: Call) -> tuple[Tensor, Tensor]:
    return gathered.forward(call) if call.backend == "torch" else native.forward(call)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    return tuple(call.q.new_empty(shape, dtype=call.dtype) for shape in call.output_shapes())


def _split(arguments: Sequence[Any]) -> tuple[Call, Saved, list[bool]]:
    return Call(*arguments[: len(Call._fields)]), Saved(*arguments[len(Call._fields) : -1]), arguments[-1]


def _backward(*arguments: Any) -> list[Tensor]:
    """The wanted gradients only, in float32 or float64; autograd rounds them to their inputs' dtypes."""
    call, saved, wanted = _split(arguments)
    kernel = gathered if call.backend == "torch" or not saved.statistics.numel() else native
    return [gradient for gradient in kernel.backward(call, saved, wanted) if gradient is not None]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    _, saved, wanted = _split(arguments)
    return [saved.out.new_empty(arguments[index].shape) for index in range(DIFFERENTIABLE) if wanted[index]]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:TENSORS], *output)
    ctx.settings = inputs[TENSORS:]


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
        gradients = iter(_backward(*call._replace(backend="torch"), *saved, wanted))
    elif is_traced([*saved, *tensors]):
        gradients = iter(torch.ops.blocksparse.attention_backward(*call, *saved, wanted))
    else:
        gradients = iter(_backward(*call, *saved, wanted))
    others = [None] * (len(call) - DIFFERENTIABLE)
    return (*(next(gradients) if is_wanted else None for is_wanted in wanted), *others)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _forward(Call(*arguments))
        _save(ctx, arguments, output)
        return output

    backward = staticmethod(_differentiate)  # type: ignore[assignment]


# torch.library.custom_op would import torch._dynamo, which takes a second.
_library = torch.library.Library("blocksparse", "FRAGMENT")
_library.define(f"attention({SCHEMA}) -> (Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,))
_library.define(
    f"attention_backward({SCHEMA}, Tensor out, Tensor statistics, Tensor grad_out, Tensor? grad_total, "
    "bool[] wanted) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("attention", lambda *arguments: _forward(Call(*arguments)), "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("blocksparse::attention", _fake_forward, lib=_library)
torch.library.register_fake("blocksparse::attention_backward", _fake_backward, lib=_library)
torch.library.register_autograd("blocksparse::attention", _differentiate, setup_context=_save, lib=_library)
