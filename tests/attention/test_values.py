"""Small inputs whose right answers can be worked out by hand, and the corners of each option."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import blocksparse as bs
from attention.reference import (
    assert_matches_reference,
    assert_near,
    random_inputs,
    reference,
    results_and_gradients,
)
from blocksparse import BlockPattern2d as Pattern

DENSE = Pattern.dense(2)
CROSSED = Pattern.from_pairs(2, [(0, 1), (1, 0)])


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1).requires_grad_()


def counting(queries, keys):
    """With q = k = 0 and v = 1, 2, 3, ..., a result is the mean of what its query sees."""
    return column(*[0] * queries), column(*[0] * keys), column(*range(1, keys + 1))


def assert_values(tensor, values):
    torch.testing.assert_close(tensor.flatten(), torch.tensor(values, dtype=tensor.dtype))


MEANS = {
    "causal within a block": (DENSE, {}, 4, [1, 1.5, 2, 2.5]),
    "masked keys": (DENSE, {"key_mask": torch.tensor([[False, False, True, True]])}, 4, [0, 0, 3, 3.5]),
    "an empty block row": (
        Pattern.from_pairs(2, [(0, 0), (2, 0), (2, 2)]),
        {"causal": False},
        6,
        [1.5, 1.5, 0, 0, 3.5, 3.5],
    ),
    "one query in a longer cache": (Pattern.dense(4), {"q_offset": 2}, 8, [2]),
    "two queries at an offset": (DENSE, {"q_offset": 3}, 5, [2.5, 3]),
    "tiles above the diagonal": (CROSSED, {"causal": False}, 4, [3.5, 3.5, 1.5, 1.5]),
    "a window": (DENSE, {"window": 3}, 5, [1, 1.5, 2, 3, 4]),
    "documents": (
        Pattern.dense(4),
        {"document_ids": torch.tensor([[0, 0, 0, 1, 2, 2]])},
        6,
        [1, 1.5, 2, 4, 5, 5.5],
    ),
    "left padding": (DENSE, {"q_offset": -2, "kv_offset": -2}, 4, [0, 0, 3, 3.5]),
    "strict": (DENSE, {"causal": "strict"}, 3, [0, 1, 1.5]),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_query_gives_the_mean_of_what_it_sees(name, backend):
    pattern, options, keys, expected = MEANS[name]
    options = {"causal": True, "backend": backend} | options
    assert_values(bs.attention(*counting(len(expected), keys), pattern, **options), expected)
    q, k, v = random_inputs(1, 1, keys)
    assert_matches_reference(q[:, :, : len(expected)], k, v, pattern, **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("causal within a block", [25 / 12, 13 / 12, 7 / 12, 1 / 4]), ("masked keys", [0, 0, 1.5, 0.5])],
)
def test_the_expanded_gradient_of_a_sum(name, expected, backend):
    q, k, v = counting(4, 4)
    bs.attention(q, k, v, DENSE, causal=True, backend=backend, **MEANS[name][1]).sum().backward()
    assert_values(v.grad, expected)
    assert_values(torch.cat([q.grad, k.grad]), [0] * 8)


def test_nan_in_a_caches_unused_slots_is_not_read(backend):
    k, v = column(0, 0, 0, *[math.nan] * 5), column(1, 2, 3, *[math.nan] * 5)
    out = bs.attention(q := column(0), k, v, Pattern.dense(4), causal=True, q_offset=2, backend=backend)
    out.sum().backward()
    assert_values(out, [2])
    assert_values(q.grad, [0])
    assert_values(v.grad, [1 / 3] * 3 + [0] * 5)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_eager_flex_attention_agrees_above_the_diagonal():
    inputs = [x.detach() for x in counting(4, 4)]
    assert_values(
        flex_attention(*inputs, block_mask=CROSSED.to_block_mask(4, causal=False)), [3.5, 3.5, 1.5, 1.5]
    )


def test_queries_that_are_the_keys_without_a_softmax(backend):
    q, options = column(1, 2, 3), {"causal": "strict", "normalize": "none", "scale": 1, "backend": backend}
    out = bs.attention(q, q, column(1, 10, 100), DENSE, **options)
    out.sum().backward()
    assert_values(out, [0, 2, 63])
    assert_values(q.grad, [5, 31, 21])
    assert_matches_reference(*random_inputs(1, 1, 3), DENSE, **options)


def test_alibi_does_not_bring_a_masked_key_back(backend):
    options = {"causal": "strict", "normalize": "l1", "alibi": torch.ones(1), "backend": backend}
    assert_values(bs.attention(column(0, 0), column(0, 0), column(0, 1), DENSE, **options), [0, 0])
    assert_matches_reference(*random_inputs(1, 1, 2), DENSE, **options)


def test_an_empty_row_has_a_log_sum_exp_of_minus_infinity_and_no_gradient(backend):
    q, k, v = random_inputs(1, 1, 3, requires_grad=True)
    _, lse = bs.attention(q, k, v, DENSE, causal="strict", return_lse=True, backend=backend)
    assert lse[0, 0, 0] == -math.inf
    lse.sum().backward()
    assert q.grad.isfinite().all()
    assert not q.grad[0, 0, 0].any()
    assert q.grad[0, 0, 1].all()


def test_a_bias_of_minus_infinity_hides_keys(backend):
    inputs, visible = random_inputs(length=150), torch.rand(2, 150) < 0.5
    visible[0] = False
    visible[1, :120] = False
    bias = torch.zeros(2, 1, 1, 150).masked_fill(~visible[:, None, None], -math.inf)
    options = {"causal": True, "return_lse": True}
    got = results_and_gradients(bs.attention, *inputs, DENSE, bias=bias, backend=backend, **options)
    assert got.pop().isfinite().all()
    for pair in zip(
        got, results_and_gradients(reference, *inputs, DENSE, key_mask=visible, **options), strict=True
    ):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("size", [-1e9, torch.finfo(torch.float32).min, 3e38])
def test_a_huge_bias_keeps_the_weights_and_their_gradients(size, backend):
    q, k, v = counting(4, 4)
    out = bs.attention(q, k, v, DENSE, causal=True, bias=torch.tensor(size), backend=backend)
    out.sum().backward()
    assert_values(out, [1, 1.5, 2, 2.5])
    assert_values(v.grad, [25 / 12, 13 / 12, 7 / 12, 1 / 4])


def test_scores_that_keep_growing_are_rescaled(backend):
    q, k, v = random_inputs(length=400, dtype=torch.float64)
    assert_matches_reference(q.abs(), k + torch.arange(400)[:, None], v, DENSE, causal=True, backend=backend)


def test_a_masked_key_has_no_weight_at_all(backend):
    out = bs.attention(column(0, 0), column(0, 0), column(1e-30, 1e38), DENSE, causal=True, backend=backend)
    assert out[0, 0, 0] == torch.tensor(1e-30)


@pytest.mark.parametrize("normalize", ["softmax", "none", "l1"])
@pytest.mark.parametrize("poisoned", range(3))
def test_nan_that_is_seen_reaches_the_result(normalize, poisoned, backend):
    inputs = random_inputs(1, 1, 200)
    inputs[poisoned][0, 0, 50] = math.nan
    out = bs.attention(*inputs, DENSE, causal=True, normalize=normalize, backend=backend)
    assert out[0, 0, 50 : 200 if poisoned else 51].isnan().all()


@pytest.mark.parametrize("axis", range(5))
def test_empty_tensors(axis, backend):
    batch, heads, queries, keys, v_width = (0 if index == axis else 2 for index in range(5))
    shapes = (
        (batch, heads, queries, 3),
        (batch, heads, keys, 3),
        (batch, heads, keys, v_width),
        (queries, keys),
    )
    q, k, v, bias = (torch.ones(shape, requires_grad=True) for shape in shapes)
    out, lse = bs.attention(q, k, v, DENSE, causal=False, bias=bias, return_lse=True, backend=backend)
    assert (out.shape, lse.shape) == ((batch, heads, queries, v_width), (batch, heads, queries))
    assert not out.any()
    out.sum().backward()
    assert all(x.grad.shape == x.shape and not x.grad.any() for x in (q, k, v, bias))


def test_queries_of_no_width_score_0(backend):
    q, _, v = counting(4, 4)
    out = bs.attention(q[..., :0], q[..., :0], v, DENSE, causal=True, backend=backend)
    out.sum().backward()
    assert_values(out, [1, 1.5, 2, 2.5])


@pytest.mark.parametrize("needed", range(3))
def test_one_input_alone_may_need_a_gradient(needed, backend):
    inputs = random_inputs()
    inputs[needed].requires_grad_()
    outs = bs.attention(*inputs, DENSE, causal=True, backend=backend), reference(*inputs, DENSE, causal=True)
    assert_near(*(torch.autograd.grad(out.square().sum(), inputs[needed])[0] for out in outs), 1e-5)


def test_inputs_are_left_as_they_were_and_a_lazy_negation_counts(backend):
    q, k, v = random_inputs()
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert_near(
        bs.attention(q, k, negated, DENSE, causal=True, backend=backend),
        -reference(q, k, v, DENSE, causal=True),
        1e-5,
    )
    q.resize_(10_000)


def test_a_gradient_of_zeros_that_has_no_memory(backend):
    inputs = random_inputs(requires_grad=True)
    bs.attention(*inputs, DENSE, causal=True, backend=backend).sgn().sum().backward()
    assert not any(x.grad.any() for x in inputs)


def test_an_offset_may_be_advanced_before_backward(backend):
    q, k, v = random_inputs(requires_grad=True)
    offsets = torch.tensor([3, 9], dtype=torch.int32)
    outs = [
        f(q[:, :, :5], k, v, DENSE, causal=True, q_offset=offsets, backend=backend)
        for f in (bs.attention, reference)
    ]
    offsets += 5
    assert_near(*(torch.autograd.grad(out.sum(), v)[0] for out in outs), 1e-5)


@pytest.mark.parametrize("normalize", ["softmax", "none", "l1"])
def test_dropout_follows_normalisation_and_the_seed(normalize, backend):
    q, k, v = random_inputs(length=100, dtype=torch.float64)
    options = {"causal": False, "normalize": normalize}

    def dropped(*inputs, seed=0, **options):
        torch.manual_seed(seed)
        return bs.attention(*inputs, dropout_p=0.25, backend=backend, **options)

    full, identity = Pattern.full(16), torch.eye(100, dtype=torch.float64).expand(2, 2, -1, -1)
    kept = dropped(q, k, identity, full, **options) != 0
    other = dropped(q, k, identity, full, seed=1, **options) != 0
    assert abs(kept.double().mean() - 0.75) < 0.01
    for unrelated in (other, *(kept.roll(1, axis) for axis in range(4))):
        assert abs((kept & unrelated).double().mean() - 0.75**2) < 0.015
    got = results_and_gradients(dropped, q, k, v, full, **options)
    for pair in zip(
        got,
        results_and_gradients(reference, q, k, v, full, keep=kept.double() / 0.75, **options),
        strict=True,
    ):
        assert_near(*pair, 1e-10)
    assert not bs.attention(q, k, v, full, dropout_p=1, backend=backend, **options).any()
