"""The route through compiled flex attention, for the CUDA calls whose options it honours exactly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import fall_back
from .._patterns import BlockPattern2d
from .call import FAR, TENSORS, Call
from .modes import is_traced, is_transformed

DEVICES = ("cuda",)

_WIDTHS = (16, 32, 64, 128, 256)
_TABLES = [
    f"{kind}_{part}" for kind in ("kv", "full_kv", "q", "full_q") for part in ("num_blocks", "indices")
]

# Flex attention's own tiles must divide the blocks, and by default some of them are 128 wide.
_SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_M1": 32, "BLOCK_N1": 64, "BLOCK_M2": 64, "BLOCK_N2": 32}

_failed: set[tuple[object, ...]] = set()


def _fits(call: Call, block_size: int) -> bool:
    (batch, heads, queries, width), keys = call.q.shape, call.k.shape[2]
    extras = call.bias, call.key_mask, call.document_ids, call.seeds, call.q_offsets, call.kv_offsets
    return (
        call.q.dtype != torch.float64
        and call.normalize == "softmax"
        and all(extra is None for extra in extras)
        and (call.alibi is None or not call.alibi.requires_grad)
        and call.q_offset == call.kv_offset == 0
        and block_size % 64 == 0
        and block_size <= 2**20
        and call.most_distance == FAR
        # Flex attention reads whole tiles, so every key of an active tile must be one that some query sees.
        and (call.least_distance == -FAR or (call.least_distance == 0 and queries == keys))
        and min(queries, keys) >= 128
        and batch * heads > 0
        and call.k.shape[1] == call.v.shape[1]
        and width in _WIDTHS
        and call.v.shape[3] in _WIDTHS
    )


def attend(call: Call, patterns: Sequence[BlockPattern2d]) -> Tensor | None:
    """The result, or None if flex attention does not fit the call or cannot be compiled for it."""
    # Of the tracers, only dynamo can follow flex attention.
    is_runnable = torch.compiler.is_dynamo_compiling() or not is_traced(call[:TENSORS])
    if (
        not is_runnable
        or is_transformed(call)
        or len(patterns) != 1
        or not _fits(call, patterns[0].block_size)
    ):
        return None
    block_size = patterns[0].block_size
    from torch.nn.attention.flex_attention import flex_attention  # This takes about a second.

    layout = call.patterns[0], call.q.shape[2], call.k.shape[2], call.least_distance == 0, call.q.device
    if torch.compiler.is_compiling():
        return _run(flex_attention, call, block_size, torch.ops.blocksparse.flex_tables(*layout))
    kind = block_size, call.q.dtype, call.q.shape[3], call.v.shape[3], call.q.device
    if kind in _failed:
        return None
    from torch._dynamo import exc

    try:
        return _run(_compiled(flex_attention), call, block_size, _tables(*layout))
    except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
        _failed.add(kind)
        fall_back("attention", f"flex attention did not compile ({type(error).__name__})", "auto")
        return None


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without `fullgraph`, a failure would quietly run the eager version, which makes every score.
    return torch.compile(function, fullgraph=True)


def _run(flex_attention: Callable[..., Any], call: Call, block_size: int, tables: list[Tensor]) -> Tensor:
    from torch.nn.attention.flex_attention import BlockMask

    grid, slopes = tables[-1], call.alibi

    def in_tiles(batch: Tensor, head: Tensor, p: Tensor, j: Tensor) -> Tensor:
        return grid[p // block_size, j // block_size]

    def in_past(batch: Tensor, head: Tensor, p: Tensor, j: Tensor) -> Tensor:
        return grid[p // block_size, j // block_size] & (j <= p)

    def with_alibi(score: Tensor, batch: Tensor, head: Tensor, p: Tensor, j: Tensor) -> Tensor:
        assert slopes is not None
        return score - slopes[head] * (p - j).abs()

    named: dict[str, Any] = dict(zip(_TABLES, tables[:-1], strict=True))
    block_mask = BlockMask(
        seq_lengths=(call.q.shape[2], call.k.shape[2]),
        BLOCK_SIZE=(block_size, block_size),
        mask_mod=in_past if call.least_distance == 0 else in_tiles,
        **named,
    )
    out: Tensor = flex_attention(
        call.q,
        call.k,
        call.v,
        score_mod=None if slopes is None else with_alibi,
        block_mask=block_mask,
        scale=call.scale,
        enable_gqa=call.k.shape[1] != call.q.shape[1],
        kernel_options=None if block_size % 128 == 0 else _SMALL_TILES,
    )
    return out


@functools.lru_cache(maxsize=16)
def _tables(text: str, queries: int, keys: int, causal: bool, device: torch.device) -> list[Tensor]:
    """The tensors of the pattern's `BlockMask`, then its grid of tiles."""
    # They may be saved for backward by a later call, which inference tensors cannot be.
    with torch.inference_mode(False):
        pattern = BlockPattern2d.from_json(text)
        mask = pattern.to_block_mask(queries, keys, causal=causal, device=device)
        grid = pattern.grid(mask.kv_indices.shape[2], mask.kv_indices.shape[3], device)
        return [*(getattr(mask, name) for name in _TABLES), grid]


def _fake_tables(text: str, queries: int, keys: int, causal: bool, device: torch.device) -> list[Tensor]:
    size = BlockPattern2d.from_json(text).block_size
    rows, cols = (queries + size - 1) // size, (keys + size - 1) // size
    shapes = [(1, 1, rows), (1, 1, rows, cols)] * 2 + [(1, 1, cols), (1, 1, cols, rows)] * 2
    tables = [torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes]
    return [*tables, torch.empty((rows, cols), dtype=torch.bool, device=device)]


# A compiled graph cannot call Rust to list the blocks, and may overwrite what an operator returns.
_library = torch.library.Library("blocksparse", "FRAGMENT")
_library.define(
    "flex_tables(str pattern, SymInt queries, SymInt keys, bool causal, Device device) -> Tensor[]"
)
_library.impl(
    "flex_tables", lambda *layout: [x.clone() for x in _tables(*layout)], "CompositeExplicitAutograd"
)
torch.library.register_fake("blocksparse::flex_tables", _fake_tables, lib=_library)
