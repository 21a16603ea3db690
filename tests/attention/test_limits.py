"""Attention and the layers when memory runs short, when positions are far out, and at Ctrl-C."""

import functools
import signal
import time

import pytest
import torch

import blocksparse as bs
from attention.reference import assert_matches_reference, random_inputs, results_and_gradients
from blocksparse import BlockPattern2d as Pattern
from blocksparse._attention import layouts
from blocksparse._attention.call import Call
from blocksparse.nn import BlockSparseAttention, BlockSparseLinear
from memory_caps import attempt, needs_linux, run_apart, sweep


def attend_anew(*inputs, **options):
    layouts.cache.clear()
    return results_and_gradients(bs.attention, *inputs, backend="native", **options)


def train(layer, x):
    x = x.detach().requires_grad_()
    out = layer(x)
    return [out, *torch.autograd.grad(out.sum(), [x, *layer.parameters()])]


def sweep_attention_and_the_layers():
    long, wide = random_inputs(1, 1, 10_000, 1), random_inputs(1, 2, 8, 20_000)
    usual, ids = random_inputs(1, 4, 1024, 8), torch.arange(10_000)[None] // 3
    indices = bs.BlockIndices(torch.randint(-1, 128, (1, 4, 1024, 3)), 8, 1)
    for inputs, pattern, options in (
        (long, Pattern.window(1, 1), {}),
        (long, Pattern.dense(64), {"document_ids": ids, "per_document": True, "key_mask": ids % 5 > 0}),
        (wide, Pattern.dense(4), {"softcap": 3.0}),
        ([x.bfloat16() for x in wide], bs.TopKBlocks(1, 2), {}),
        (usual, bs.TopKBlocks(8, 2), {}),
        (usual, bs.TopKBlocks(2, 33), {"window": 80}),
        (usual, indices, {"bias": torch.randn(1024)}),
        (usual, torch.rand(1024, 1024) < 0.01, {}),
    ):
        sweep(functools.partial(attend_anew, *inputs, pattern, causal=True, **options))
    for layer, x in (
        (BlockSparseLinear(2048, 2048, Pattern.window(32, 1, 1)), torch.randn(200, 2048)),
        (BlockSparseLinear(30_000, 30_000, Pattern.window(1, 1)), torch.randn(2, 30_000)),
        (BlockSparseAttention(32, 4, bs.TopKBlocks(16, 2), causal=True), torch.randn(1, 1000, 32)),
    ):
        sweep(functools.partial(train, layer, x))


def run_out_of_memory_on_large_inputs():
    layer, x = BlockSparseLinear(4096, 4096, Pattern.window(32, 6, 6)), torch.randn(2048, 4096)
    torch.set_grad_enabled(False)
    out = attempt(lambda: layer(x), 33 << 20)
    assert out is None or torch.equal(out, layer(x))
    for shape, left in (((1, 1, 16_000_000, 1), 100 << 20), ((1, 1, 1, 2**24), 100 << 20)):
        ones = torch.ones(()).expand(shape)
        attend = functools.partial(bs.attention, ones, ones, ones, Pattern.window(1, 1), causal=True)
        assert attempt(attend, left) is None


@needs_linux
@pytest.mark.parametrize("calls", [sweep_attention_and_the_layers, run_out_of_memory_on_large_inputs])
def test_short_memory_gives_a_result_or_an_exception(calls):
    run_apart(calls)


def test_a_plan_lists_only_the_keys_of_each_querys_own_document():
    def size(length):
        q, ids = torch.empty(1, 1, length, 1), torch.arange(length)[None] // 256
        patterns = [Pattern.strided(16, 2).to_json()]
        return layouts.layout_of(Call(q, q, q, document_ids=ids, patterns=patterns)).size()

    assert size(163_840) == 10 * size(16_384)


@pytest.mark.parametrize("offset", [2**30, 2**59 + 5])
def test_far_positions_list_only_the_keys_that_the_call_holds(offset, backend):
    options = {"causal": True, "q_offset": offset, "kv_offset": offset, "backend": backend}
    for pattern in (
        Pattern.strided(16, 2),
        Pattern.strided(1, 2),
        bs.TopKBlocks(1, 1, Pattern.strided(1, 3)),
    ):
        assert_matches_reference(*random_inputs(length=4), pattern, **options)


@needs_linux
@pytest.mark.parametrize("part", ["forward", "one query", "choosing", "layer"])
def test_ctrl_c_stops_a_long_call(part):
    def ones(*shape):
        return torch.ones(shape[-1]).expand(shape)

    many = ones(1, 1, 300_000, 64)
    if part == "layer":
        call = functools.partial(BlockSparseLinear(8192, 8192, Pattern.full(64)), ones(50_000, 8192))
    elif part == "choosing":
        call = functools.partial(bs.TopKBlocks(1, 2).select, many, many, causal=False)
    else:
        q, k = (many, many) if part == "forward" else (ones(1, 1, 1, 64), ones(1, 1, 2**34, 64))
        call = functools.partial(bs.attention, q, k, k, Pattern.full(64), causal=False)
    before, start = signal.signal(signal.SIGALRM, signal.default_int_handler), time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    # Each call would take the processors half a minute or more.
    assert time.process_time() - start < 3 * torch.get_num_threads()
