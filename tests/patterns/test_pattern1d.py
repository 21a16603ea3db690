import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blocksparse import BlockPattern1d as L
from pattern_models import indices, seeded


def test_last_block_may_be_short_and_later_ones_are_ignored():
    mask = L.from_blocks(2, {0, 2, 9}).mask(5)
    assert mask.dtype == torch.float32
    assert mask.tolist() == [[[[1, 1, 0, 0, 1]]]]


@seeded
@given(st.integers(1, 5), st.none() | indices, st.integers(0, 40))
def test_mask_and_indices_follow_membership(size, blocks, elements):
    pattern = L.dense(size) if blocks is None else L.from_blocks(size, blocks)
    on = [blocks is None or element // size in blocks for element in range(elements)]
    assert [pattern.is_block_active(element // size) for element in range(elements)] == on
    assert pattern.mask(elements, dtype=torch.bool).tolist() == [[[on]]]
    assert pattern.indices(elements).tolist() == [element for element in range(elements) if on[element]]
    assert pattern.indices(elements).dtype == torch.int64
    assert pattern.is_sparse == (blocks is not None)


def test_masks_are_fresh_and_go_where_they_are_asked():
    pattern = L.dense(2)
    pattern.mask(3, dtype=torch.bool).zero_()
    assert pattern.mask(3, dtype=torch.bool).all()
    assert pattern.mask(3, "meta").is_meta and pattern.indices(3, "meta").is_meta
    with torch.device("meta"):
        assert pattern.mask(3).is_meta


@seeded
@given(indices, indices, st.sampled_from([operator.or_, operator.and_, operator.sub]))
def test_algebra_is_that_of_sets(left, right, op):
    assert op(L.from_blocks(2, left), L.from_blocks(2, right)) == L.from_blocks(2, op(set(left), set(right)))


def test_algebra_with_dense():
    dense, some, none = L.dense(2), L.from_blocks(2, [1]), L.from_blocks(2, [])
    assert dense | some == some | dense == dense & dense == dense
    assert dense & some == some & dense == some
    assert some - dense == dense - dense == none
    with pytest.raises(ValueError, match="no finite list"):
        dense - some
    with pytest.raises(ValueError, match="block_size=2 and block_size=3"):
        dense | L.dense(3)


def test_from_scores_sums_blocks_and_breaks_ties_downwards():
    scores = torch.tensor([1.0, 1, 5, -4, 2, 0, 3], requires_grad=True)
    assert L.from_scores(2, scores, 0.5) == L.from_blocks(2, [0, 3])
    assert L.from_scores(2, scores.bfloat16(), 0.51) == L.from_blocks(2, [0, 2, 3])
    assert L.from_scores(2**64 - 1, scores, 1) == L.from_blocks(2**64 - 1, [0])
    assert L.from_scores(2, torch.empty(0), 1) == L.from_scores(2, scores, 0) == L.from_blocks(2, [])


@pytest.mark.parametrize(
    ("density", "total", "kept"),
    [
        (0.07, 100, 7),
        (np.float32(0.07), 100, 7),
        (torch.tensor(0.07), 100, 7),
        (Fraction(7, 100), 100, 7),
        (5 / 7, 7, 5),
        (1 - 0.7, 10, 3),
        (0.0700001, 100, 8),
        (1e-300, 100, 1),
    ],
)
def test_from_scores_rounds_up_but_not_by_float_error(density, total, kept):
    assert L.from_scores(1, torch.zeros(total), density) == L.from_blocks(1, range(kept))


@pytest.mark.parametrize(
    ("scores", "density", "error", "message"),
    [
        (torch.ones(2, 2), 0.5, ValueError, r"shape \(2, 2\)"),
        (torch.tensor([1, torch.nan]), 0.5, ValueError, "NaN in block 1"),
        (torch.ones(2, dtype=torch.complex64), 0.5, TypeError, "real numbers"),
        (torch.ones(2), 1.5, ValueError, "density=1.5"),
        (torch.ones(2), float("nan"), ValueError, "density=nan"),
        (torch.ones(2), "0.5", TypeError, "density='0.5'"),
        (torch.ones(2), True, TypeError, "density=True"),
    ],
)
def test_from_scores_refuses(scores, density, error, message):
    with pytest.raises(error, match=message):
        L.from_scores(1, scores, density)
