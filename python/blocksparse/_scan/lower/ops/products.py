"""Matrix products, dense and block-sparse. `matmul`, `linear` and `einsum` arrive as these."""

from collections.abc import Iterator

from ...errors import Declined
from ..assemble import overlay, whole, write
from ..graph import Op
from ..table import Context, Group
from ..value import Value, dot

entry = Group("Products")

_ADD_PRODUCT: Op = ("dot", (("onto", True),))
# Each run of tiles becomes an instruction, and planning time grows with their number.
_MOST_TILES = 16384


@entry("mm", "bmm")
def mm(context: Context, a: Value, b: Value) -> Value:
    return a @ b


@entry("mv", "dot", "vdot")
def mv(context: Context, a: Value, b: Value) -> Value:
    return dot(a, b, [-1], keepdim=False)


def _scaled_sum(name: str, product: str) -> None:
    @entry(name, literal_floats=True)
    def lower(context: Context, x: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
        a, b = context.typed(a), context.typed(b)
        if product == "outer":
            result = a.unsqueeze(1) * b
        elif product == "vector":
            result = mv(context, a, b)
        else:
            result = (a @ b).fold("sum", [0] if product == "batch sum" else [], keepdim=False)
        # With beta = 0 torch does not read x, so NaN there must not spread.
        return result * alpha + context.typed(x) * beta if beta else result * alpha


_scaled_sum("addmm", "matrix")
_scaled_sum("baddbmm", "matrix")
_scaled_sum("addbmm", "batch sum")
_scaled_sum("addmv", "vector")
_scaled_sum("addr", "outer")


def _tiles(
    context: Context, weight: Value, outputs: Value, inputs: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """For each tile: its weights, outputs and inputs, as views over `[row, output, input]`."""
    layout, block = context.detail, weight.shape[-1]
    if len(layout) > 2 * _MOST_TILES:
        raise Declined(f"a block-sparse layer in a step may have {_MOST_TILES} tiles at most")
    for tile, (row, column) in enumerate(zip(layout[::2], layout[1::2], strict=True)):
        height, width = (
            min(block, outputs.shape[1] - row * block),
            min(block, inputs.shape[1] - column * block),
        )
        yield (
            weight.select(0, tile).narrow(0, 0, height).narrow(1, 0, width),
            outputs.narrow(1, row * block, height).unsqueeze(2),
            inputs.narrow(1, column * block, width).unsqueeze(1),
        )


@entry("blocksparse::block_linear", static_argument=3)
def block_linear(
    context: Context, x: Value, weight: Value, bias: Value | None, layout: Value, outputs: int
) -> Value:
    tiles = _tiles(context, weight, whole(x, context.shape), x)
    start = (x.constant(0) if bias is None else bias).expand(context.shape)
    return overlay(start, [write(_ADD_PRODUCT, y, inputs, tile) for tile, y, inputs in tiles])


@entry("blocksparse::block_linear_grad_input", static_argument=2)
def block_linear_grad_input(
    context: Context, grad: Value, weight: Value, layout: Value, inputs: int
) -> Value:
    tiles = _tiles(context, weight, grad, whole(grad, context.shape))
    return overlay(grad.constant(0, context.shape), [write(_ADD_PRODUCT, x, y, tile) for tile, y, x in tiles])


@entry("blocksparse::block_linear_grad_weight", static_argument=2)
def block_linear_grad_weight(context: Context, grad: Value, x: Value, layout: Value, block: int) -> Value:
    tiles = _tiles(context, whole(grad, context.shape), grad, x)
    return overlay(grad.constant(0, context.shape), [write(_ADD_PRODUCT, *views) for views in tiles])
