"""The three `torch.library` operators behind `BlockSparseLinear`: the product and its two gradients.

They take 2-D activations, run in Rust on the CPU and in torch elsewhere, and are what `scan` and the
compilers see. The derivatives of each are the other two, so every order of derivative is right.
"""

from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._native import linear as native
from .._operators import define
from .._runtime import as_array, empty
from . import _linear_torch as in_torch
from ._linear_torch import widen

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# Off the CPU, rows are taken in parts whose gathered blocks hold about this many numbers.
_GATHERED_NUMBERS = 1 << 26


def _activations(x: Tensor) -> NDArray[Any]:
    x = widen(x)
    if 1 not in x.stride():
        # The kernels copy with vectors only along a dense axis. The gradient of a sum has none, and one row.
        x = x[:1].contiguous().expand_as(x) if x.stride(0) == 0 else x.contiguous()
    return as_array(x)


def _dense(tensor: Tensor) -> NDArray[Any]:
    return as_array(widen(tensor).contiguous())


def _check_layout_shape(layout: Tensor) -> None:
    if layout.dtype != torch.int64 or layout.ndim != 2 or layout.shape[1] != 2:
        raise ValueError(f"layout must be int64 of shape (tiles, 2), got {_describe(layout)}")


def _check_product(x: Tensor, weight: Tensor, bias: Tensor | None, layout: Tensor, features: int) -> None:
    _check_layout_shape(layout)
    if weight.ndim != 3 or weight.shape != (layout.shape[0], weight.shape[1], weight.shape[1]):
        raise ValueError(
            f"weight must be ({len(layout)}, block, block) for this layout, got {_describe(weight)}"
        )
    if x.ndim != 2 or x.dtype != weight.dtype or x.dtype not in DTYPES:
        raise ValueError(
            f"activations must be 2-D floats like the {_describe(weight)} weight, got {_describe(x)}"
        )
    if bias is not None and (bias.shape != (features,) or bias.dtype != x.dtype):
        raise ValueError(f"bias must be {x.dtype} of shape ({features},), got {_describe(bias)}")


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"


def _multiply_on_cpu(
    x: Tensor, weight: Tensor, bias: Tensor | None, layout: Tensor, features: int, transposed: bool = False
) -> Tensor:
    _check_product(x, weight, bias, layout, features)
    y = empty((x.shape[0], features), torch.promote_types(x.dtype, torch.float32))
    bias_array = None if bias is None else _dense(bias)
    native.multiply(_activations(x), _dense(weight), bias_array, _dense(layout), transposed, as_array(y))
    return y if y.dtype == x.dtype else y.to(x.dtype)


def _grad_input_on_cpu(grad: Tensor, weight: Tensor, layout: Tensor, in_features: int) -> Tensor:
    return _multiply_on_cpu(grad, weight, None, layout, in_features, transposed=True)


def _grad_weight_on_cpu(grad: Tensor, x: Tensor, layout: Tensor, block_size: int) -> Tensor:
    _check_layout_shape(layout)
    if not (grad.ndim == x.ndim == 2 and len(grad) == len(x) and grad.dtype == x.dtype and x.dtype in DTYPES):
        raise ValueError(
            f"grad and x must be 2-D floats of one dtype and height, got {_describe(grad)} and {_describe(x)}"
        )
    tiles = empty((layout.shape[0], block_size, block_size), torch.promote_types(x.dtype, torch.float32))
    native.grad_weight(_activations(grad), _activations(x), _dense(layout), as_array(tiles))
    return tiles if tiles.dtype == x.dtype else tiles.to(x.dtype)


def _parts(x: Tensor, layout: Tensor, block_size: int) -> tuple[Tensor, ...]:
    return torch.split(x, max(1, _GATHERED_NUMBERS // max(1, len(layout) * block_size)))


def _multiply_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, layout: Tensor, features: int
) -> Tensor:
    _check_product(x, weight, bias, layout, features)
    parts = _parts(x, layout, weight.shape[1])
    return torch.cat([in_torch.linear(part, weight, bias, layout, features) for part in parts])


def _grad_input_in_torch(grad: Tensor, weight: Tensor, layout: Tensor, in_features: int) -> Tensor:
    return _multiply_in_torch(grad, weight.mT, None, layout.flip(1), in_features)


def _grad_weight_in_torch(grad: Tensor, x: Tensor, layout: Tensor, block_size: int) -> Tensor:
    parts = zip(_parts(grad, layout, block_size), _parts(x, layout, block_size), strict=True)
    tiles = in_torch.grad_weight(*next(parts), layout, block_size)
    for part in parts:
        tiles += in_torch.grad_weight(*part, layout, block_size)
    return tiles.to(x.dtype)


def _fake_product(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape[0], arguments[-1])


def _fake_grad_weight(grad: Tensor, x: Tensor, layout: Tensor, block_size: int) -> Tensor:
    return x.new_empty(layout.shape[0], block_size, block_size)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each operator is a product of its first two arguments, and the gradient of one needs only the other."""
    first, second, layout = inputs[0], inputs[1], inputs[-2]
    ctx.widths = first.shape[1], second.shape[1]
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None, layout
    )


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, layout), (in_features, block_size), needs = (
        ctx.saved_tensors,
        ctx.widths,
        ctx.needs_input_grad,
    )
    return (
        grad_input(grad, weight, layout, in_features) if needs[0] else None,
        grad_weight(grad, x, layout, block_size) if needs[1] else None,
        grad.sum(0) if needs[2] else None,
        None,
        None,
    )


def _grad_input_backward(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    (grad, weight, layout), (out_features, block_size), needs = (
        ctx.saved_tensors,
        ctx.widths,
        ctx.needs_input_grad,
    )
    return (
        block_linear(x, weight, None, layout, out_features) if needs[0] else None,
        grad_weight(grad, x, layout, block_size) if needs[1] else None,
        None,
        None,
    )


def _grad_weight_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    (grad, x, layout), (out_features, in_features), needs = (
        ctx.saved_tensors,
        ctx.widths,
        ctx.needs_input_grad,
    )
    return (
        block_linear(x, weight, None, layout, out_features) if needs[0] else None,
        grad_input(grad, weight, layout, in_features) if needs[1] else None,
        None,
        None,
    )


_define = partial(define, tags=[torch.Tag.pt2_compliant_tag], save=_save)
block_linear = _define(
    "block_linear(Tensor x, Tensor weight, Tensor? bias, Tensor layout, SymInt out_features) -> Tensor",
    _multiply_in_torch,
    _fake_product,
    on_cpu=_multiply_on_cpu,
    backward=_linear_backward,
)
grad_input = _define(
    "block_linear_grad_input(Tensor grad, Tensor weight, Tensor layout, SymInt in_features) -> Tensor",
    _grad_input_in_torch,
    _fake_product,
    on_cpu=_grad_input_on_cpu,
    backward=_grad_input_backward,
)
grad_weight = _define(
    "block_linear_grad_weight(Tensor grad, Tensor x, Tensor layout, SymInt block_size) -> Tensor",
    _grad_weight_in_torch,
    _fake_grad_weight,
    on_cpu=_grad_weight_on_cpu,
    backward=_grad_weight_backward,
)
