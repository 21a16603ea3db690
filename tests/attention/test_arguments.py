"""Bad input is refused with the argument and its value."""

import numpy as np
import pytest
import torch

import blocksparse as bs
from blocksparse import BlockPattern2d as Pattern

GOOD = {
    "q": torch.ones(2, 4, 5, 3),
    "k": torch.ones(2, 2, 6, 3),
    "v": torch.ones(2, 1, 6, 7),
    "pattern": Pattern.dense(2),
    "causal": True,
}
IDS = torch.zeros(2, 6, dtype=torch.long)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((2, 4, 5, 3))}, TypeError, "q is a ndarray"),
        ({"q": torch.ones(4, 5, 3)}, ValueError, r"q has shape \(4, 5, 3\)"),
        ({"k": torch.ones(1, 2, 6, 3)}, ValueError, r"k \(1, 2, 6, 3\).*batch sizes"),
        ({"k": torch.ones(2, 2, 6, 4)}, ValueError, r"k \(2, 2, 6, 4\).*widths"),
        ({"k": torch.ones(2, 3, 6, 3)}, ValueError, r"k \(2, 3, 6, 3\).*divide"),
        ({"v": torch.ones(2, 0, 6, 7)}, ValueError, r"v \(2, 0, 6, 7\).*divide"),
        ({"v": torch.ones(2, 1, 5, 7)}, ValueError, r"v \(2, 1, 5, 7\).*lengths"),
        ({"v": GOOD["v"].double()}, TypeError, r"v \(2, 1, 6, 7\).*float64"),
        ({"v": GOOD["v"].to("meta")}, ValueError, "cpu, cpu and meta"),
        ({"v": GOOD["v"].to_sparse()}, TypeError, "v is nested or sparse"),
        ({name: GOOD[name].long() for name in "qkv"}, TypeError, "int64"),
        ({"pattern": bs.BlockPattern1d.dense(2)}, TypeError, "pattern is a BlockPattern1d"),
        ({"pattern": [Pattern.dense(2)] * 2}, ValueError, "2 entries for 4 query heads"),
        ({"pattern": [Pattern.dense(2), None] * 2}, TypeError, r"pattern\[1\] is None"),
        ({"causal": "yes"}, ValueError, "causal='yes'"),
        ({"causal": None}, ValueError, "causal=None"),
        ({"normalize": None}, ValueError, "normalize=None"),
        ({"normalize": "l1", "return_lse": True}, ValueError, "return_lse=True"),
        ({"scale": torch.ones(())}, TypeError, "scale is a torch.float32 tensor"),
        ({"window": 0}, ValueError, "window=0"),
        ({"window": 2.0}, TypeError, "window is 2.0"),
        ({"q_offset": True}, TypeError, "q_offset is True"),
        ({"q_offset": 2**70}, ValueError, f"q_offset={2**70}"),
        ({"q_offset": torch.zeros(2)}, TypeError, "q_offset is a torch.float32"),
        ({"kv_offset": IDS[0]}, ValueError, r"kv_offset is .* \(6,\)"),
        ({"kv_offset": torch.tensor([0, -(2**63)])}, ValueError, r"kv_offset=\[0, -9"),
        ({"key_mask": IDS}, TypeError, "key_mask is a torch.int64"),
        ({"key_mask": IDS.bool()[:, :5]}, ValueError, r"key_mask has shape \(2, 5\)"),
        ({"key_mask": IDS.bool().to("meta")}, ValueError, "key_mask is on meta"),
        ({"document_ids": IDS.float()}, TypeError, "document_ids is a torch.float32"),
        ({"document_ids": IDS, "q_offset": 2}, ValueError, "document_ids covers positions 0 to 5"),
        ({"document_ids": IDS, "kv_offset": torch.tensor([0, 1])}, ValueError, "kv_offset=1"),
        ({"alibi": torch.ones(2)}, ValueError, r"alibi has shape \(2,\)"),
        ({"alibi": True}, TypeError, "alibi is True"),
        ({"bias": torch.ones(5, 6, dtype=torch.bool)}, TypeError, "bias is a torch.bool"),
        ({"bias": torch.ones(6, 5)}, ValueError, r"bias has shape \(6, 5\)"),
        ({"bias": torch.ones(1, 1, 1, 1, 1)}, ValueError, "bias has shape"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p=1.5"),
        ({"dropout_p": float("nan")}, ValueError, "dropout_p=nan"),
        ({"backend": "rust"}, ValueError, "backend='rust'"),
    ],
)
def test_a_refusal_names_its_cause_and_draws_no_random_number(change, error, message, backend):
    before = torch.get_rng_state()
    with pytest.raises(error, match=message):
        bs.attention(**GOOD | {"backend": backend, "dropout_p": 0.1} | change)
    assert torch.equal(torch.get_rng_state(), before)


def test_native_refuses_other_devices():
    with pytest.raises(bs.UnsupportedError, match="q is on meta"):
        bs.attention(**GOOD | {name: GOOD[name].to("meta") for name in "qkv"}, backend="native")


def test_numpy_numbers_and_scalar_tensors_are_accepted():
    inputs = GOOD | {"v": torch.randn(2, 1, 6, 7)}
    expected = bs.attention(**inputs, scale=0.5, window=2, q_offset=1, kv_offset=-1, alibi=torch.arange(4.0))
    numbers = {"scale": np.float32(0.5), "window": np.int8(2), "q_offset": np.int64(1), "alibi": [0, 1, 2, 3]}
    assert torch.equal(bs.attention(**inputs, **numbers, kv_offset=torch.tensor(-1)), expected)
