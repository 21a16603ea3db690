"""Large results live in memory that is used again, and the largest are written past the cache."""

import pytest
import torch

from blocksparse import scan
from blocksparse._scan.backends import pool

from .compare import python_loop

WIDTH = 1024
LONG_ENOUGH = 2 * pool.LEAST_BYTES // (4 * WIDTH)


def multiples_of(value, length):
    return scan(lambda h, _: (h + value,) * 2, torch.zeros(WIDTH), steps=length, backend="native")[1]


def test_a_block_serves_a_similar_length_once_it_is_free():
    address = multiples_of(1.0, LONG_ENOUGH).data_ptr()
    again = multiples_of(2.0, LONG_ENOUGH - 3)
    assert again.data_ptr() == address
    assert again.untyped_storage().nbytes() == again.nbytes
    assert again[:, 0].tolist() == list(range(2, 2 * LONG_ENOUGH - 5, 2))


def test_a_block_begins_at_a_huge_page():
    assert pool.empty((5 * pool.LEAST_BYTES + 1,), torch.uint8).data_ptr() % (2 << 20) == 0


@pytest.mark.parametrize("keep", [lambda ys: ys[7], lambda ys: ys.detach()[7].numpy(), lambda ys: ys.data[7]])
def test_a_view_keeps_its_values(keep):
    kept = keep(multiples_of(1.0, LONG_ENOUGH))
    multiples_of(5.0, LONG_ENOUGH)
    assert (kept == 8).all()


@pytest.mark.parametrize("shape", [(), torch.Size([5]), (3, 1, 4), (2, 0, 3), (1,) * 10 + (2,)])
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_small_result_is_like_any_new_tensor(shape, is_inference):
    with torch.inference_mode(is_inference):
        ours, torchs = pool.empty(shape, torch.float64), torch.empty(shape, dtype=torch.float64)
        assert (ours.shape, ours.stride(), ours.dtype) == (torchs.shape, torchs.stride(), torchs.dtype)
        assert ours.is_inference() == is_inference
        assert ours.resize_(100).fill_(1).sum() == 100


def test_idle_memory_is_bounded():
    blocks = [pool.empty((pool.MOST_IDLE_BYTES // 16,), torch.float32) for _ in range(6)]
    blocks.clear()
    assert pool.idle_bytes() == pool.MOST_IDLE_BYTES
    pool.empty((pool.LEAST_BYTES,), torch.float32)
    assert pool.idle_bytes() == 4 * pool.LEAST_BYTES


@pytest.mark.parametrize(
    ("width", "options"), [(256, {}), (273, {"reverse": True}), (256, {"dim": 1, "out_dim": 1})]
)
def test_sequences_too_large_for_the_cache(width, options):
    xs = torch.randn(2100, 8, width).movedim(0, options.get("dim", 0)).contiguous()
    arguments = (lambda h, x: (0.5 * h + x,) * 2, torch.zeros(8, width), xs)
    assert torch.equal(
        scan(*arguments, backend="native", **options)[1], python_loop(*arguments, **options)[1]
    )
