"""Generating a token at a time from `BlockSparseAttention`'s cache: 8 heads of width 64."""

import torch
from torch.nn import functional

from blocksparse import BlockPattern2d, TopKBlocks
from blocksparse.nn import BlockSparseAttention
from harness import check_agreement, race, report

DIM, HEADS = 512, 8
SINK = BlockPattern2d.columns(64, [0])


def chosen_blocks(length=32_768):
    """The layer beside its own projections around SDPA, which reads a cache that has been allocated in full."""
    layer = BlockSparseAttention(
        DIM, HEADS, TopKBlocks(64, 5, BlockPattern2d.window(64, 1) | SINK), causal=True
    )
    x, cache = torch.randn(1, length + 1, DIM), layer.new_cache()
    token = x[:, length:]

    def heads(project, tokens):
        return project(tokens).unflatten(2, (HEADS, -1)).transpose(1, 2)

    layer(x[:, :length], cache=cache)
    k, v = (heads(project, x).contiguous() for project in (layer.k_proj, layer.v_proj))

    def ours(count=1):
        cache.truncate(length)
        return [layer(token, cache=cache) for _ in range(count)]

    def sdpa(mask=None):
        k[:, :, length:], v[:, :, length:] = heads(layer.k_proj, token), heads(layer.v_proj, token)
        mixed = functional.scaled_dot_product_attention(heads(layer.q_proj, token), k, v, mask)
        return layer.out_proj(mixed.transpose(1, 2).flatten(2))

    chosen = layer.pattern.select(heads(layer.q_proj, token), k, causal=True, q_offset=length).indices
    check_agreement("decoding", ours(), [sdpa((torch.arange(length + 1) // 64 == chosen[..., None]).any(3))])
    # Taking turns at every token, SDPA's 134 MB push the weights and the interpreter out of the CPU's caches.
    for count in (1, 16):
        turns = {"ours": lambda n=count: ours(n), "SDPA": lambda n=count: [sdpa() for _ in range(n)]}
        times = {name: taken / count for name, taken in race(turns, most=100).items()}
        report(f"top-k on {length}, turns of {count}", times, target=10)


def evicting(early=2000, late=20_000):
    layer = BlockSparseAttention(DIM, HEADS, BlockPattern2d.window(64, 7) | SINK, causal=True, rotary=10000.0)
    caches = {tokens: layer.new_cache(evict=True) for tokens in (early, late)}
    token = torch.randn(1, 1, DIM)

    def generate(cache, count=64):
        for _ in range(count):
            layer(token, cache=cache)

    for tokens, cache in caches.items():
        generate(cache, tokens)
    sizes = {tokens: cache.nbytes for tokens, cache in caches.items()}
    times = race({tokens: lambda c=cache: generate(c) for tokens, cache in caches.items()}, most=15)
    for tokens, size in sizes.items():
        print(
            f"window and sink, evict=True, after {tokens:>6}: {size / 1e6:.2f} MB, {times[tokens] / 64:.3f} ms a token"
        )


if __name__ == "__main__":
    with torch.inference_mode():
        chosen_blocks()
        evicting()
