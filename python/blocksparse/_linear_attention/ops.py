"""Ties the sweeps to autograd, to torch's compilers and to its function transforms, as attention's are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._attention.modes import is_traced, is_transformed, needs_gradient, unwrapped, why_backward_needs_torch
from .._backend import fall_back
from .._operators import define
from .sweeps import Sweep

_TENSORS = Sweep._fields.index("state") + 1
_SCHEMA = "Tensor q, Tensor k, Tensor v, Tensor decay, Tensor? state, float? scale, bool strict, str backend"


def attend(sweep: Sweep) -> tuple[Tensor, Tensor]:
    tensors = sweep[:_TENSORS]
    if is_transformed(tensors):
        if sweep.backend != "torch":
            cause = "it is under a torch.func transform or forward-mode autograd"
            fall_back("linear_attention", cause, sweep.backend)
        _check_decay(unwrapped(sweep.decay))
        return sweep._replace(backend="torch").run()
    outputs: tuple[Tensor, Tensor]
    if is_traced(tensors):
        outputs = torch.ops.blocksparse.linear_attention(*sweep)
    elif needs_gradient(tensors):
        outputs = _LinearAttention.apply(*sweep)
    else:
        outputs = _forward(*sweep)
    return outputs


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    sweep = Sweep(*arguments)
    _check_decay(sweep.decay)
    return sweep.run()


def _check_decay(decay: Tensor | None) -> None:
    # On an accelerator the check would wait for all queued work, and the formula holds for any decay.
    if decay is not None and decay.is_cpu and not all(0 < each <= 1 for each in decay.tolist()):
        raise ValueError(f"decay={decay.tolist()} must lie in (0, 1]; pass a learnt one through a sigmoid")


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    sweep = Sweep(*arguments)
    return tuple(sweep.q.new_empty(shape) for shape in sweep.output_shapes())


def _backward(*arguments: Any) -> list[Tensor]:
    """The wanted gradients only."""
    *fields, grad_out, grad_last, wanted = arguments
    sweep = Sweep(*fields)
    # The default scale follows the width of q, and other tensors are about to take q's place.
    sweep = sweep._replace(scale=sweep.factor)
    q, k, v, state = sweep.q, sweep.k, sweep.v, sweep.state
    gradients: list[Any] = [None] * _TENSORS
    if wanted[0]:
        turned = None if state is None else state.mT
        gradients[0] = _sum_groups(sweep._replace(q=grad_out, k=v, v=k, state=turned).run()[0], q)
    if wanted[1]:
        turned = None if grad_last is None else grad_last.mT
        gradients[1] = _sum_groups(sweep._replace(q=v, k=grad_out, v=q, state=turned).run("reverse")[0], k)
    if wanted[2] or wanted[4]:
        grad_v, gradients[4] = sweep._replace(q=k, k=q, v=grad_out, state=grad_last).run("reverse")
        gradients[2] = _sum_groups(grad_v, v)
    if wanted[3]:
        pairs = zip(sweep.run("tangent"), (grad_out, grad_last), strict=True)
        gradients[3] = sum((slope * grad).sum((0, 2, 3)) for slope, grad in pairs if grad is not None)
    return [gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


def _sum_groups(gradient: Tensor, of: Tensor) -> Tensor:
    batch, heads, length, width = of.shape
    if heads == gradient.shape[1]:
        return gradient
    return gradient.reshape(batch, heads, gradient.shape[1] // heads, length, width).sum(2)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [
        x.new_empty(x.shape) for x, wanted in zip(arguments[:_TENSORS], arguments[-1], strict=True) if wanted
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_last: Tensor | None) -> tuple[Any, ...]:
    sweep = Sweep(*ctx.saved_tensors, *ctx.settings)
    if grad_out is None:
        grad_out = (
            (sweep.q if grad_last is None else grad_last).new_zeros(()).expand(sweep.output_shapes()[0])
        )
    wanted = list(ctx.needs_input_grad[:_TENSORS])
    if cause := why_backward_needs_torch(grad_out) or (
        grad_last is not None and why_backward_needs_torch(grad_last)
    ):
        if sweep.backend != "torch":
            fall_back("linear_attention's backward", cause, sweep.backend)
        found = _backward(*sweep._replace(backend="torch"), grad_out, grad_last, wanted)
    elif is_traced([grad_out, grad_last, *sweep[:_TENSORS]]):
        found = torch.ops.blocksparse.linear_attention_backward(*sweep, grad_out, grad_last, wanted)
    else:
        found = _backward(*sweep, grad_out, grad_last, wanted)
    gradients = iter(found)
    return (*(next(gradients) if is_wanted else None for is_wanted in wanted), *[None] * len(ctx.settings))


class _LinearAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*arguments)
        _save(ctx, arguments, output)
        return output

    backward = staticmethod(_differentiate)


define(
    f"linear_attention({_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    tags=[torch.Tag.pt2_compliant_tag],
    save=_save,
    backward=_differentiate,
)
define(
    f"linear_attention_backward({_SCHEMA}, Tensor grad_out, Tensor? grad_last, bool[] wanted) -> Tensor[]",
    _backward,
    _fake_backward,
    tags=[torch.Tag.pt2_compliant_tag],
)
