"""The conformance table. Each row is a function of two `[5, 11]` tensors; add one for each new operator."""

import math

import torch
from torch import linalg
from torch.nn import functional as F

import blocksparse


def unary(module, names):
    return {name: lambda a, b, name=name: getattr(module, name)(a) for name in names.split()}


def binary(names):
    return {name: getattr(torch, name) for name in names.split()}


# These are also run on NaN, infinities, zeros and extremes.
ELEMENTWISE = {
    **unary(torch, "neg abs sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan tanh atan"),
    **unary(
        torch, "asin acos sinh cosh asinh acosh atanh erf erfc floor ceil trunc round frac sign sgn square"
    ),
    **unary(torch, "sigmoid relu logit nan_to_num isnan isinf isfinite signbit logical_not"),
    **unary(
        F,
        "softplus silu mish elu selu celu leaky_relu relu6 hardtanh hardsigmoid hardswish logsigmoid softsign",
    ),
    **binary(
        "add sub mul div maximum minimum fmax fmin atan2 copysign hypot logaddexp xlogy pow fmod remainder"
    ),
    **binary("eq ne lt le gt ge logical_and logical_or logical_xor"),
    "add with alpha": lambda a, b: torch.add(a, b, alpha=0.3),
    "numbers": lambda a, b: (2 - a) * 0.7 + 3 / b - 1.5,
    "powers": lambda a, b: (a**2, a**3, a**0.5, a**-1, a**-0.5, a**1.5, a**2.7, a**0, 1.7**b),
    "clamp": lambda a, b: (
        a.clamp(-0.5, 0.7),
        a.clamp(min=0.1),
        a.clamp(max=b),
        a.clamp_min(0),
        a.clamp_max(b),
    ),
    "where": lambda a, b: (
        torch.where(a > b, a, b),
        torch.where(a > 0, 1.0, b),
        a.masked_fill(b < 0, -math.inf),
    ),
    "threshold": lambda a, b: F.threshold(a, 0.1, 2.0),
    "heaviside": lambda a, b: torch.heaviside(a.detach(), b.detach()),
    "addcmul": lambda a, b: (torch.addcmul(a, a, b, value=0.5), torch.addcdiv(a, a, b, value=2)),
    "softplus with beta": lambda a, b: F.softplus(a, beta=3.0, threshold=2.0),
    "floats": lambda a, b: (a.float().double(), b.bool(), a.half().float(), b.bfloat16().float()),
}

# And so are these, along an axis.
REDUCTIONS = {
    "searchsorted": lambda a, b: (
        torch.searchsorted(a.detach().sort().values, b.detach().contiguous()),
        torch.searchsorted(a[0].detach().contiguous(), b.detach().contiguous(), side="right"),
        torch.searchsorted(a[1, :8].detach().contiguous(), 0.25, out_int32=True),
        torch.bucketize(b.detach().round().contiguous(), torch.arange(-2, 3), right=True),
        torch.bucketize((b > 0).long() + (a > 0).long(), torch.arange(3)),
    ),
    "cummax": lambda a, b: (a.round().cummax(1), b.cummin(0), (a > b).long().cummax(-1)),
    "max pooling": lambda a, b: (
        F.max_pool2d(a[None].round(), 3, 1, 1, return_indices=True),
        F.max_pool2d(torch.stack([a, b])[None], (2, 3), (2, 2), dilation=(1, 2), ceil_mode=True),
        F.max_pool1d(a, 4),
    ),
    "average pooling": lambda a, b: (
        F.avg_pool2d(a[None], 3, 2, 1),
        F.avg_pool2d(torch.stack([a, b]), (2, 4), (2, 3), (0, 2), ceil_mode=True),
        F.avg_pool2d(a[None], 4, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(b[None], 2, divisor_override=3),
        F.avg_pool1d(a, 4),
    ),
    "sum": lambda a, b: (a.sum(), a.sum(0), a.sum(-1, keepdim=True), (a * b).sum(1), (a > 0).sum(1)),
    "mean": lambda a, b: (a.mean(), a.mean(0), a.mean((0, 1), keepdim=True)),
    "amax": lambda a, b: (a.amax(1), a.amin(0), a.max(), a.min(), *a.detach().aminmax(dim=1)),
    "max with indices": lambda a, b: (*a.max(1), *b.min(0, keepdim=True), a.argmax(), a.argmin(1)),
    "any": lambda a, b: ((a > 1).any(1), (a > -1).all(0), b.any(), b.all()),
    "cumsum": lambda a, b: (a.cumsum(1), b.cumsum(0)),
    "logsumexp": lambda a, b: (a.logsumexp(1), b.logsumexp(0, keepdim=True)),
    "softmax": lambda a, b: (a.softmax(1), b.softmax(0), a.log_softmax(-1)),
    "sort": lambda a, b: (*a.sort(stable=True), *b.sort(dim=0, descending=True, stable=True)),
}


def whole(a):
    return (7 * a).long()


def rows(b, count=11):
    return (1000 * b.detach()).long() % count


def square(a):
    return a[:4, :4] + 3 * torch.eye(4, dtype=a.dtype).roll(1, 0)


def squares(a):
    return a[:, :9].reshape(5, 3, 3) + 3 * torch.eye(3, dtype=a.dtype).flip(0)


def positive(a):
    return squares(a) @ squares(a).mT + torch.eye(3, dtype=a.dtype)


def filled_in_place(a, b):
    t = a * 2
    t[0] = 1.0
    t[:, 1] += b[:, 0]
    t[2:4, ::2].mul_(3).tanh_()
    u = torch.zeros(3, 5, dtype=a.dtype)
    u[1].copy_(t[:, 3])
    u.t_()
    return t, u, (a + 1).squeeze_().clamp_(max=1.5), (a * 1).diagonal().zero_(), (b * 1).fill_(0.5)


def indexed_in_place(a, b):
    t, u, v = a.clone(), a.clone(), a.clone()
    t[torch.arange(5), rows(b[:, 0])] = b[:, 1]
    u[b > 0] = 0.5
    v[:, rows(b[0, :1])] += 1
    return t, u, v, a.index_put((rows(b[0], 5),), b[1], accumulate=True)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.slope * ctx.saved_tensors[0].abs()) ** 2, None


def sparse_linear():
    return blocksparse.nn.BlockSparseLinear(
        11, 10, blocksparse.BlockPattern2d.from_pairs(4, [(0, 0), (0, 2), (2, 1), (2, 2)])
    )


def latent_mlp():
    return blocksparse.nn.LatentMLP(11, 20, blocksparse.BlockPattern1d.from_blocks(4, [0, 2, 3]))


# How to make each layer, and how to call it.
LAYERS = {
    "RNNCell": (lambda: torch.nn.RNNCell(11, 11), lambda cell, a, b: cell(a, b)),
    "GRUCell": (lambda: torch.nn.GRUCell(11, 11), lambda cell, a, b: cell(a, b)),
    "LSTMCell": (lambda: torch.nn.LSTMCell(11, 11), lambda cell, a, b: cell(a, (b, a * b))),
    "wide Linear": (
        lambda: torch.nn.Linear(55, 70),
        lambda linear, a, b: (linear(a.flatten()), linear(a.repeat(1, 5))),
    ),
    "weight_norm": (
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(11, 4)),
        lambda linear, a, b: linear(a),
    ),
    "BatchNorm1d": (lambda: torch.nn.BatchNorm1d(11).eval(), lambda norm, a, b: norm(a)),
    "LayerNorm": (lambda: torch.nn.LayerNorm(11), lambda norm, a, b: norm(a)),
    "RMSNorm": (lambda: torch.nn.RMSNorm(11), lambda norm, a, b: norm(a)),
    "Embedding": (lambda: torch.nn.Embedding(11, 3, padding_idx=2), lambda table, a, b: table(rows(b))),
    "PReLU": (torch.nn.PReLU, lambda activation, a, b: activation(a)),
    "Conv1d": (
        lambda: torch.nn.Conv1d(5, 10, 3, stride=2, padding=2, dilation=2, groups=5),
        lambda conv, a, b: conv(torch.stack([a, b])),
    ),
    "Conv2d": (
        lambda: torch.nn.Conv2d(2, 9, (3, 2), padding=1),
        lambda conv, a, b: conv(torch.stack([a, b])[None]),
    ),
    "BlockSparseLinear": (sparse_linear, lambda linear, a, b: linear(a)),
    "LatentMLP": (latent_mlp, lambda mlp, a, b: mlp(a)),
}


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def shifted_rows(a, b):
    x = a * 2
    x[b[:, 0].argmax()] = x[1]
    return x


OTHERS = {
    "gelu": lambda a, b: (F.gelu(a), F.gelu(b, approximate="tanh")),
    "gamma": lambda a, b: (torch.lgamma(a.abs() + 0.1), torch.digamma(3 * b.detach())),
    "lerp": lambda a, b: (torch.lerp(a, b, 0.2), torch.lerp(a, b, b.sigmoid())),
    "rounding division": lambda a, b: (
        a.detach() // b.detach(),
        a.div(b, rounding_mode="trunc"),
        a % 0.3,
        a.round(decimals=1),
    ),
    "through decompositions": lambda a, b: (
        F.glu(a[:, :10]),
        F.softshrink(a),
        F.hardshrink(a),
        F.huber_loss(a, b),
        F.mse_loss(a, b),
    ),
    "cross entropy": lambda a, b: F.cross_entropy(a, rows(b[:, 0]), reduction="none"),
    "integers": lambda a, b: (
        whole(a) + whole(b) * 3,
        whole(a) // 3,
        whole(a) % -4,
        -(whole(a).abs() ** 3),
        whole(a) / 2,
    ),
    "bits": lambda a, b: (
        whole(a) & whole(b),
        whole(a) | 5,
        whole(a) ^ whole(b),
        ~whole(a),
        whole(a) << 2,
        whole(a) >> 1,
    ),
    "overflow": lambda a, b: (
        whole(a) * 6364136223846793005 + 1,
        whole(a).int() * 2**30,
        whole(a).to(torch.uint8) + 200,
    ),
    "booleans": lambda a, b: (
        (a > 0) & (b > 0),
        (a > 0) | (whole(b) > 0),
        (a > 0) ^ True,
        ~(a > 0),
        (a > 0) + (b > 0),
        (a > 0) * b,
    ),
    "mixed dtypes": lambda a, b: (
        a * whole(b),
        whole(a) > 0.5,
        a * torch.tensor(0.3, dtype=torch.float64),
        a.float() + b.double(),
    ),
    "prod": lambda a, b: (a.prod(1), b[:2].prod(), a.cumprod(1)),
    "var": lambda a, b: (
        a.var(1),
        a.std(0, correction=0),
        b.var(),
        *torch.var_mean(a, 1),
        *torch.std_mean(b, 0),
    ),
    "norms": lambda a, b: (
        a.norm(),
        a.norm(dim=1),
        a.norm(1, 0),
        a.norm(math.inf, 1),
        a.norm(3, 1),
        F.normalize(b),
    ),
    "layer norm": lambda a, b: (
        F.layer_norm(a, (11,), b[0], b[1]),
        F.layer_norm(a, (5, 11)),
        F.rms_norm(a, (11,), b[0]),
    ),
    "matmul": lambda a, b: (
        a @ b.T,
        a.T @ b,
        a @ b[0],
        a[0] @ b[0],
        a[:, 0] @ b,
        a[:, :, None] @ b[:, None, :],
    ),
    "batched matmul": lambda a, b: (
        squares(a) @ squares(b),
        squares(a) @ b[:3],
        b[:2, :3] @ squares(a),
        squares(a) @ b[0, :3],
    ),
    "einsum": lambda a, b: (
        torch.einsum("bi,bj->bij", a, b),
        torch.einsum("bi,ci,cj->bj", a, b, a),
        torch.outer(a[0], b[0]),
    ),
    "scaled products": lambda a, b: (
        torch.addmm(a[:, :5], a, b.T, beta=0.5, alpha=2.0),
        torch.addmv(a[:, 0], a, b[0]),
        torch.addr(a, a[:, 0], b[0], beta=0),
        torch.baddbmm(squares(a), squares(a), squares(b)),
        torch.addbmm(a[:3, :3], squares(a), squares(b)),
        F.linear(a, b, a[:, 0]),
    ),
    "attention": lambda a, b: F.scaled_dot_product_attention(
        a[None, None], b[None, None], b[None, None], is_causal=True
    ),
    "grouped attention": lambda a, b: F.scaled_dot_product_attention(
        a[None, :4, :10].reshape(1, 4, 2, 5), *b[:4, :10].reshape(2, 1, 2, 2, 5), enable_gqa=True, scale=0.3
    ),
    "solve from the right": lambda a, b: (
        linalg.solve(square(a), b[:, :4], left=False),
        linalg.solve(square(a).T, b[:2, :4], left=False),
    ),
    "take": lambda a, b: (
        a.take(rows(b, 55) - 3),
        a.scatter_reduce(1, rows(b), b, "sum"),
        a.scatter_reduce(1, rows(b), b, "sum", include_self=False),
    ),
    "assignment at a tensor": lambda a, b: [
        assigned(a, index(rows(b, 5)[0, 0], rows(b, 5)[1, 1] - 5), value)
        for index, value in [
            (lambda i, j: i, b[0]),
            (lambda i, j: (slice(None), j), b[None, :, 0]),
            (lambda i, j: (i, j), 0.5),
            (lambda i, j: (..., j.int()), rows(b)[0, 0]),
            (lambda i, j: (None, i, ..., slice(1, 9, 2)), b[1, :4]),
            (lambda i, j: (2, j), b.sum()),
        ]
    ],
    "assignment from itself": shifted_rows,
    "cdist": lambda a, b: (
        torch.cdist(a, b[:3]),
        torch.cdist(a, a),
        torch.cdist(torch.stack([a, b]), b[:2], p=1),
        torch.cdist(a.view(-1, 1), b.view(-1, 1) + 10),
    ),
    "diagonal_scatter": lambda a, b: (a.diagonal_scatter(b[:, 0], 2), a.diagonal_scatter(b[0, :3], 2, 1, 0)),
    "logit with a negative bound": lambda a, b: torch.logit(a, -0.1),
    "logit with crossed bounds": lambda a, b: torch.logit((a > b).long(), 0.6),
    "negative zero": lambda a, b: 1 / (-0.0 * a.detach().abs() + 0),
    "cross": lambda a, b: (
        linalg.cross(a[:, :3], b[:, :3]),
        linalg.cross(a[:3], b[:3, :1], dim=0),
        linalg.cross(whole(a)[:1, :3], whole(b)[:, 1:4]),
    ),
    "operands that repeat": lambda a, b: (
        a[:, None].expand(-1, 3, -1).sum(-1),
        a[:, None].expand(-1, 3, -1).sum(1),
        a[:1, None].expand(2, 3, -1).amax((1, 2)),
        F.cosine_similarity(a[None], b[:, None], dim=-1),
        a[:1].expand(3, -1) @ b[:1].expand(2, -1).T,
        a.expand(2, -1, -1) @ b.T.expand(2, -1, -1),
    ),
    "solve": lambda a, b: (
        linalg.solve(square(a), b[:4]),
        linalg.solve(square(a).T, b[0, :4]),
        linalg.solve(squares(a), b[:, :3]),
    ),
    "broadcast solve": lambda a, b: (
        linalg.solve(squares(a), b[:3]),
        linalg.solve(square(a)[1:2, :1], b[:1]),
    ),
    "inv": lambda a, b: (linalg.inv(square(a)), squares(b).inverse()),
    "det": lambda a, b: (
        square(a).det(),
        squares(b).mT.det(),
        *linalg.slogdet(squares(a)),
        positive(b).logdet(),
        square(a).trace(),
    ),
    "matrix_exp": lambda a, b: (squares(a).matrix_exp(), b[:4, :4].T.matrix_exp(), a[:1, :1].matrix_exp()),
    "cholesky": lambda a, b: (linalg.cholesky(positive(a)), linalg.cholesky(positive(b), upper=True)),
    "triangular": lambda a, b: (
        torch.cholesky_solve(squares(b), linalg.cholesky(positive(a))),
        torch.cholesky_inverse(linalg.cholesky(positive(a))),
        linalg.solve_triangular(positive(a), squares(b), upper=True),
        linalg.solve_triangular(squares(a), squares(b), upper=False, left=False, unitriangular=True),
    ),
    "views": lambda a, b: (
        a.T.reshape(-1),
        a[1:, 2::3],
        a[None, :, None].expand(2, 5, 3, 11),
        a.diagonal(1),
        a[-1, -1],
        b.unfold(1, 3, 2),
    ),
    "chunks": lambda a, b: (
        *a.chunk(3, 1),
        b.split([2, 3])[1],
        *b.unbind(0)[1:3],
        a[:, :10].view(5, 2, 5).transpose(1, 2).flatten(1),
    ),
    "cat": lambda a, b: (
        torch.cat([a, b]),
        torch.cat([a[:, :2], b, a[:, :0]], 1),
        torch.stack([a, b], -1),
        a.repeat(2, 1, 3),
    ),
    "roll": lambda a, b: (
        a.roll(2, 1),
        a.roll((-1, 11), (0, 1)),
        b.roll(3),
        a.flip(0, 1),
        a.repeat_interleave(2, 1),
    ),
    "pad": lambda a, b: (
        F.pad(a, (1, 2, 0, 1), value=0.5),
        F.pad(a, (-1, 2)),
        *(F.pad(b[None], (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ),
    "triangles": lambda a, b: (a.tril(1), a.triu(), torch.diag_embed(a), torch.diag(b[0], 1), torch.diag(b)),
    "factories": lambda a, b: (
        a + torch.arange(11),
        b * torch.linspace(0, 1, 11),
        torch.full_like(a, 0.3),
        a.new_ones(2),
        torch.arange(1, 2, 0.25),
    ),
    "empty": lambda a, b: (a[:0], a[:, :0].sum(1) + b[:, 0], a[:, :0] @ b[:0]),
    "gather": lambda a, b: (
        a.gather(1, rows(b[:3, :4])),
        a.index_select(0, rows(b[0], 5)),
        a.take_along_dim(rows(b), 1),
    ),
    "index": lambda a, b: (
        a[rows(b, 5) - 2],
        a[:, [0, -1, 3]],
        a[torch.arange(5), rows(b[:, 0])],
        squares(a)[rows(b[0], 5), :, rows(b[1], 3)],
    ),
    "index by a 0-d tensor": lambda a, b: (
        a[rows(b[0, 0], 5)],
        a[1:, rows(b[0, 1]) - 11],
        a[rows(b[1, 0], 5), rows(b[1, 1])],
    ),
    "scatter": lambda a, b: (
        a.scatter_add(1, rows(b), b),
        a.scatter(1, rows(b[:, :1]), b[:, :1]),
        a.scatter(0, rows(b[:1], 5), 2.5),
    ),
    "index_add": lambda a, b: (
        a.index_add(1, rows(b[0]), b, alpha=2),
        a.index_copy(0, rows(b[0, :1], 5), b[:1]),
        a.index_fill(1, rows(b[0]), -1.0),
    ),
    "one_hot": lambda a, b: F.one_hot(b.argmax(1), 11) * a,
    "in place": filled_in_place,
    "in place by index": indexed_in_place,
    "detach": lambda a, b: a * b.detach() + a.data * b,
    "custom Function": lambda a, b: Spike.apply(a, 10.0) * b,
    "torch.func inside": lambda a, b: (
        torch.func.grad(lambda a: (a * b).sin().sum())(a),
        torch.vmap(torch.dot)(a, b),
    ),
}
