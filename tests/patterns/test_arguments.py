import numpy as np
import pytest
import torch

from blocksparse import BlockPattern1d as L
from blocksparse import BlockPattern2d as P
from blocksparse import BlockSparseConfig

TAKES_AN_INTEGER = {
    "block_size": [L.dense, P.dense, P.full, lambda n: L.from_blocks(n, []), lambda n: P.from_pairs(n, [])],
    "blocks[1]": [lambda n: L.from_blocks(1, [0, n])],
    "indices[0]": [lambda n: P.rows(1, [n]), lambda n: P.columns(1, [n])],
    "pairs[0][1]": [lambda n: P.from_pairs(1, [(0, n)])],
    "before": [lambda n: P.window(1, n)],
    "after": [lambda n: P.window(1, 0, n)],
    "stride": [lambda n: P.strided(1, n)],
    "offset": [lambda n: P.strided(1, 9, n)],
    "size": [lambda n: P.segments(1, n)],
    "per_row": [lambda n: P.random(1, n, 0)],
    "seed": [lambda n: P.random(1, 1, n)],
    "block_idx": [L.dense(1).is_block_active],
    "elements": [lambda n: L.dense(1).mask(n).tolist(), lambda n: L.dense(1).indices(n).tolist()],
    "col": [lambda n: P.dense(1).is_active(0, n)],
    "total_blocks": [P.dense(1).density, P.dense(1).materialize, lambda n: P.dense(1).iter_cols(5, n)],
    "cols": [lambda n: P.dense(1).grid(2, n).tolist()],
    "kv_len": [lambda n: P.dense(1).mask(2, n).tolist()],
    "time_block": [lambda n: BlockSparseConfig.dense(1, n)],
}


@pytest.mark.parametrize(
    ("name", "call"), [(n, call) for n, calls in TAKES_AN_INTEGER.items() for call in calls]
)
def test_integers_of_any_kind_and_nothing_else(name, call):
    for three in (np.int32(3), np.uint64(3), torch.tensor(3)):
        assert call(three) == call(3)
    wrong_types = (3.0, "3", True, np.True_, torch.tensor(True), torch.tensor(3.0), np.float32(3))
    for error, values in ((TypeError, wrong_types), (ValueError, (-1, np.int8(-1), 2**64, 10**5000))):
        for value in values:
            with pytest.raises(error) as raised:
                call(value)
            assert str(raised.value).startswith(f"{name}=")


def test_any_iterable():
    tensor = torch.tensor([2, 9, 0, 9, 2])[::2]
    for blocks in ((2, 0), {0, 2}, range(0, 3, 2), iter([2, 0]), {0: 1, 2: 1}, np.uint8([0, 2]), tensor):
        assert L.from_blocks(1, blocks) == L.from_blocks(1, [0, 2])
    transposed = torch.tensor([[0, 2], [1, 3]]).T
    for pairs in (
        zip([0, 2], [1, 3], strict=True),
        transposed,
        list(transposed),
        [iter([0, 1]), range(2, 4)],
    ):
        assert P.from_pairs(1, pairs) == P.from_pairs(1, [(0, 1), (2, 3)])
    assert P.from_pairs(1, torch.tensor([])) == P.from_pairs(1, []) == P.from_grid(1, [[False]])
    tensor.untyped_storage().resize_(1000)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: L.from_blocks(1, torch.tensor([True, False])), TypeError, "boolean"),
        (lambda: L.from_blocks(1, np.array([True, False])), TypeError, "boolean"),
        (lambda: L.from_blocks(1, np.array([0.0, 1.0])), TypeError, r"blocks\[0\]"),
        (lambda: L.from_blocks(1, torch.tensor([0, -2])), ValueError, r"blocks\[1\]=-2"),
        (lambda: L.from_blocks(1, torch.ones(2, 2).long()), TypeError, r"blocks\[0\]"),
        (lambda: L.from_blocks(1, torch.tensor(3)), TypeError, "iterable"),
        (lambda: L.from_blocks(1, None), TypeError, "blocks=None"),
        (lambda: L.from_blocks(1, ""), TypeError, "iterable"),
        (lambda: L.from_blocks(1, b"01"), TypeError, "iterable"),
        (lambda: P.from_pairs(1, [0, 1]), TypeError, r"pairs\[0\]=0 must be a pair"),
        (lambda: P.from_pairs(1, [{0, 1}]), TypeError, "must be a pair"),
        (lambda: P.from_pairs(1, [(0, 1, 2), (3,)]), ValueError, "two items"),
        (lambda: P.from_pairs(1, torch.ones(2, 3).long()), ValueError, "two items"),
        (lambda: P.from_pairs(1, torch.eye(2).bool()), TypeError, "boolean"),
        (lambda: P.from_grid(1, torch.eye(2)), TypeError, "must be boolean, not torch.float32"),
        (lambda: P.from_grid(1, torch.ones(1, 2, 2).bool()), ValueError, r"shape \(1, 2, 2\)"),
        (lambda: P.strided(1, 0), ValueError, "stride=0"),
        (lambda: P.strided(1, 2, 2), ValueError, "offset=2"),
        (lambda: P.segments(1, 0), ValueError, "size=0"),
        (lambda: P.dense(1).mask(2, dtype="bool"), TypeError, "dtype='bool'"),
        (lambda: P(4), TypeError, "constructors"),
        (lambda: BlockSparseConfig(P.dense(1), L.dense(1)), TypeError, "latent=.* must be a BlockPattern1d"),
        (lambda: P.from_json({}), TypeError, "from_dict"),
    ],
)
def test_refusals_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_block_size_zero_becomes_one():
    assert L.from_blocks(0, [1]) == L.from_scores(0, torch.tensor([0, 1]), 0.5) == L.from_blocks(1, [1])
    assert P.window(0, 1) == P.window(1, 1) and P.from_pairs(0, []).block_size == 1
    assert P.from_json('{"block_size":0}') == P.dense(1)
    assert BlockSparseConfig.dense(0, 0) == BlockSparseConfig.dense(1, 1)
