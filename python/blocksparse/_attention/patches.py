"""Masks given as functions. They are evaluated once a call, and only in the cells where the answer matters.

The result is a `grid` of cells, each hidden, shown or covered by one of the boolean `patches`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .call import Call
from .layouts import layout_of

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# In a grid. `SHOWN + 1` is the first patch.
HIDDEN, SHOWN = 0, 1

_SIDE = 64

# The most pairs that a function is given at once: to fit a CPU's cache, or to keep a GPU busy.
_CPU_PAIRS, _DEVICE_PAIRS = 1 << 20, 1 << 24


def _uncompiled(function: Callable[[Call, Any], Call]) -> Callable[[Call, Any], Call]:
    """The number of patches depends on values. `torch.compiler.disable` imports dynamo, so it must wait."""

    @functools.wraps(function)
    def run(call: Call, source: Any) -> Call:
        is_compiling = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if is_compiling else function)(call, source)

    return run


def is_block_mask(value: object) -> "TypeGuard[BlockMask]":
    """Without importing the class, which takes a second."""
    return hasattr(value, "kv_indices") and hasattr(value, "mask_mod")


@_uncompiled
def with_block_mask(call: Call, mask: "BlockMask") -> Call:
    scores = (*call.q.shape[:3], call.k.shape[2])
    shape = (1,) * (4 - len(mask.shape)) + tuple(mask.shape)
    if (
        len(shape) != 4
        or shape[2:] != scores[2:]
        or shape[0] not in (1, scores[0])
        or shape[1] not in (1, scores[1])
    ):
        raise ValueError(
            f"pattern is a BlockMask of shape {tuple(mask.shape)}, but the scores have shape {scores}; "
            "make it for these lengths, with this batch size and number of heads or with None"
        )
    if mask.kv_indices.device != call.q.device:
        raise ValueError(
            f"pattern is on {mask.kv_indices.device} and q is on {call.q.device}; move it with .to(q.device)"
        )
    sides = [max(min(side, length), 1) for side, length in zip(mask.BLOCK_SIZE, scores[2:], strict=True)]
    cells = [-(-length // side) for side, length in zip(sides, scores[2:], strict=True)]
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, cells)
    full = torch.zeros_like(partial)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, cells)
    return _patched(call, mask.mask_mod, partial & ~full, full, sides)


def _listed(counts: Tensor, columns: Tensor, cells: list[int]) -> Tensor:
    """Block lists as a boolean grid."""
    rows, cols = cells
    is_used = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    if columns.shape[-2] < rows or bool((is_used & (columns < 0)).any()):
        raise ValueError(
            f"pattern is a BlockMask whose kv_indices, of shape {tuple(columns.shape)}, have under {rows} rows "
            "or list a negative block; make it with create_block_mask"
        )
    # One spare column takes the unused places.
    columns = columns.long().where(is_used, cols).clamp(max=cols)[..., :rows, :]
    grid = columns.new_zeros((*columns.shape[:-1], cols + 1), dtype=torch.bool).scatter_(-1, columns, True)
    return grid[(None,) * (4 - grid.dim())][..., :cols]


@_uncompiled
def with_function(call: Call, function: MaskMod) -> Call:
    """Also hides the pairs for which `function` is false."""
    scores = (*call.q.shape[:3], call.k.shape[2])
    if not all(scores):
        return call
    if call.mask is not None:
        given, table = function, call.mask.expand(scores)

        def function(batch: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            return given(batch, head, query, slot) & table[batch, head, query, slot]

    cells = np.zeros([-(-length // _SIDE) for length in scores[2:]], dtype=bool)
    layout_of(call._replace(mask=None)).paint(cells.__dlpack__(), _SIDE)
    touched = torch.from_numpy(cells).to(call.q.device)[None, None]
    return _patched(call, function, touched, torch.zeros_like(touched), [min(_SIDE, n) for n in scores[2:]])


def _patched(call: Call, function: MaskMod, partial: Tensor, full: Tensor, sides: list[int]) -> Call:
    scores, device = (*call.q.shape[:3], call.k.shape[2]), call.q.device
    if not all(scores):
        return call
    # The result is broadcast along an argument that the function ignores, and then patches can be shared.
    batches, heads, first = (torch.arange(size, device=device) for size in (*scores[:2], 1))
    probe = _mapped(
        function, [(0, None, None, None), (None, 0, None, None)], batches, heads, first[0], first[0]
    )
    wanted = partial.expand(*scores[:2], -1, -1)
    for axis in (0, 1):
        if probe.stride(axis) == 0:
            wanted = wanted.any(axis, keepdim=True)
    places = wanted.nonzero()
    patches = torch.empty((max(len(places), 1), 1, *sides), dtype=torch.bool, device=device)
    step = max(1, (_CPU_PAIRS if call.q.is_cpu else _DEVICE_PAIRS) // (sides[0] * sides[1]))
    for start in range(0, len(places), step):
        some = places[start : start + step]
        patches[start : start + len(some), 0] = _in_cells(function, some, sides, scores[2:])
    numbers = wanted.flatten().cumsum(0, dtype=torch.int32).view(wanted.shape) + SHOWN
    grid = numbers.where(partial, full.int())
    for axis in (0, 1):
        # Equal planes share a plan.
        if grid.shape[axis] > 1 and bool((grid == grid.narrow(axis, 0, 1)).all()):
            grid = grid.narrow(axis, 0, 1)
    return call._replace(mask=patches, mask_grid=grid)


def _in_cells(function: MaskMod, cells: Tensor, sides: list[int], lengths: tuple[int, ...]) -> Tensor:
    """`[cells, queries, keys]`. Places past the end repeat the last."""
    batches, heads, *corners = cells.unbind(1)
    queries, slots = (
        (corner[:, None] * side + torch.arange(side, device=cells.device)).clamp(max=length - 1)
        for corner, side, length in zip(corners, sides, lengths, strict=True)
    )
    axes = [(0, 0, 0, 0), (None, None, 0, None), (None, None, None, 0)]
    return _mapped(function, axes, batches, heads, queries, slots)


def _mapped(function: MaskMod, axes: Sequence[tuple[int | None, ...]], *arguments: Tensor) -> Tensor:
    """Flex attention's `create_mask` would do, but it spends milliseconds on each lookup in a tensor."""
    mapped: Callable[..., Tensor] = function
    for in_dims in reversed(axes):
        mapped = torch.vmap(mapped, in_dims)
    with _IndexByTensors():
        return mapped(*arguments)


class _IndexByTensors(TorchFunctionMode):
    """Some releases of torch read an index without axes as a Python number, which `vmap` forbids."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if index and all(isinstance(each, Tensor) or type(each) is int for each in index):
                return torch.ops.aten.index(table, [torch.as_tensor(x, device=table.device) for x in index])
        return func(*args, **kwargs or {})


def shows(call: Call, batch: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
    """The call's mask at these indices, which broadcast."""
    assert call.mask is not None
    if call.mask_grid is None:
        return at(call.mask, batch, head, query, slot)
    height, width = call.mask.shape[2:]
    cell = at(call.mask_grid, batch, head, query // height, slot // width)
    patch = call.mask[(cell - SHOWN - 1).clamp(min=0), 0, query % height, slot % width]
    return patch.where(cell > SHOWN, cell == SHOWN)


def at(table: Tensor, *index: Tensor) -> Tensor:
    """`table[index]`, for a table that is broadcast along its axes of size 1."""
    return table[tuple(each if size > 1 else 0 for each, size in zip(index, table.shape, strict=True))]


def outline(call: Call) -> Call:
    """With a coarser mask that shows every cell in which the call's own shows anything. It is small, so a
    device can hand it to the host."""
    assert call.mask is not None
    if call.mask_grid is not None:
        sides, cells = call.mask.shape[2:], call.mask_grid != HIDDEN
    else:
        sides, cells = torch.Size((_SIDE, _SIDE)), call.mask
        for axis, pad in ((2, (0, 0, 0)), (3, (0,))):
            padded = torch.nn.functional.pad(cells, (*pad, -cells.shape[axis] % _SIDE))
            cells = padded.unflatten(axis, (-1, _SIDE)).any(axis + 1)
    return call._replace(
        mask=torch.empty((0, 1, *sides), dtype=torch.bool, device="cpu"), mask_grid=cells.int()
    )
