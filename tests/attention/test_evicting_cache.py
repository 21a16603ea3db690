import copy
import random

import pytest
import torch
from hypothesis import given

from attention.reference import assert_near
from blocksparse import BlockPattern2d as Pattern
from blocksparse import TopKBlocks
from blocksparse.nn import BlockSparseAttention
from pattern_models import defined_patterns, seeded

SINK = Pattern.window(4, 1) | Pattern.columns(4, [0])
PATTERNS = [
    SINK,
    Pattern.segments(3, 4),
    Pattern.strided(2, 5) | Pattern.window(2, 0),
    Pattern.random(2, 3, 0) & Pattern.window(2, 6),
    Pattern.from_pairs(8, [(row, row // 3) for row in range(12)]),
    Pattern.neighborhood(1, (12, 10), (3, 3)),
    [SINK, Pattern.window(1, 2), Pattern.columns(3, [2]), Pattern.window(5, 0)],
    Pattern.dense(4),
    TopKBlocks(4, 2),
    TopKBlocks(4, 0, SINK),
]


def make(pattern=SINK, length=120, **options):
    options = {"causal": True, "backend": "native", "dtype": torch.float64} | options
    return BlockSparseAttention(8, 4, pattern, **options), torch.randn(2, length, 8, dtype=torch.float64)


def fed(layer, x, cache):
    return torch.cat([layer(token, cache=cache) for token in x.split(1, 1)], 1)


@seeded
@given(defined_patterns)
def test_no_column_that_a_later_row_sees_is_given_up(defined):
    pattern, is_on = defined
    for row in (0, 3, 9, 14):
        kept = {col for start, stop in pattern._core.later_runs(row, 1, 12) for col in range(start, stop)}
        assert kept >= {col for col in range(1, 12) if any(is_on(later, col) for later in range(row, 30))}


@pytest.mark.parametrize("seed", range(40))
def test_evicting_changes_no_result(seed, backend):
    pick = random.Random(seed).choice
    layer, x = make(
        PATTERNS[seed % len(PATTERNS)],
        causal=pick([True, "strict"]),
        window=pick([None, 1, 22]),
        alibi=pick([None, [0.5, 0.2, 0.1, 0.0]]),
        rotary=pick([None, 50.0]),
        per_document=pick([True, False]),
        kv_heads=pick([2, 4]),
        backend=backend,
    )
    # The second kind of document comes back after others.
    documents = pick([(torch.rand(2, 120) < 0.03).cumsum(1), (torch.rand(2, 120) < 0.06).cumsum(1) % 2])
    per_token = pick([{}, {"key_mask": torch.rand(2, 120) < 0.8}]) | pick([{}, {"document_ids": documents}])
    offset, bias = (
        pick([None, 7, torch.tensor([0, -9]), torch.tensor([2**40, -3])]),
        pick([None, torch.randn(120, 120)]),
    )
    cache, outputs = layer.new_cache(evict=True), []
    with torch.set_grad_enabled(pick([False, False, True])):
        while (start := cache.length) < 120:
            new = slice(start, start + pick([0, 1, 1, 1, 2, 7, 30]))
            options = {name: value[:, new] for name, value in per_token.items()}
            options |= {
                "offset": None if start else offset,
                "bias": None if bias is None else bias[new, : new.stop],
            }
            outputs.append(layer(x[:, new], cache=cache, **options))
    assert_near(torch.cat(outputs, 1), layer(x, offset=offset, bias=bias, **per_token), 1e-10)


@pytest.mark.parametrize(
    ("pattern", "window"),
    [
        (SINK, None),
        (Pattern.dense(4), 10),
        (TopKBlocks(4, 1), 30),
        (Pattern.dense(4) - ~SINK, None),
        (PATTERNS[3], None),
    ],
)
@torch.no_grad()
def test_memory_stops_growing(pattern, window):
    layer, x = make(pattern, 200, window=window)
    cache, sizes = layer.new_cache(evict=True), []
    for _ in range(4):
        fed(layer, x, cache)
        sizes.append(cache.nbytes)
    assert cache.length == 800
    assert max(sizes) <= 1.05 * sizes[0]
    assert sizes[0] < 200 * 2 * x[:, 0].nbytes


@torch.no_grad()
def test_a_long_prompt_gives_its_memory_back():
    layer, x = make(length=2000)
    whole, evicting = layer.new_cache(), layer.new_cache(evict=True)
    assert whole.nbytes == 0
    layer(x, cache=whole), layer(x, cache=evicting)
    assert whole.nbytes == 2 * x.nbytes
    assert evicting.nbytes < whole.nbytes / 15


def test_gradients_flow_through_an_evicting_cache():
    layer, x = make(length=50)
    x.requires_grad_()
    results = fed(layer, x, layer.new_cache(evict=True)), layer(x)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), 1e-10)


@torch.no_grad()
def test_truncating_gives_the_right_result_or_an_error_and_no_change():
    layer, x = make()
    cache, expected, refused = layer.new_cache(evict=True), layer(x), []
    layer(x[:, :100], cache=cache)
    for length in range(101):
        twin = copy.copy(cache)
        try:
            twin.truncate(length)
        except ValueError as error:
            assert f"length={length} needs keys" in str(error)
            refused.append(length)
        start = twin.length
        assert_near(layer(x[:, start:], cache=twin), expected[:, start:], 1e-10)
    # The sink and the last 16 tokens can always be gone back to.
    assert refused == list(range(5, 84))


@pytest.mark.parametrize("pattern", [SINK, TopKBlocks(4, 2)])
@torch.no_grad()
def test_beams_and_speculation_keep_keys_and_means_in_step(pattern):
    layer, x = make(pattern, window=40, per_document=True)
    ids, offset, rows = (torch.rand(2, 120) < 0.02).cumsum(1), torch.tensor([0, -5]), torch.tensor([1, 1, 0])
    expected, cache = layer(x, document_ids=ids, offset=offset), layer.new_cache(evict=True)
    layer(x[:, :70], cache=cache, document_ids=ids[:, :70], offset=offset)
    layer(torch.randn_like(x[:, :16]), cache=cache, document_ids=ids[:, 70:86] + 1)
    cache.truncate(70)
    cache.reorder(rows)
    for twin in (copy.copy(cache), copy.deepcopy(cache), cache):
        assert_near(layer(x[rows, 70:], cache=twin, document_ids=ids[rows, 70:]), expected[rows, 70:], 1e-10)


def test_a_cache_that_evicts_for_another_pattern_is_refused():
    layer, x = make()
    cache = layer.new_cache(evict=True)
    layer.pattern = Pattern.dense(4)
    with pytest.raises(ValueError, match="make a new one"):
        layer(x, cache=cache)


@pytest.mark.parametrize("per_document", [False, True])
def test_a_cache_that_evicts_for_another_per_document_is_refused(per_document):
    layer, x = make(per_document=per_document)
    cache, ids = layer.new_cache(evict=True), torch.zeros(x.shape[:2], dtype=torch.int64)
    layer(x, cache=cache, document_ids=ids)
    layer.per_document = not per_document
    with pytest.raises(ValueError, match="per_document"):
        layer(x, cache=cache, document_ids=ids)


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_a_compiled_layer_evicts_too():
    layer, x = make(length=200)
    torch.compiler.reset()
    compiled, cache = torch.compile(layer, backend="eager"), layer.new_cache(evict=True)
    assert_near(torch.cat([compiled(piece, cache=cache) for piece in x.split(100, 1)], 1), layer(x), 1e-10)
    assert cache.nbytes < 2 * x.nbytes
