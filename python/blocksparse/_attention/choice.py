"""Chooses the blocks of a `TopKBlocks`. Rust lists the candidates; it or plain torch then ranks them."""

import functools
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._native import attention as native
from .._operators import define
from .._runtime import as_capsule, empty
from .call import TENSORS, Call, Signature
from .layouts import checked_offsets, fixed_blocks, on_host, parse, tokens_of
from .means import BlockMeans
from .modes import full_precision, is_traced, is_transformed

# The most scores, or gathered keys, that the torch kernel holds at once.
_ELEMENTS = 1 << 22

_SIGNATURE = Signature(
    "q k key_mask document_ids q_offsets kv_offsets document_starts q_offset kv_offset patterns least_distance "
    "most_distance backend block_size per_document held"
)


def choose(call: Call, count: int, *, means: BlockMeans | None = None, with_fixed: bool = False) -> Tensor:
    """`[B, H, Tq, places]`: each query's `count` best blocks outside the call's pattern, or -1.

    `with_fixed` puts the pattern's own blocks before them.
    """
    if is_traced(call[:TENSORS]) or is_transformed(call):
        call = call._replace(q=call.q.detach(), k=call.k.detach())
        chosen: Tensor = torch.ops.blocksparse.choose_blocks(*_SIGNATURE.arguments(call), count, with_fixed)
        return chosen
    return _choose(call, count, with_fixed, means)


def _places(call: Call, count: int) -> int:
    """`count`, unless there are far fewer blocks. A small one makes no condition on a symbolic length."""
    keys = call.k.shape[2]
    most = keys if call.held else keys // call.block_size + 2
    return count if count <= 64 else cast(int, torch.sym_min(count, most))


def _choose(call: Call, count: int, with_fixed: bool, kept: BlockMeans | None = None) -> Tensor:
    q, k = call.q, call.k
    batch, heads, queries, width = q.shape
    shape = batch, heads, queries, _places(call, count)
    if not batch * heads * queries:
        return q.new_empty(shape, dtype=torch.int64)
    offsets = checked_offsets(call)
    tokens = tokens_of(call, offsets)
    candidates = native.Candidates(tokens, parse(call.patterns[0]), on_host(call.key_mask))
    first_new = min(q_offset - kv_offset for q_offset, kv_offset in offsets)
    if call.backend != "torch" and q.is_cpu and width:
        fill = functools.partial(_fill_natively, k, candidates)
        means, _ = (kept or BlockMeans()).updated(candidates, first_new, k, call.dtype, fill)
        chosen = empty(shape, torch.int64)
        candidates.choose(
            as_capsule(q.float() if q.itemsize == 2 else q), as_capsule(means), as_capsule(chosen)
        )
    else:
        with torch.no_grad(), full_precision(q.device):
            fill = functools.partial(_fill_in_torch, call, candidates)
            means, numbers = (kept or BlockMeans()).updated(candidates, first_new, k, call.dtype, fill)
            chosen = _rank_in_torch(call, candidates, numbers, means, shape[3])
    if with_fixed:
        fixed = fixed_blocks(call, tokens)[:, None].expand(-1, heads, -1, -1)
        chosen = torch.cat([fixed, chosen], 3)
    return chosen


def _fill_natively(
    k: Tensor, candidates: native.Candidates, means: Tensor, is_missing: NDArray[np.bool_]
) -> None:
    candidates.write_means(as_capsule(k), as_capsule(torch.from_numpy(is_missing)), as_capsule(means))


def _fill_in_torch(
    call: Call, candidates: native.Candidates, means: Tensor, is_missing: NDArray[np.bool_]
) -> None:
    """Gathers and sums, since adding by index has no fixed order on a GPU."""
    _, heads, keys, width = call.k.shape
    pairs, most = np.argwhere(is_missing), min(call.block_size, keys)
    step = max(1, _ELEMENTS // max(most * heads * width, 1))
    for start in range(0, len(pairs), step):
        some = np.ascontiguousarray(pairs[start : start + step], np.int64)
        table = np.empty((len(some), most), np.int64)
        candidates.write_slots(some.__dlpack__(), table.__dlpack__())
        (batch, candidate), slots = (torch.from_numpy(x).to(means.device) for x in (some.T, table))
        is_key = (slots >= 0)[:, :, None, None]
        gathered = call.k[batch[:, None], :, slots.clamp(min=0)].to(means.dtype).where(is_key, 0)
        means[batch, :, candidate] = gathered.sum(1) / is_key.sum(1)


def _rank_in_torch(
    call: Call, candidates: native.Candidates, blocks: NDArray[np.int64], means: Tensor, places: int
) -> Tensor:
    (batch, heads, queries, _), count = call.q.shape, blocks.shape[1]
    chosen = call.q.new_full((batch, heads, queries, places), -1, dtype=torch.int64)
    numbers = torch.from_numpy(blocks[:, None, None]).to(means.device)
    step = max(1, _ELEMENTS // max(batch * heads * count, 1))
    for start in range(0, queries if count else 0, step):
        q = call.q[:, :, start : start + step].to(means.dtype)
        is_eligible = np.empty((batch, q.shape[2], count), dtype=bool)
        candidates.write_eligible(start, is_eligible.__dlpack__())
        scores = (q.unflatten(1, (means.shape[1], -1)) @ means[:, :, None].mT).flatten(1, 2)
        # As in Rust, NaN is the largest score, and minus infinity is left to mark what cannot be chosen.
        scores = scores.nan_to_num(nan=torch.inf, posinf=torch.inf)
        scores = scores.where(torch.from_numpy(is_eligible).to(means.device)[:, None], -torch.inf)
        best, order = (x[..., :places] for x in scores.sort(dim=3, descending=True, stable=True))
        found = numbers.take_along_dim(order, 3).where(best != -torch.inf, -1)
        chosen[:, :, start : start + step, : found.shape[3]] = found
    return chosen


def _fake(*arguments: Any) -> Tensor:
    call, (count, with_fixed) = _SIGNATURE.call(arguments), arguments[-2:]
    places = torch.library.get_ctx().new_dynamic_size() if with_fixed else _places(call, count)
    batch, heads, queries, _ = call.q.shape
    return call.q.new_empty((batch, heads, queries, places), dtype=torch.int64)


def _batched(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    results = [
        torch.ops.blocksparse.choose_blocks(
            *(
                x.select(axis, index) if isinstance(axis, int) else x
                for x, axis in zip(arguments, axes, strict=True)
            )
        )
        for index in range(info.batch_size)
    ]
    most = max(chosen.shape[3] for chosen in results)
    return torch.stack([torch.nn.functional.pad(x, (0, most - x.shape[3]), value=-1) for x in results]), 0


define(
    f"choose_blocks({_SIGNATURE.schema}, int count, bool with_fixed) -> Tensor",
    lambda *arguments: _choose(_SIGNATURE.call(arguments), *arguments[-2:]),
    _fake,
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
    batched=_batched,
)
