"""Attention written from its definition, with dense float64 tensors, and a way to compare with it."""

import torch

import blocksparse as bs


def _positions(length, offset, batch):
    return torch.arange(length) + torch.as_tensor(offset).expand(batch)[:, None]


def _tiles_on(pattern, p, j):
    (rows, row_of), (cols, col_of) = (
        (x.clamp(min=0) // min(pattern.block_size, 2**62)).unique(return_inverse=True) for x in (p, j)
    )
    grid = [[pattern.is_active(row, col) for col in cols.tolist()] for row in rows.tolist()]
    return torch.tensor(grid, dtype=torch.bool).view(len(rows), len(cols))[row_of, col_of]


def visibility(
    q, k, pattern, *, causal, window=None, q_offset=0, kv_offset=0, key_mask=None, document_ids=None, **_
):
    """Who sees whom, as [B, H, Tq, Tk], and the distances."""
    batch, heads, queries, _ = q.shape
    p = _positions(queries, q_offset, batch)[:, :, None]
    j = _positions(k.shape[2], kv_offset, batch)[:, None, :]
    allowed = (p >= 0) & (j >= 0)
    if causal:
        allowed &= j < p if causal == "strict" else j <= p
    if window is not None:
        allowed &= (p - j).abs() < window
    if key_mask is not None:
        allowed &= key_mask[:, None, :]
    if document_ids is not None:
        own = (document_ids[:, None, :] * (p == j)).sum(2, keepdim=True)
        allowed &= own == document_ids[:, None, :]
    patterns = [pattern] if isinstance(pattern, bs.BlockPattern2d) else pattern
    visible = torch.stack([allowed & _tiles_on(each, p, j) for each in patterns], 1)
    return visible.expand(-1, heads, -1, -1), (p - j).abs()[:, None]


def reference(
    q,
    k,
    v,
    pattern,
    *,
    scale=None,
    normalize="softmax",
    alibi=None,
    bias=None,
    return_lse=False,
    keep=1,
    **rules,
):
    visible, distances = visibility(q, k, pattern, **rules)
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if alibi is not None:
        scores = scores - torch.as_tensor(alibi).double()[:, None, None] * distances
    if bias is not None:
        scores = scores + bias.double()
    if normalize == "softmax":
        sees = visible.any(3, keepdim=True)
        scores = scores.masked_fill(~visible, -torch.inf).masked_fill(~sees, 0)
        weights, lse = scores.softmax(3) * sees, scores.logsumexp(3).masked_fill(~sees[..., 0], -torch.inf)
    else:
        weights = scores * visible
    if normalize == "l1":
        weights = weights / (weights.abs().sum(3, keepdim=True) + 1e-6)
    out = (weights * keep) @ v
    return (out, lse) if return_lse else out


TOLERANCES = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_near(got, expected, tolerance, what=""):
    """Within `tolerance` of the largest magnitude, since sums that cancel have no relative accuracy."""
    finite = expected[expected.isfinite()].detach().abs()
    size = max(1.0, float(finite.max())) if finite.numel() else 1.0
    torch.testing.assert_close(
        got.double(), expected.double(), rtol=0, atol=tolerance * size, msg=lambda text: f"{what}: {text}"
    )


def results_and_gradients(function, q, k, v, pattern, **options):
    """The outputs, then the gradients of q, k, v, bias and alibi under a fixed cotangent."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    learnt = {name: options[name].detach().requires_grad_() for name in ("bias", "alibi") if name in options}
    outputs = function(q, k, v, pattern, **options | learnt)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    cotangents = [(torch.randint(-4, 5, x.shape, generator=generator) / 4).to(x) for x in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [q, k, v, *learnt.values()], cotangents)]


def assert_matches_reference(q, k, v, pattern, *, backend, tolerance=None, **options):
    got = results_and_gradients(bs.attention, q, k, v, pattern, backend=backend, **options)
    expected = results_and_gradients(reference, q, k, v, pattern, **options)
    assert got[0].dtype == q.dtype
    for index, pair in enumerate(zip(got, expected, strict=True)):
        assert_near(*pair, tolerance or TOLERANCES[q.dtype], f"result {index}")


def random_inputs(batch=2, heads=2, length=40, width=8, dtype=torch.float32, requires_grad=False):
    generator = torch.Generator().manual_seed(0)
    shape = (batch, heads, length, width)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_(requires_grad) for _ in "qkv"]
