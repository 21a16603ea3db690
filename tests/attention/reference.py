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


def token_rules(
    q,
    k,
    *,
    causal,
    window=None,
    q_offset=0,
    kv_offset=0,
    key_mask=None,
    document_ids=None,
    per_document=False,
    **_,
):
    """As [B, Tq, Tk]: the keys that count for each query and those that it may see; then both positions,
    as the blocks count them."""
    p = _positions(q.shape[2], q_offset, q.shape[0])[:, :, None]
    j = _positions(k.shape[2], kv_offset, q.shape[0])[:, None, :]
    counted = (p >= 0) & (j >= 0)
    if document_ids is not None:
        own = (document_ids[:, None, :] * (p == j)).sum(2, keepdim=True)
        counted &= own == document_ids[:, None, :]
    if per_document:
        first = j.where(counted, p).amin(2, keepdim=True)
        p, j = p - first, j - first
    if key_mask is not None:
        counted &= key_mask[:, None, :]
    allowed = counted.clone()
    if causal:
        allowed &= j < p if causal == "strict" else j <= p
    if window is not None:
        allowed &= (p - j).abs() < window
    return counted, allowed, p, j


def _listed(pattern, heads, j):
    rows = torch.arange(j.shape[1]) // pattern.query_block_size
    indices = pattern.indices[:, :, rows].repeat_interleave(heads // pattern.indices.shape[1], 1)
    return (indices[..., None, :] == (j // pattern.block_size)[:, None, :, :, None]).any(4)


def _in_block_mask(mask, shape):
    def tiles(counts, columns):
        used = columns.where(torch.arange(columns.shape[3]) < counts[..., None], -1)
        rows, cols = (torch.arange(n) // size for n, size in zip(shape[2:], mask.BLOCK_SIZE, strict=True))
        return (used[:, :, rows, None] == cols[:, None]).any(4)

    places = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    visible = tiles(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(*places)
    return (
        visible
        if mask.full_kv_indices is None
        else visible | tiles(mask.full_kv_num_blocks, mask.full_kv_indices)
    )


def block_scores(q, k, top, **rules):
    """For a `TopKBlocks`, as [B, H, Tq, Tk]: the score of each key's block, whether the query may choose that
    block, and whether it sees it anyway; then each key's block."""
    counted, allowed, p, j = token_rules(q, k, **rules)
    block = (j // top.block_size).expand_as(counted)
    products = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    fixed = block == p // top.block_size
    if top.always is not None:
        fixed = fixed | _tiles_on(top.always, p, j)
    number = block.where(counted, block[counted].min() if counted.any() else 0)
    number = (number - number.min())[:, None].expand_as(products)

    def over_block(terms):
        terms = terms.double().expand_as(products)
        sums = terms.new_zeros(*terms.shape[:3], int(number.max()) + 1)
        return sums.scatter_add(3, number, terms).gather(3, number)

    scores = over_block(products.where(counted[:, None], 0)) / over_block(counted[:, None])
    return scores, (allowed & ~fixed)[:, None].expand_as(scores), fixed[:, None], block[:, None]


def _chosen(q, k, top, **rules):
    scores, is_left, visible, block = block_scores(q.detach(), k.detach(), top, **rules)
    for _ in range(min(top.k, k.shape[2])):
        best = scores.where(is_left, -torch.inf).argmax(3, keepdim=True)
        is_taken = is_left & (block == block.take_along_dim(best, 3))
        visible, is_left = visible | is_taken, is_left & ~is_taken
    return visible


def visibility(q, k, pattern, **rules):
    """Who sees whom, as [B, H, Tq, Tk], and the distances."""
    _, allowed, p, j = token_rules(q, k, **rules)
    if isinstance(pattern, torch.Tensor):
        on = pattern
    elif isinstance(pattern, bs.BlockIndices):
        on = _listed(pattern, q.shape[1], j.expand_as(allowed))
    elif isinstance(pattern, bs.TopKBlocks):
        on = _chosen(q, k, pattern, **rules)
    elif hasattr(pattern, "mask_mod"):
        on = _in_block_mask(pattern, (*q.shape[:3], k.shape[2]))
    else:
        patterns = [pattern] if isinstance(pattern, bs.BlockPattern2d) else pattern
        on = torch.stack([_tiles_on(each, p, j) for each in patterns], 1)
    return (allowed[:, None] & on).expand(-1, q.shape[1], -1, -1), (p - j).abs()[:, None]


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
    softcap=None,
    return_lse=False,
    keep=1,
    **rules,
):
    visible, distances = visibility(q, k, pattern, **rules)
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if alibi is not None:
        scores = scores - torch.as_tensor(alibi).double()[:, None, None] * distances
    if bias is not None:
        scores = scores + bias.double()
    if normalize == "softmax":
        visible = visible if bias is None else visible & (bias != -torch.inf)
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
