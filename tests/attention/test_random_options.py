"""Seeded random mixes of every option, at sizes around each edge of a vector, a panel, a tile and a chunk.

Set ATTENTION_CASES to run more of them.
"""

import os
import random

import pytest
import torch

import blocksparse as bs
from attention.reference import (
    TOLERANCES,
    assert_matches_reference,
    assert_near,
    results_and_gradients,
    visibility,
)
from blocksparse import BlockPattern2d as Pattern
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set

CASES = int(os.environ.get("ATTENTION_CASES", 120))
LENGTHS = [1, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 95, 96, 97, 130, 200]
WIDTHS = [1, 2, 5, 7, 8, 9, 16, 17, 32, 40, 64, 72, 260]


def random_pattern(rng, size):
    pairs = [(row, col) for row in range(12) for col in range(12) if rng.random() < 0.4]
    rules = [
        Pattern.dense(size),
        Pattern.full(size),
        Pattern.from_pairs(size, pairs),
        Pattern.window(size, rng.randrange(4), rng.randrange(3)) | Pattern.columns(size, [0]),
        Pattern.strided(size, 3, 1) | Pattern.window(size, 0),
        Pattern.random(size, 3, rng.randrange(100)),
        Pattern.segments(size, 3) | Pattern.rows(size, [1]),
        ~Pattern.window(size, 1),
    ]
    return rng.choice(rules)


def random_tensor(rng, shape, dtype):
    """Contiguous, permuted, sliced with a step, or expanded along one axis."""
    axis, kind = rng.randrange(4), rng.randrange(6)
    if kind == 0:
        order = rng.sample(range(4), 4)
        return torch.randn([shape[i] for i in order]).to(dtype).permute([order.index(i) for i in range(4)])
    if kind == 1:
        whole = torch.randn([2 * size + 1 if i == axis else size for i, size in enumerate(shape)]).to(dtype)
        return whole[(slice(None),) * axis + (slice(1, None, 2),)]
    return (
        torch.randn([1 if kind == 2 and i == axis else size for i, size in enumerate(shape)])
        .to(dtype)
        .expand(shape)
    )


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads = rng.choice([1, 2, 3]), rng.choice([1, 2, 4, 6])
    k_heads, v_heads = (rng.choice([n for n in range(1, heads + 1) if heads % n == 0]) for _ in "kv")
    queries, keys = rng.choice(LENGTHS), rng.choice(LENGTHS)
    queries = rng.choice([queries, queries, keys, keys, 1])
    width, v_width = rng.choice(WIDTHS), rng.choice(WIDTHS)
    normalize = rng.choice(["softmax", "softmax", "none", "l1"])
    # The gradient of l1 jumps where a score crosses 0, so rounding would decide the comparison.
    dtype = torch.float64 if normalize == "l1" else rng.choice([torch.float32, torch.float32, *TOLERANCES])
    shapes = (batch, heads, queries, width), (batch, k_heads, keys, width), (batch, v_heads, keys, v_width)
    q, k, v = (random_tensor(rng, shape, dtype) for shape in shapes)

    sizes = [1, 2, 3, 4, 8, 16, 20, 32, 48, 64, 65, 128]
    patterns = [random_pattern(rng, rng.choice(sizes)) for _ in range(heads)]
    kv_offset = rng.choice([0, 0, rng.randrange(-20, 70), torch.randint(-20, 70, (batch,))])
    lead = max(keys - queries, 0)
    shift = rng.choice([lead, lead, rng.randrange(lead + 1), torch.randint(lead + 1, (batch,))])
    options = {"causal": rng.choice([True, False, "strict"]), "normalize": normalize}
    options |= {"q_offset": kv_offset + shift, "kv_offset": kv_offset}
    bias_shape = [rng.choice([1, size, size]) for size in (batch, heads, queries, keys)]
    optional = {
        "scale": rng.uniform(-0.3, 0.3),
        "window": rng.choice([1, 2, 9, 40, 100]),
        "key_mask": torch.rand(batch, keys) < rng.choice([0.1, 0.6, 0.97]),
        "alibi": torch.rand(heads, dtype=torch.float64 if dtype == torch.float64 else torch.float32) / 4,
        "bias": random_tensor(rng, bias_shape, dtype),
        "return_lse": normalize == "softmax",
    }
    if queries <= keys:
        optional["document_ids"] = (torch.rand(batch, keys) < rng.choice([0.03, 0.3])).cumsum(1) % rng.choice(
            [3, 99]
        )
    options |= {name: value for name, value in optional.items() if rng.random() < 0.3}
    if "document_ids" not in options and rng.random() < 0.15:
        options["q_offset"] = rng.randrange(-70, 70)
    return q, k, v, patterns if rng.random() < 0.25 else patterns[0], options


def tolerance_of(q, options):
    # A row with one tiny score has gradients near 1e6 under l1; a long ALiBi uses up digits of float32.
    return TOLERANCES[q.dtype] * (
        100 if options["normalize"] == "l1" or (q.dtype == torch.float32 and "alibi" in options) else 1
    )


@pytest.mark.parametrize("name", runtime.instruction_sets())
def test_native_kernel_equals_dense_float64(name):
    first = CASES * runtime.instruction_sets().index(name)
    with instruction_set(name):
        for seed in range(first, first + CASES):
            check(seed, "native")


def test_torch_kernel_equals_dense_float64():
    for seed in range(CASES):
        check(seed, "torch")


def check(seed, backend):
    q, k, v, pattern, options = random_case(seed)
    try:
        assert_matches_reference(
            q, k, v, pattern, backend=backend, tolerance=tolerance_of(q, options), **options
        )
    except Exception as error:
        error.add_note(f"random_case({seed})")
        raise


def test_nan_in_what_takes_no_part_changes_nothing(backend):
    for seed in range(1000, 1000 + CASES // 2):
        q, k, v, pattern, options = random_case(seed)
        visible, _ = visibility(q, k, pattern, **options)
        poisoned = [q.masked_fill(~visible.any(3)[..., None], torch.nan)]
        for keys in (k, v):
            is_seen = visible.any(2).unflatten(1, (keys.shape[1], -1)).any(2)
            poisoned.append(keys.masked_fill(~is_seen[..., None], torch.nan))
        clean = results_and_gradients(bs.attention, q, k, v, pattern, backend=backend, **options)
        dirty = results_and_gradients(bs.attention, *poisoned, pattern, backend=backend, **options)
        for pair in zip(dirty, clean, strict=True):
            assert_near(*pair, tolerance_of(q, options), f"random_case({seed})")


def test_both_kernels_drop_the_same_weights():
    for seed in range(2000, 2000 + CASES // 3):
        q, k, v, pattern, options = random_case(seed)
        results = []
        for backend in ("native", "torch"):
            torch.manual_seed(seed)
            results.append(
                results_and_gradients(
                    bs.attention, q, k, v, pattern, backend=backend, dropout_p=0.3, **options
                )
            )
        for pair in zip(*results, strict=True):
            assert_near(*pair, tolerance_of(q, options), f"random_case({seed})")
