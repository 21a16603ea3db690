"""Attention under chosen blocks, listed blocks and masks, with choosing and planning included.

Name sections to run only those.
"""

import functools

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attention import LENGTH, check_growth, compare, run_sections, window_and_first
from blocksparse import BlockIndices, TopKBlocks, attention
from blocksparse import BlockPattern2d as Pattern
from harness import check_agreement

TOP = TopKBlocks(64, 5, window_and_first(64, 128))


def inputs(length):
    return [torch.randn(1, 8, length, 64) for _ in "qkv"]


def chosen():
    q, k, v = inputs(8192)
    # Dense attention is another function, so agreement is checked on the last queries under their own blocks.
    blocks = TOP.select(q, k, causal=True).indices[:, :, -64:]
    mask = (blocks[..., None] == torch.arange(8192) // 64).any(3).tril(8192 - 64)
    ours = functools.partial(attention, pattern=TOP, causal=True, backend="native")
    check_agreement("top-k", [ours(q, k, v)[:, :, -64:]], [sdpa(q[:, :, -64:], k, v, mask)])
    contenders = {"ours": ours, "sdpa": functools.partial(sdpa, is_causal=True)}
    pairs = 8 * sum(min(query + 1, 7 * 64 + query % 64 + 1) for query in range(8192))
    compare("top 5 of 8192 tokens", contenders, [q, k, v], pairs=pairs, targets=(6, 6), agree=False)


def listed():
    pattern = window_and_first(64)
    grid = pattern.grid(LENGTH // 64, LENGTH // 64).tril()
    table = torch.arange(LENGTH // 64).where(grid, -1).topk(9).values.expand(1, 8, -1, -1)
    contenders = {
        "ours": lambda *x: attention(*x, BlockIndices(table.clone(), 64), causal=True, backend="native"),
        "static": functools.partial(attention, pattern=pattern, causal=True),
    }
    pairs = 8 * int(pattern.mask(LENGTH).tril().sum())
    compare("indices for each head", contenders, inputs(LENGTH), pairs=pairs, targets=(0.85, 0.85))


def masks():
    from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

    ids = torch.arange(4).repeat_interleave(torch.tensor([700, 1500, 900, 996]))

    def in_window(batch, head, query, key):
        return (key <= query) & (query - key < 512) & (ids[query] == ids[key])

    blocks = create_block_mask(in_window, None, None, LENGTH, LENGTH, "cpu")
    mask = create_mask(in_window, None, None, LENGTH, LENGTH, "cpu")
    peers = {"masked": functools.partial(sdpa, attn_mask=mask)}
    flex = functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)
    for label, pattern, others, targets in (
        ("BlockMask, window, packed", blocks, {"flex": flex}, (2, 10)),
        ("that as a boolean tensor", mask, {}, (None, None)),
    ):
        ours = {"ours": functools.partial(attention, pattern=pattern, causal=False, backend="native")}
        compare(label, ours | peers | others, inputs(LENGTH), pairs=8 * int(mask.sum()), targets=targets)


def neighborhood():
    pattern = Pattern.neighborhood(1, (56, 56), (7, 7))
    contenders = {
        "ours": functools.partial(attention, pattern=pattern, causal=False, backend="native"),
        "masked": functools.partial(sdpa, attn_mask=pattern.mask(56 * 56)),
    }
    compare("7 x 7 of 56 x 56", contenders, inputs(56 * 56), pairs=8 * 49 * 56 * 56, targets=(15, 15))


def growth():
    check_growth(TOP, most_time=None)


if __name__ == "__main__":
    run_sections([chosen, listed, masks, neighborhood, growth], __doc__)
