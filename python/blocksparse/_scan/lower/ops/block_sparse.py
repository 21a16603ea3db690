"""`BlockSparseLinear` and its two gradients, which are one product with each of its three sides left out in turn."""

from ..assemble import ADD_PRODUCT, overlay, put, take, whole, write
from ..graph import Access, Write
from ..table import Context, Group
from ..value import Value, dot
from .structure import pad_with

entry = Group("Products")

# Up to this many, each tile is a write that works in place. That is the fastest to run, but is planned tile by tile,
# and small tiles even get code of their own. With more, the blocks are gathered and all tiles are one write.
_MOST_LARGE_TILES, _MOST_SMALL_TILES, _LARGE_BLOCK = 4096, 128, 32


def _is_in_place(weight: Value) -> bool:
    return weight.shape[0] <= (_MOST_LARGE_TILES if weight.shape[-1] >= _LARGE_BLOCK else _MOST_SMALL_TILES)


def _tile_writes(context: Context, weight: Value, outputs: Value, inputs: Value, target: int) -> list[Write]:
    """For each tile, a write over `[row, output, input]` to the side at `target` from the other two."""
    layout, block, writes = context.detail, weight.shape[-1], []
    first_tiles: dict[tuple[int, int], Write] = {}
    for tile, (row, column) in enumerate(zip(layout[::2], layout[1::2], strict=True)):
        shape = min(block, outputs.shape[1] - row * block), min(block, inputs.shape[1] - column * block)
        if shape not in first_tiles:
            sides = [
                weight.select(0, 0).narrow(0, 0, shape[0]).narrow(1, 0, shape[1]),
                outputs.narrow(1, 0, shape[0]).unsqueeze(2),
                inputs.narrow(1, 0, shape[1]).unsqueeze(1),
            ]
            first_tiles[shape] = write(ADD_PRODUCT, sides.pop(target), *sides)
        op, domain, reads, place = first_tiles[shape]
        moves = [
            tile * weight.strides[0],
            row * block * outputs.strides[1],
            column * block * inputs.strides[1],
        ]
        place = Access(place.offset + moves.pop(target), place.strides)
        pairs = zip(reads, moves, strict=True)
        reads = tuple((node, Access(offset + move, strides)) for (node, (offset, strides)), move in pairs)
        writes.append(Write(op, domain, reads, place))
    return writes


def _in_blocks(x: Value, block: int) -> Value:
    padded = pad_with(x, [0, -x.shape[1] % block], x.constant(0))
    return padded.reshape([x.shape[0], padded.shape[1] // block, block])


def _index(layout: Value, side: int, rows: int, block: int) -> Value:
    return layout.select(1, side).unsqueeze(1).expand((rows, layout.shape[0], block))


def _gathered(x: Value, layout: Value, side: int, block: int) -> Value:
    """`[row, tile, block]`: the block of `x` that each tile meets, at its outputs (side 0) or its inputs (1)."""
    return take(_in_blocks(x, block), 1, _index(layout, side, x.shape[0], block))


def _through_tiles(start: Value, x: Value, weight: Value, layout: Value, side: int) -> Value:
    """`start` plus the product of `x` with the tiles, whose `side` and first axis are those of the result."""
    block, index = weight.shape[-1], _index(layout, side, x.shape[0], weight.shape[-1])
    parts = dot(_gathered(x, layout, 1 - side, block).unsqueeze(2), weight, [3], keepdim=False)
    total = put(_in_blocks(start, block), 1, index, parts, add=True)
    return total.reshape([x.shape[0], total.shape[1] * block]).narrow(1, 0, start.shape[1])


@entry("blocksparse::block_linear", static_argument=3)
def block_linear(
    context: Context, x: Value, weight: Value, bias: Value | None, layout: Value, outputs: int
) -> Value:
    start = (x.constant(0) if bias is None else bias).expand(context.shape)
    if _is_in_place(weight):
        return overlay(start, _tile_writes(context, weight, whole(x, context.shape), x, 1))
    return _through_tiles(start, x, weight, layout, 0)


@entry("blocksparse::block_linear_grad_input", static_argument=2)
def block_linear_grad_input(
    context: Context, grad: Value, weight: Value, layout: Value, inputs: int
) -> Value:
    start = grad.constant(0, context.shape)
    if _is_in_place(weight):
        return overlay(start, _tile_writes(context, weight, grad, whole(grad, context.shape), 2))
    return _through_tiles(start, grad, weight.transposed, layout, 1)


@entry("blocksparse::block_linear_grad_weight", static_argument=2)
def block_linear_grad_weight(context: Context, grad: Value, x: Value, layout: Value, block: int) -> Value:
    weight = whole(grad, context.shape)
    if _is_in_place(weight):
        return overlay(grad.constant(0, context.shape), _tile_writes(context, weight, grad, x, 0))
    outputs, inputs = _gathered(grad, layout, 0, block), _gathered(x, layout, 1, block)
    return dot(outputs.unsqueeze(3), inputs.unsqueeze(2), [0], keepdim=False)
