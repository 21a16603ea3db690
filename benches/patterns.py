"""Masks made from a pattern's blocks, beside masks made from its tokens."""

import torch
from torch.nn.attention.flex_attention import create_block_mask

from blocksparse import BlockPattern2d
from harness import race, report

BLOCK, BEFORE = 64, 7


def in_window(batch, head, q, kv):
    return (kv <= q) & (q // BLOCK - kv // BLOCK <= BEFORE)


def block_mask(length=16_384):
    contenders = {
        "ours": lambda: BlockPattern2d.window(BLOCK, BEFORE).to_block_mask(length, causal=True),
        "create_block_mask": lambda: create_block_mask(
            in_window, 1, 1, length, length, "cpu", BLOCK_SIZE=BLOCK
        ),
    }
    ours, theirs = (make() for make in contenders.values())
    for table in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        if not torch.equal(getattr(ours, table), getattr(theirs, table)):
            raise SystemExit(f"to_block_mask: {table} differs")
    report(f"to_block_mask, T {length}", race(contenders), target=200)


def token_mask(length=4096):
    def broadcast():
        block = torch.arange(length) // BLOCK
        return (block <= block[:, None]) & (block >= block[:, None] - BEFORE)

    contenders = {
        "ours": lambda: BlockPattern2d.window(BLOCK, BEFORE).mask(length)[0, 0],
        "broadcast": broadcast,
    }
    if not torch.equal(*(make() for make in contenders.values())):
        raise SystemExit("mask: the results differ")
    report(f"mask, T {length}", race(contenders))


if __name__ == "__main__":
    block_mask()
    token_mask()
