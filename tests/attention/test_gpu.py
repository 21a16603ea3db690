import pytest
import torch

import blocksparse as bs
from attention.reference import TOLERANCES, assert_near, random_inputs, reference, results_and_gradients
from attention.test_random_options import random_case, tolerance_of
from blocksparse import BlockPattern2d as Pattern

pytestmark = pytest.mark.gpu


def assert_matches_on_cuda(attend, q, k, v, pattern, tolerance, **options):
    moved = {name: value.cuda() if torch.is_tensor(value) else value for name, value in options.items()}
    got = results_and_gradients(attend, q.cuda(), k.cuda(), v.cuda(), pattern, **moved)
    for mine, expected in zip(
        got, results_and_gradients(reference, q, k, v, pattern, **options), strict=True
    ):
        assert mine.is_cuda
        assert_near(mine.cpu(), expected, tolerance)


@pytest.mark.parametrize("seed", range(60))
def test_random_options(seed):
    q, k, v, pattern, options = random_case(seed)
    assert_matches_on_cuda(bs.attention, q, k, v, pattern, tolerance_of(q, options), **options)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("block", "dtype"), [(64, torch.float16), (128, torch.float32)])
def test_the_flex_route(block, dtype, compiled, monkeypatch):
    monkeypatch.delattr("blocksparse._attention.route.is_transformed")
    attend = torch.compile(bs.attention, fullgraph=True) if compiled else bs.attention
    pattern = Pattern.window(block, 1) | Pattern.columns(block, [0])
    assert_matches_on_cuda(
        attend, *random_inputs(2, 4, 700, 64, dtype), pattern, 4 * TOLERANCES[dtype], causal=True
    )


def test_the_torch_kernel_does_not_wait_for_the_device():
    q, k, v = (x.cuda().requires_grad_() for x in random_inputs(length=200))
    options = {
        "key_mask": torch.rand(2, 200, device="cuda") < 0.9,
        "q_offset": torch.tensor([0, -3]),
        "dropout_p": 0.1,
    }
    torch.cuda.set_sync_debug_mode("error")
    try:
        bs.attention(q, k, v, Pattern.window(16, 2), causal=True, **options).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert q.grad.isfinite().all()
