"""The route through compiled flex attention, for the CUDA calls whose options it honours exactly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import fall_back
from .._operators import define
from .._patterns import BlockPattern2d
from .call import TENSORS, Call, Signature
from .flex_tiles import (
    LISTS,
    Geometry,
    Tiles,
    empty_tiles,
    listed_grid,
    make_tiles,
    pattern_grid,
)
from .layouts import Offsets, check_indices, checked_offsets
from .modes import is_traced, is_transformed, needs_gradient

DEVICES = ("cuda",)

_WIDTHS = (16, 32, 64, 128, 256)
# Torch picks its kernels' tiles for each GPU, and they must divide ours. Before 2.14 it does not shrink them.
_LEAST_TILE = 64 if torch.__version__ >= "2.14" else 128
# A pattern lists a row's blocks from the start, so the cost of a grid grows with its position.
_MOST_OFFSET = 2**24
# Training and inference, each batch of 1, each set of options and so on take a graph each. Dynamo's default is 8.
_MOST_GRAPHS = 256
# A head of this size or more overflows a small GPU's shared memory under torch's own settings.
_WIDE_BYTES = 512
_RULES = Signature(
    "q k patterns indices key_mask document_ids q_offsets kv_offsets q_offset kv_offset least_distance "
    "most_distance query_block_size block_size"
)

_failed: set[tuple[object, ...]] = set()


def _fits(call: Call) -> bool:
    (batch, heads, queries, width), keys = call.q.shape, call.k.shape[2]
    return (
        call.q.dtype != torch.float64
        and call.normalize == "softmax"
        and all(extra is None for extra in (call.bias, call.seeds, call.mask))
        and not (call.per_document or len(call.held) > 0)
        and (call.indices is None) == (len(call.patterns) > 0)
        and (call.alibi is None or not call.alibi.requires_grad)
        and max(call.q_offset, call.kv_offset) <= _MOST_OFFSET
        and all(size % 64 == 0 and size <= 2**20 for size in (call.block_size, call.query_block_size))
        and 128 <= min(queries, keys) <= max(queries, keys) < 2**30
        and batch * heads > 0
        and call.k.shape[1] == call.v.shape[1]
        and width in _WIDTHS
        and call.v.shape[3] in _WIDTHS
    )


def attend(call: Call, patterns: Sequence[BlockPattern2d]) -> Tensor | None:
    """The result, or None if flex attention does not fit the call or cannot be compiled for it."""
    if call.indices is None:
        if not patterns or any(each.block_size != patterns[0].block_size for each in patterns):
            return None
        call = call._replace(block_size=patterns[0].block_size, query_block_size=patterns[0].block_size)
    # Of the tracers, only dynamo can follow flex attention.
    is_runnable = torch.compiler.is_dynamo_compiling() or not is_traced(call[:TENSORS])
    if not is_runnable or is_transformed(call) or not _fits(call):
        return None
    tile = 128 if call.block_size % 128 == call.query_block_size % 128 == 0 else _LEAST_TILE
    if torch.compiler.is_compiling():
        arguments = _RULES.arguments(call._replace(q=call.q.detach(), k=call.k.detach()))
        return _run(
            _flexed, call, Tiles.from_flat(torch.ops.blocksparse.flex_tiles(*arguments, tile)), False, tile
        )

    options = call.alibi is None, call.document_ids is None, call.softcap is None, needs_gradient(call)
    kind = tile, call.q.dtype, call.q.shape[3], call.v.shape[3], call.q.device, options
    if kind in _failed:
        return None
    from torch._dynamo import exc

    try:
        return _run(_compiled, call, *_tiles(call, tile), tile)
    except exc.FailOnRecompileLimitHit:
        fall_back("attention", f"flex attention has been compiled {_MOST_GRAPHS} times already", "auto")
    except exc.TorchDynamoException as error:
        _failed.add(kind)
        fall_back("attention", f"flex attention did not compile ({type(error).__name__})", "auto")
    return None


def _run(flexed: Callable[..., Tensor], call: Call, tiles: Tiles, is_all_seen: bool, tile: int) -> Tensor:
    q, k, v, ids = call.q, call.k, call.v, call.document_ids
    (batch, heads), key_heads = q.shape[:2], k.shape[1]
    if not is_all_seen:
        # Flex attention reads whole tiles, and a key that no query sees may hold NaN.
        is_seen = _for_each_head(tiles.is_seen, heads).unflatten(1, (key_heads, -1)).any(2)[..., None]
        k, v = torch.where(is_seen, k, 0), torch.where(is_seen, v, 0)
    own_slot = tiles.own_slot.expand(batch, -1)
    is_wide = max(q.shape[3], v.shape[3]) * q.element_size() >= _WIDE_BYTES
    return flexed(
        q,
        k,
        v,
        [x if x.shape[1] == 1 else _for_each_head(x, heads) for x in tiles.lists],
        _for_each_head(tiles.grid, heads).expand(batch, -1, -1, -1),
        [x.expand(batch, -1) for x in (tiles.row, tiles.column, tiles.first, tiles.last)],
        None if ids is None else (ids.gather(1, own_slot.clamp(0, k.shape[2] - 1)), ids),
        None if call.alibi is None else (call.alibi, own_slot),
        None if call.softcap is None else torch.full((), call.softcap, dtype=torch.float32, device=q.device),
        call.scale,
        tile == 128,
        bool(is_wide and _has_little_shared_memory(q.device)),
    )


def _has_little_shared_memory(device: torch.device) -> bool:
    """About 100 KB for a block, where an A100 has 160 and an H100 230."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) not in ((8, 0), (9, 0), (10, 0))


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """A view, unless the heads come in several groups."""
    return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], *x.shape[2:]).flatten(1, 2)


def _flexed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lists: list[Tensor],
    grid: Tensor,
    vectors: list[Tensor],
    documents: tuple[Tensor, Tensor] | None,
    alibi: tuple[Tensor, Tensor] | None,
    softcap: Tensor | None,
    scale: float | None,
    has_large_tiles: bool,
    is_cramped: bool,
) -> Tensor:
    """The pattern, the window and the offsets are all in the tensors, so none of them needs a new graph."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention  # This takes about a second.

    row, column, first, last = vectors

    def is_visible(b: Tensor, h: Tensor, i: Tensor, n: Tensor) -> Tensor:
        visible = grid[b, h, row[b, i], column[b, n]] & (first[b, i] <= n) & (n <= last[b, i])
        return visible if documents is None else visible & (documents[0][b, i] == documents[1][b, n])

    def adjusted(score: Tensor, b: Tensor, h: Tensor, i: Tensor, n: Tensor) -> Tensor:
        score = score if softcap is None else softcap * torch.tanh(score / softcap)
        return score if alibi is None else score - alibi[0][h] * (alibi[1][b, i] - n).abs()

    # Dynamo would make a symbol of an integer argument that changes, and the kernel needs a constant.
    side = 128 if has_large_tiles else 64
    named: dict[str, Any] = dict(zip(LISTS, lists, strict=True))
    mask = BlockMask(
        seq_lengths=(q.shape[2], k.shape[2]), BLOCK_SIZE=(side, side), mask_mod=is_visible, **named
    )
    # Each stage of the pipeline holds a tile of keys and one of values in shared memory.
    options: Any = {"num_stages": 1} if is_cramped else None
    is_grouped = bool(k.shape[1] != q.shape[1])
    out: Tensor = flex_attention(q, k, v, adjusted, mask, scale, is_grouped, kernel_options=options)
    return out


@functools.cache
def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    import torch.nn.attention.flex_attention

    # Without `fullgraph`, a failure would quietly run the eager version, which makes every score.
    return torch.compile(function, fullgraph=True)


def _compiled(*arguments: Any) -> Tensor:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    # The backward is compiled now, while its failure can still be caught, and must leave what it saved intact
    # for `retain_graph=True`.
    with (
        dynamo.patch(recompile_limit=_MOST_GRAPHS),
        autograd.patch(force_non_lazy_backward_lowering=True, donated_buffer=False),
    ):
        out = _compile(_flexed)(*arguments)
    # Outside the patch, torch takes a missing list of donated buffers for a full one.
    metadata: Any = getattr(getattr(out.grad_fn, "_forward_cls", None), "metadata", None)
    if getattr(metadata, "bw_donated_idxs", []) is None:
        metadata.bw_donated_idxs = []
    return out


def _geometry(call: Call, tile: int) -> Geometry:
    sizes = call.q.shape[2], call.k.shape[2], call.query_block_size, call.block_size
    return Geometry(*sizes, tile, call.least_distance, call.most_distance)


def _tiles(call: Call, tile: int) -> tuple[Tiles, bool]:
    """Also whether every key is known to be seen."""
    geometry, offsets, ids = _geometry(call, tile), checked_offsets(call), call.document_ids
    if call.indices is not None:
        check_indices(call.indices)
        grid = listed_grid(call.indices, offsets, geometry)
    else:
        tiles, is_all_seen = _fixed_tiles(tuple(call.patterns), offsets, geometry, call.q.device)
        if call.key_mask is None and ids is None:
            return tiles, is_all_seen
        grid = tiles.grid
    rules = {"key_mask": call.key_mask, "document_ids": None if ids is None else ids.long()}
    return make_tiles(grid, offsets, geometry, rows_follow_positions=call.indices is None, **rules), False


@functools.lru_cache(maxsize=16)
def _fixed_tiles(
    patterns: tuple[str, ...], offsets: Offsets, geometry: Geometry, device: torch.device
) -> tuple[Tiles, bool]:
    # They may be saved for backward by a later call, which inference tensors cannot be.
    with torch.inference_mode(False):
        grid = pattern_grid(patterns, offsets, geometry)
        tiles = make_tiles(
            grid, offsets, geometry, rows_follow_positions=True, key_mask=None, document_ids=None
        )
        # The copies must be complete, since a later call may be on another stream.
        return Tiles.from_flat([x.to(device) for x in tiles.flat()]), bool(tiles.is_seen.all())


def _copied_tiles(*arguments: Any) -> list[Tensor]:
    tiles, _ = _tiles(_RULES.call(arguments), arguments[-1])
    return [x.clone(memory_format=torch.contiguous_format) for x in tiles.flat()]


def _fake_tiles(*arguments: Any) -> list[Tensor]:
    call = _RULES.call(arguments)
    batch, heads = (1, len(call.patterns)) if call.indices is None else call.indices.shape[:2]
    if any(rule is not None for rule in (call.key_mask, call.document_ids, call.q_offsets, call.kv_offsets)):
        batch = call.q.shape[0]
    return empty_tiles(batch, heads, _geometry(call, arguments[-1]), call.q.device).flat()


def _block_mask_tables(
    text: str, queries: int, keys: int, causal: bool, device: torch.device
) -> list[Tensor]:
    pattern = BlockPattern2d.from_json(text)
    mask = pattern.to_block_mask(queries, keys, causal=causal, device=device)
    rows, columns = mask.kv_indices.shape[2:]
    return [*(getattr(mask, name) for name in LISTS), pattern.grid(rows, columns, device)]


def _fake_tables(text: str, queries: int, keys: int, causal: bool, device: torch.device) -> list[Tensor]:
    size = BlockPattern2d.from_json(text).block_size
    lists = empty_tiles(1, 1, Geometry(queries, keys, size, size, size, 0, 0), device).lists
    return [*lists, torch.empty(lists[1].shape[2:], dtype=torch.bool, device=device)]


# A compiled graph cannot call Rust to list the blocks, and may overwrite what an operator returns.
_UPLOADS = (torch.Tag.cudagraph_unsafe,)
define(f"flex_tiles({_RULES.schema}, int tile) -> Tensor[]", _copied_tiles, _fake_tiles, tags=_UPLOADS)
# Only programs that version 0.1 exported call this one.
define(
    "flex_tables(str pattern, SymInt queries, SymInt keys, bool causal, Device device) -> Tensor[]",
    _block_mask_tables,
    _fake_tables,
    tags=_UPLOADS,
)
