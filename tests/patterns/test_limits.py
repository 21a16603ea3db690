"""Huge indices and lengths work where the answer is small, and are refused where it is not."""

import functools
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from blocksparse import BlockPattern1d as L
from blocksparse import BlockPattern2d as P
from blocksparse import PatternError

TOP = 2**64 - 1


def test_huge_indices_cost_nothing():
    pairs = P.from_pairs(TOP, [(0, 0), (10**15, 7), (TOP, TOP)])
    assert pairs.is_active(TOP, TOP) and pairs.iter_cols(10**15, TOP) == [7] and pairs.mask(3).all()
    assert pairs.materialize(10**16) == P.from_pairs(TOP, [(0, 0), (10**15, 7)])
    assert pairs.density(10**16) == 2 / 10**32
    assert P.from_json(pairs.to_json()) == pairs
    assert L.from_blocks(2, [1, 10**15, TOP]).indices(10**18).tolist() == [2, 3, 2 * 10**15, 2 * 10**15 + 1]
    assert L.from_blocks(TOP, [1, TOP]).mask(4).sum() == 0


def test_huge_arguments_do_not_wrap():
    assert P.window(1, TOP, TOP).grid(3).all() and P.segments(1, TOP).grid(3).all()
    assert P.window(1, 2, 2).iter_cols(TOP, TOP) == [TOP - 2, TOP - 1]
    assert P.strided(1, TOP - 2, 1).iter_cols(0, TOP) == [1, TOP - 1]
    assert torch.equal(P.random(1, TOP, TOP).grid(5), P.dense(1).grid(5))
    half = P.random(1, 10**17, 0)
    assert half.iter_cols(2 * 10**17, 50) == [c for c in range(50) if half.is_active(2 * 10**17, c)] != []


def test_narrow_operands_spare_the_wide_ones():
    row = 10**15
    assert (P.strided(1, 2) & P.window(1, 3)).iter_cols(row, TOP) == [row - 2, row]
    assert (P.strided(1, 2) - ~P.window(1, 3)).iter_cols(row, TOP) == [row - 2, row]
    evens = P.columns(1, range(0, 10**6, 2)) & P.window(1, 0)
    assert evens.materialize(10**6) == P.from_pairs(1, torch.arange(0, 10**6, 2)[:, None].expand(-1, 2))
    assert P.strided(1, 4).density(10**6) == 0.25
    assert P.dense(1).density(10**6) == (10**6 + 1) / (2 * 10**6)


def test_union_of_thousands():
    pattern = functools.reduce(operator.or_, (P.columns(1, [2 * i]) for i in range(2000)))
    assert pattern.iter_cols(0, 5000) == list(range(0, 4000, 2))
    assert pickle.loads(pickle.dumps(pattern)) == pattern


@pytest.mark.parametrize(
    "call",
    [
        lambda: P.dense(1).mask(10**6),
        lambda: P.dense(1).mask(2**16, dtype=torch.float32),
        lambda: P.dense(1).grid(2**62, 2**62),
        lambda: P.dense(1).grid(0, 2**62),
        lambda: P.dense(1).to_block_mask(10**6, causal=True),
        lambda: P.dense(1).materialize(10**6),
        lambda: (P.random(1, 800, 0) - P.window(1, 2) | P.columns(1, [0])).materialize(10**7),
        lambda: P.window(1, 0).materialize(10**12),
        lambda: P.dense(1).density(10**12),
        lambda: P.full(1).iter_cols(0, 10**12),
        lambda: P.strided(1, 2).iter_cols(0, 10**12),
        lambda: P.random(1, 10**12, 0).iter_cols(10**13, 10**13),
        lambda: P.from_grid(1, torch.ones(1, 1, dtype=torch.bool).expand(5000, 5000)),
        lambda: L.dense(1).mask(10**12),
        lambda: L.dense(1).indices(10**12),
        lambda: L.from_blocks(1, range(10**12)),
        lambda: L.from_blocks(1, range(10**30)),
        lambda: L.from_dict({"block_size": 1, "active_blocks": range(10**12)}),
    ],
)
def test_huge_results_are_refused(call):
    with pytest.raises(PatternError, match="limit"):
        call()


def test_wide_operands_do_not_refuse_a_small_result():
    wide, side = ~P.window(1, 0), 10**4
    for pattern in (P.full(1) - wide, ~wide, P.dense(1) & ~(wide | P.columns(1, [side]))):
        assert pattern.materialize(side) == P.window(1, 0).materialize(side)


def test_huge_files_are_refused(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(257 << 20)
    with pytest.raises(PatternError, match=r"huge\.json: .*256 MiB"):
        P.load(tmp_path / "huge.json")


def test_the_deepest_rule_works_everywhere_and_one_more_level_is_refused():
    def use():
        pattern = P.full(1)
        for level in range(128):
            pattern = pattern - P.columns(1, [level])
        assert P.from_dict(pattern.to_dict()) == pattern and str(pattern).count("columns") == 128
        assert pattern.iter_cols(0, 130) == [128, 129]
        return pattern

    # A thread may have a smaller stack than the main one.
    with ThreadPoolExecutor(1) as pool:
        deepest = pool.submit(use).result()
    with pytest.raises(PatternError, match="limit of 128 levels"):
        operator.invert(deepest)


@pytest.mark.parametrize(("opening", "closing"), [('{"complement":', "}"), ('{"union":[', "]}")])
def test_deep_json_is_refused(opening, closing):
    with pytest.raises(PatternError, match="limit of 128 levels"):
        P.from_json(f'{{"block_size":1,"active_pairs":{opening * 10**5}null{closing * 10**5}}}')


def test_deep_values_under_unknown_keys_are_skipped():
    assert P.from_json(f'{{"block_size":1,"active_pairs":null,"x":{"[" * 10**6}{"]" * 10**6}}}') == P.dense(1)


def test_a_rule_that_doubles_is_stopped():
    pattern = P.dense(1)
    with pytest.raises(PatternError, match="rules in one pattern"):
        for _ in range(60):
            pattern = pattern | ~pattern
