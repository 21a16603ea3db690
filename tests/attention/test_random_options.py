"""Seeded random mixes of every option, at sizes around each edge of a vector, a panel, a tile and a chunk.

Set ATTENTION_CASES to run more of them.
"""

import os
import random

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import blocksparse as bs
from attention.reference import (
    TOLERANCES,
    assert_near,
    block_scores,
    reference,
    results_and_gradients,
    visibility,
)
from blocksparse import BlockPattern2d as Pattern
from blocksparse._attention import PatternWith
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set

CASES = int(os.environ.get("ATTENTION_CASES", 150))
LENGTHS = [1, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 95, 96, 97, 130, 200]
BLOCK_SIZES = [1, 2, 3, 4, 8, 16, 20, 32, 48, 64, 65, 128]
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


def random_indices(rng, batch, heads, queries, keys):
    size = rng.choice(BLOCK_SIZES)
    height = rng.choice([size, 1, 1, 2, 16, 100])
    groups = rng.choice([n for n in range(1, heads + 1) if heads % n == 0])
    shape = rng.choice([0, 1, 3, 6, 6]), rng.choice([1, batch]), groups, -(-queries // height)
    indices = torch.randint(-1, (keys + 70) // size + 2, shape, dtype=rng.choice([torch.int64, torch.int32]))
    return bs.BlockIndices(indices.permute(1, 2, 3, 0), size, height)


def random_mask(rng, *scores):
    shape = [rng.choice([1, size, size, size]) for size in scores]
    side = rng.choice([1, 1, 5, 16, 64])
    coarse = torch.rand(*shape[:2], -(-shape[2] // side), -(-shape[3] // side)) < rng.choice(
        [0.05, 0.4, 0.95]
    )
    mask = coarse.repeat_interleave(side, 2).repeat_interleave(side, 3)[:, :, : shape[2], : shape[3]]
    return rng.choice([mask, mask, mask.mT.contiguous().mT, mask[0, 0]])


def random_block_mask(rng, batch, heads, queries, keys):
    table, reach = torch.rand(batch, keys) < 0.8, rng.randrange(1, 80)
    mask_mod = rng.choice(
        [
            lambda b, h, i, j: (i - j).abs() < reach,
            lambda b, h, i, j: (i >= j) & table[b, j],
            lambda b, h, i, j: j < i + reach - 9 * h,
        ]
    )
    planes, sides = [rng.choice([None, batch]), rng.choice([None, heads])], rng.choice([16, 128, (32, 8)])
    mask = create_block_mask(mask_mod, *planes, queries, keys, "cpu", sides)
    if rng.random() < 0.3:
        # Lists that the function alone would not give.
        lists = mask.full_kv_num_blocks, mask.full_kv_indices, mask.kv_num_blocks, mask.kv_indices
        return BlockMask.from_kv_blocks(
            *lists[: rng.choice([2, 4])], BLOCK_SIZE=sides, mask_mod=mask_mod, seq_lengths=(queries, keys)
        )
    return mask


def random_top(rng, *_):
    size = rng.choice([1, 3, 4, 8, 8, 16, 16, 20, 64])
    always = rng.choice(
        [None, Pattern.window(size, 1) | Pattern.columns(size, [0]), random_pattern(rng, size)]
    )
    return bs.TopKBlocks(size, rng.choice([0, 1, 2, 2, 5, 40, 2**63]), always)


def random_static(rng, batch, heads, *_):
    patterns = [random_pattern(rng, rng.choice(BLOCK_SIZES)) for _ in range(heads)]
    return patterns if rng.random() < 0.25 else patterns[0]


FORMS = [random_static] * 3 + [random_indices, random_top] * 2 + [random_mask, random_block_mask]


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


def random_case(seed, forms=FORMS):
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

    pattern = rng.choice(forms)(rng, batch, heads, queries, keys)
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
        "softcap": rng.choice([0.5, 3, 1e6]),
        "return_lse": normalize == "softmax",
    }
    if queries <= keys:
        optional["document_ids"] = (torch.rand(batch, keys) < rng.choice([0.03, 0.3])).cumsum(1) % rng.choice(
            [3, 99]
        )
    options |= {name: value for name, value in optional.items() if rng.random() < 0.3}
    if "bias" in options and normalize == "softmax" and rng.random() < 0.4:
        options["bias"] = options["bias"].masked_fill(~random_mask(rng, *bias_shape), -torch.inf)
    if "document_ids" in options:
        options["per_document"] = rng.random() < 0.6
    if "document_ids" not in options and rng.random() < 0.15:
        options["q_offset"] = rng.randrange(-70, 70)
    return q, k, v, pattern, options


def rules_of(options):
    names = "causal", "window", "q_offset", "kv_offset", "key_mask", "document_ids", "per_document"
    return {name: options[name] for name in names if name in options}


def settled(q, k, pattern, options, backend="native"):
    """The blocks that a `TopKBlocks` chose, since rounding decides between nearly equal scores."""
    is_top = isinstance(pattern, bs.TopKBlocks)
    return pattern.select(q, k, backend=backend, **rules_of(options)) if is_top else pattern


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
        got = results_and_gradients(bs.attention, q, k, v, pattern, backend=backend, **options)
        blocks = settled(q, k, pattern, options, backend)
        assert got[0].dtype == q.dtype
        for index, pair in enumerate(
            zip(got, results_and_gradients(reference, q, k, v, blocks, **options), strict=True)
        ):
            assert_near(*pair, tolerance_of(q, options), f"result {index}")
        if blocks is not pattern:
            check_choice(q, k, pattern, blocks, rules_of(options))
    except Exception as error:
        error.add_note(f"random_case({seed})")
        raise


def check_choice(q, k, top, chosen, rules):
    scores, is_eligible, _, block = block_scores(q, k, top, **rules)
    visible, _ = visibility(q, k, chosen, **rules)
    expected, _ = visibility(q, k, top, **rules)
    assert torch.equal(visible & ~is_eligible, expected & ~is_eligible)

    def count(is_seen):
        blocks = block.where(is_seen & is_eligible, -1).sort(3).values
        return (blocks.diff(dim=3, prepend=torch.full_like(blocks[..., :1], -1)) != 0).sum(3)

    assert torch.equal(count(visible), count(expected))
    worst_taken = scores.where(is_eligible & visible, torch.inf).amin(3)
    assert (worst_taken >= scores.where(is_eligible & ~visible, -torch.inf).amax(3) - 1e-4).all()


def test_nan_in_what_takes_no_part_changes_nothing(backend):
    for seed in range(1000, 1000 + CASES // 2):
        q, k, v, pattern, options = random_case(seed)
        pattern = settled(q, k, pattern, options)
        visible, _ = visibility(q, k, pattern, **options)
        if "bias" in options:
            visible = visible & (options["bias"] != -torch.inf)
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
        pattern, results = settled(q, k, pattern, options), []
        for backend in ("native", "torch"):
            torch.manual_seed(seed)
            results.append(
                results_and_gradients(
                    bs.attention, q, k, v, pattern, backend=backend, dropout_p=0.3, **options
                )
            )
        for pair in zip(*results, strict=True):
            assert_near(*pair, tolerance_of(q, options), f"random_case({seed})")


def test_dropped_keys_and_a_mask_function_hide_what_a_mask_would(backend):
    for seed in range(3000, 3000 + CASES // 3):
        q, k, v, pattern, options = random_case(seed, [random_static, random_indices])
        for name in ("bias", "per_document"):
            options.pop(name, None)
        rng, keys = random.Random(seed), k.shape[2]
        # With documents the queries must lie in the last run.
        first = torch.as_tensor(options["q_offset"] - options["kv_offset"]).min()
        ends = sorted(rng.choices(range((int(first) if "document_ids" in options else keys - 1) + 1), k=5))
        held = list(zip(ends[::2], [*ends[1::2], keys], strict=True))
        tokens = torch.cat([torch.arange(*run) for run in held])
        shown = random_mask(rng, *q.shape[:3], keys).expand(*q.shape[:3], keys)

        def compacted(q, k, v, pattern, shown=shown, held=held, tokens=tokens, seed=seed, **options):
            options |= {
                name: options[name][:, tokens] for name in ("key_mask", "document_ids") if name in options
            }
            table = shown[..., tokens]
            mask = {"mask": table} if seed % 2 else {"mask_mod": lambda *place: table[place]}
            pattern = PatternWith(pattern, held=held, **mask)
            return bs.attention(q, k[:, :, tokens], v[:, :, tokens], pattern, backend=backend, **options)

        visible = visibility(q, k, pattern, **options)[0] & shown & torch.isin(torch.arange(keys), tokens)
        got = results_and_gradients(compacted, q, k, v, pattern, **options)
        for pair in zip(got, results_and_gradients(reference, q, k, v, visible, **options), strict=True):
            assert_near(*pair, tolerance_of(q, options), f"seed {seed}")
