"""Threads, processes, memory and huge numbers."""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import blocksparse as bs
from attention.reference import (
    assert_matches_reference,
    assert_near,
    random_inputs,
    reference,
    results_and_gradients,
)
from blocksparse import BlockPattern2d as Pattern
from blocksparse import _runtime
from blocksparse._attention import layouts

PATTERN = Pattern.window(16, 3) | Pattern.columns(16, [0])
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork or /proc")


def train(length=300, backend="native"):
    return results_and_gradients(
        bs.attention, *random_inputs(length=length, width=32), PATTERN, causal=True, backend=backend
    )


def test_kernels_run_on_as_many_threads_as_torch(set_threads):
    assert _runtime.ON_TORCH_POOL
    for threads in (1, 3):
        set_threads(threads)
        assert _runtime.runtime.threads() == threads


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize(
    ("batch", "k_heads", "v_heads", "queries"), [(1, 1, 1, 260), (2, 2, 3, 260), (5, 6, 6, 70), (1, 1, 2, 1)]
)
def test_any_number_of_threads_is_right_and_repeats_bit_for_bit(
    threads, batch, k_heads, v_heads, queries, set_threads
):
    set_threads(threads)
    q, k, v = random_inputs(batch, 6, 260, 32)
    inputs = q[:, :, -queries:], k[:, :k_heads], v[:, :v_heads], PATTERN
    for extra in ({}, {"bias": torch.randn(6, 1, 260), "alibi": torch.rand(6) / 50}):
        options = {"causal": True, "q_offset": 260 - queries, "backend": "native"} | extra
        assert_matches_reference(*inputs, **options)
        assert all(
            map(torch.equal, *(results_and_gradients(bs.attention, *inputs, **options) for _ in range(2)))
        )


def test_eight_python_threads_at_once(backend):
    lengths = [150 + index % 70 for index in range(0, 160, 5)]
    expected = {length: train(length, backend) for length in set(lengths)}
    with ThreadPoolExecutor(8) as pool:
        for length, got in zip(
            lengths, pool.map(functools.partial(train, backend=backend), lengths), strict=True
        ):
            for pair in zip(got, expected[length], strict=True):
                assert_near(*pair, 1e-6)


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_linux), "spawn"])
def test_a_data_loader_worker_gives_the_same_after_a_threaded_call(method):
    inputs = random_inputs(length=300, width=32)
    collate = functools.partial(
        bs.attention, k=inputs[1], v=inputs[2], pattern=PATTERN, causal=True, backend="native"
    )
    expected = collate(inputs[0])
    loader = DataLoader(
        [inputs[0]], None, num_workers=1, collate_fn=collate, multiprocessing_context=method, timeout=100
    )
    assert torch.equal(next(iter(loader)), expected)


@needs_linux
def test_a_forked_child_that_keeps_its_threads_does_not_hang(set_threads):
    set_threads(2)
    attend = functools.partial(bs.attention, *random_inputs(length=300, width=32), PATTERN, causal=True)
    expected = attend().numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((attend().numpy() != expected).any()))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@needs_linux
def test_memory_stays_flat_as_lengths_and_patterns_change():
    def resident_megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    steps, inputs = int(os.environ.get("ATTENTION_STEPS", 1500)), random_inputs(1, 2, 200, requires_grad=True)
    for step in range(steps):
        pattern = Pattern.random(1 + step % 19, 3, step)
        bs.attention(*(x[:, :, : 1 + step * 7 % 200] for x in inputs), pattern, causal=True).sum().backward()
        if step == 500:
            settled = resident_megabytes()
    assert resident_megabytes() - settled < 5
    assert len(layouts.cache.items) <= layouts.MAX_LAYOUTS
    assert layouts.cache.size <= layouts.MAX_CACHED_SIZE


class LargestTensor(TorchDispatchMode):
    elements = total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
            self.total += result.numel() if function is torch.ops.aten.bmm.default else 0
        return result


def test_the_torch_kernel_works_in_pieces_and_skips_other_documents(monkeypatch):
    for module in ("route", "ops"):
        monkeypatch.setattr(f"blocksparse._attention.{module}.is_traced", lambda _: False)
    length = 4096
    with LargestTensor() as seen:
        ids = torch.arange(length)[None] // 128
        results_and_gradients(
            bs.attention,
            *random_inputs(1, 1, length),
            Pattern.dense(64),
            causal=True,
            document_ids=ids,
            backend="torch",
        )
    assert seen.elements <= length**2 / 4
    assert seen.total <= length**2 / 6


@pytest.mark.parametrize("size", [2**31, 2**62 + 1, 2**64 - 1])
def test_a_huge_block_or_window(size, backend):
    assert_matches_reference(*random_inputs(), Pattern.dense(size), causal=False, backend=backend)
    outs = (
        bs.attention(*random_inputs(), PATTERN, causal=False, window=w, backend=backend) for w in (size, None)
    )
    assert torch.equal(*outs)


@pytest.mark.parametrize("q_offset", [2**60, 2**40 + 5, -(2**60)])
@pytest.mark.parametrize("kv_offset", [2**60, 2**40, 0, -(2**60)])
def test_huge_offsets(q_offset, kv_offset, backend):
    for pattern in (PATTERN, Pattern.full(1), Pattern.dense(2**59 + 1)):
        assert_matches_reference(
            *random_inputs(), pattern, causal=True, q_offset=q_offset, kv_offset=kv_offset, backend=backend
        )


def test_a_step_costs_nothing_for_the_keys_it_skips(backend):
    q, k, v = random_inputs(1, 2, 1, dtype=torch.bfloat16)
    k, v = (x.expand(-1, -1, 2**40, -1) for x in (k, v))
    out = bs.attention(q, k, v, PATTERN, causal=True, q_offset=2**40 - 1, backend=backend)
    assert_near(out, reference(q, k[:, :, :1], v[:, :, :1], PATTERN, causal=True), 1e-6)


def test_what_cannot_fit_in_memory_is_refused(backend):
    one = torch.ones(1, 1, 1, 8)
    many = one.expand(-1, -1, 2**50, -1)
    with pytest.raises(RuntimeError, match="memory"):
        bs.attention(many, many, many, PATTERN, causal=True, backend=backend)
    with pytest.raises(ValueError, match="limit"):
        bs.attention(one, many, many, Pattern.strided(1, 2), causal=False, backend=backend)
