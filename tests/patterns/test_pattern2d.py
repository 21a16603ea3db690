import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blocksparse import BlockPattern1d
from blocksparse import BlockPattern2d as P
from pattern_models import defined_patterns, seeded

sizes = st.integers(0, 15)


def test_dense_lists_only_columns_that_exist():
    assert P.dense(4).iter_cols(7, 3) == [0, 1, 2]
    assert P.dense(4).iter_cols(0, 0) == []


@seeded
@given(defined_patterns, sizes, sizes)
def test_every_listing_follows_the_definition(defined, rows, cols):
    pattern, is_on = defined
    expected = [[bool(is_on(r, c)) for c in range(cols)] for r in range(rows)]
    assert [[pattern.is_active(r, c) for c in range(cols)] for r in range(rows)] == expected
    assert pattern.grid(rows, cols).tolist() == expected
    for r in range(rows):
        assert pattern.iter_cols(r, cols) == [c for c in range(cols) if expected[r][c]]

    size = pattern.block_size
    enlarged = [[expected[q // size][k // size] for k in range(cols)] for q in range(rows)]
    assert pattern.mask(rows, cols).tolist() == [[enlarged]]

    square = [(r, c) for r in range(rows) for c in range(rows) if is_on(r, c)]
    assert pattern.materialize(rows) == P.from_pairs(size, square) == P.from_grid(size, pattern.grid(rows))
    assert pattern.density(rows) == len(square) / max(rows**2, 1)


@seeded
@given(defined_patterns, sizes, sizes, sizes)
def test_runs_are_merged_and_start_at_any_row(defined, rows, cols, first_row):
    pattern, is_on = defined
    offsets, runs = pattern._runs(rows, cols, first_row)
    assert offsets.dtype == runs.dtype == np.int64 and offsets.shape == (rows + 1,) and runs.shape[1] == 2
    for r in range(rows):
        groups = [
            list(cs)
            for on, cs in itertools.groupby(range(cols), lambda c, r=r: is_on(first_row + r, c))
            if on
        ]
        assert runs[offsets[r] : offsets[r + 1]].tolist() == [[group[0], group[-1] + 1] for group in groups]


def test_mask_is_boolean_unless_asked():
    assert P.dense(2).mask(3).dtype == torch.bool
    assert P.dense(2).mask(3, dtype=torch.float64).tolist() == [[[[1, 1, 0], [1, 1, 0], [1, 1, 1]]]]
    assert P.dense(2).mask(3, 5, "meta").shape == (1, 1, 3, 5)


def test_lists_stay_lists_and_the_rest_is_flattened():
    a, b = P.from_pairs(1, [(0, 0), (0, 5)]), P.from_pairs(1, [(0, 0), (1, 1)])
    assert a | b == P.from_pairs(1, [(0, 0), (0, 5), (1, 1)])
    assert a & b == P.from_pairs(1, [(0, 0)])
    assert a - b == P.from_pairs(1, [(0, 5)])
    full, dense = P.full(1), P.dense(1)
    assert (full | dense) | a == full | (dense | a)
    assert ((full & dense) & (b & dense)).to_dict()["active_pairs"] == {
        "intersection": [{"full": {}}, None, [[0, 0], [1, 1]], None]
    }


def test_operands_must_match():
    with pytest.raises(ValueError, match="block_size=2 and block_size=4"):
        P.full(2) - P.full(4)
    for other in (BlockPattern1d.dense(2), 3, None):
        with pytest.raises(TypeError):
            P.full(2) | other


@pytest.mark.parametrize("per_row", [0, 1, 3, 40])
def test_random_draws_distinct_columns_up_to_the_diagonal(per_row):
    pattern = P.random(1, per_row, seed=5)
    grid = pattern.grid(64)
    assert grid.sum(1).tolist() == [min(per_row, r + 1) for r in range(64)]
    assert not grid.triu(1).any()
    assert torch.equal(pattern.grid(100, 9)[:64], grid[:, :9])


def test_random_is_even_over_pairs_of_columns():
    counts = Counter(tuple(P.random(1, 2, seed).iter_cols(4, 5)) for seed in range(5000))
    assert len(counts) == 10
    # The 99.9th percentile of chi-square with nine degrees of freedom.
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 27.9


def specified_random_row(per_row, seed, row):
    """The generator as docs/json.md gives it."""

    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    columns, key = range(min(per_row, row + 1)), mix(seed) ^ row
    for _ in range(24):
        key = mix(key)
        partners = [((key * (row + 1) >> 64) - x) % (row + 1) for x in columns]
        columns = [y if mix(key ^ max(x, y)) & 1 else x for x, y in zip(columns, partners, strict=True)]
    return sorted(columns)


@pytest.mark.parametrize("seed", [0, 1, 2**64 - 1])
@pytest.mark.parametrize("row", [0, 2, 3, 17, 1000, 2**40, 2**64 - 1])
def test_random_generator_never_changes(seed, row):
    assert P.random(8, 3, seed).iter_cols(row, 2**64 - 1) == specified_random_row(3, seed, row)


def test_a_neighborhood_moves_inward_at_the_edges():
    pattern = P.neighborhood(1, (4, 5), (3, 3))
    assert pattern.iter_cols(0, 99) == [0, 1, 2, 5, 6, 7, 10, 11, 12]
    assert pattern.iter_cols(19, 99) == [7, 8, 9, 12, 13, 14, 17, 18, 19]
    assert pattern.iter_cols(20, 99) == []
    assert (
        pattern.to_json() == '{"block_size":1,"active_pairs":{"neighborhood":{"shape":[4,5],"window":[3,3]}}}'
    )


def test_a_row_of_a_huge_neighborhood_costs_only_the_columns_asked_for():
    side = 2**21
    pattern = P.neighborhood(1, (side,) * 3, (side - 1, side - 1, 3))
    assert pattern.iter_cols(0, side + 2) == [0, 1, 2, side, side + 1]


@pytest.mark.parametrize(
    ("shape", "window", "message"),
    [
        ((4, 4), (3,), "shape has 2 axes and window has 1"),
        ((), (), "1 or more"),
        ((4, 4), (3, 2), r"window\[1\]=2 must be odd"),
        ((0,), (1,), r"at most shape\[0\]=0"),
        ((2**32, 2**32), (1, 1), r"2\*\*64 cells"),
    ],
)
def test_a_window_must_fit_its_grid(shape, window, message):
    with pytest.raises(ValueError, match=message):
        P.neighborhood(1, shape, window)
