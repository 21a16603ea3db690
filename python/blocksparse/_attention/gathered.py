"""The torch kernel, for any device: gathers each tile's keys and multiplies many tiles at once.

Backward recomputes the scores piece by piece, with the formulas of rust/attention/src/backward.rs, so memory
does not grow with the number of tiles. Both passes are made of differentiable operations, which gives higher
derivatives.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import dropout
from .call import DIFFERENTIABLE, Call, Saved
from .listed import held_tokens
from .modes import full_precision
from .pieces import Piece, has_unseen_keys, pieces

_L1_EPSILON = 1e-6

_Index = tuple[Tensor, ...]


class _Gathered:
    """A piece's inputs and scores, as `[batch rows, heads, tiles, queries or keys, width or keys]`."""

    def __init__(self, call: Call, piece: Piece) -> None:
        self.call, self.piece = call, piece
        self.sees = piece.visible.any(4, keepdim=True)
        self.q_index = piece.batch[..., 0], piece.head[..., 0], piece.query[..., 0]
        self.k_index, self.v_index = self._key_index(call.k), self._key_index(call.v)
        # Zeros in place of what takes no part keep NaN there out of the products.
        self.q = call.q[self.q_index].to(call.dtype).where(self.sees, 0) * call.factor
        self.k, self.v = call.k[self.k_index].to(call.dtype), call.v[self.v_index].to(call.dtype)
        if has_unseen_keys(call):
            is_seen = piece.visible.any(3).unsqueeze(4)
            self.k, self.v = self.k.where(is_seen, 0), self.v.where(is_seen, 0)

        scores = self.q @ self.k.mT
        if call.softcap is not None:
            self.capped = (scores / call.softcap).tanh()
            scores = self.capped * call.softcap
        if call.alibi is not None:
            scores = scores - call.alibi[piece.head] * self.distances()
        if call.bias is not None:
            scores = scores + call.bias[self.bias_index(call.bias)]
        self.scores = scores.where(piece.visible, -torch.inf if call.normalize == "softmax" else 0)

    def _key_index(self, keys: Tensor) -> _Index:
        batch, head, _ = self.q_index
        return batch, head // (self.call.q.shape[1] // keys.shape[1]), self.piece.slot[..., 0, :]

    def bias_index(self, bias: Tensor) -> _Index:
        whole = self.piece.batch, self.piece.head, self.piece.query, self.piece.slot
        return tuple(index.clamp(max=size - 1) for index, size in zip(whole, bias.shape, strict=True))

    def distances(self) -> Tensor:
        tokens = held_tokens(self.call)
        token = self.piece.slot if tokens is None else tokens[self.piece.slot]
        return (self.piece.query + self.piece.offset - token).abs().to(self.call.dtype)

    def dropout(self) -> Tensor | None:
        call = self.call
        if call.seeds is None:
            return None
        rows = _flat(self.q_index, call.q.shape)[..., None]
        return dropout.factors(call.seeds, rows, self.piece.slot, call.dropout_p, call.dtype)


def _flat(index: _Index, shape: Sequence[int]) -> Tensor:
    flat = index[0]
    for axis in range(1, len(index)):
        flat = flat * shape[axis] + index[axis]
    return flat


def _add_at(total: Tensor, index: _Index, terms: Tensor) -> None:
    """`total[index] += terms`, counting repeats; unlike `index_put_`, in a fixed order on the CPU."""
    flat = _flat(index, total.shape).flatten()
    by_index = total.view(total.shape[: len(index)].numel(), *total.shape[len(index) :])
    by_index.index_add_(0, flat, terms.reshape(len(flat), *by_index.shape[1:]))


def _each_piece(call: Call, may_read_values: bool) -> Iterator[_Gathered]:
    return (_Gathered(call, piece) for piece in pieces(call, may_read_values=may_read_values))


def forward(call: Call, *, may_read_values: bool = True) -> tuple[Tensor, Tensor]:
    out_shape, statistics_shape = call.output_shapes()
    count = call.q.shape[:3].numel()
    out = call.q.new_zeros((count, out_shape[3]), dtype=call.dtype)
    statistics = out.new_zeros((2, count))
    with full_precision(call.q.device):
        results = [_attend(gathered) for gathered in _each_piece(call, may_read_values)]
    if results:
        # Padding repeats a row but gives zeros, so adding places each result.
        rows, outs, shifts, totals = (torch.cat(parts) for parts in zip(*results, strict=True))
        out, statistics = (
            out.index_add(0, rows, outs),
            statistics.index_add(1, rows, torch.stack([shifts, totals])),
        )
    # Not views, since autograd forbids changing a view that a custom function returns.
    return out.view(out_shape).clone(), statistics.view(statistics_shape).clone()


def _attend(gathered: _Gathered) -> tuple[Tensor, ...]:
    """The piece's flat row numbers, results, shifts and totals."""
    call, weights = gathered.call, gathered.scores
    shift = torch.zeros_like(weights[..., :1])
    if call.normalize == "softmax":
        largest = weights.detach().amax(4, keepdim=True)
        shift = largest.where(largest != -torch.inf, 0)
        weights = (weights - shift).exp()
        total = weights.sum(4, keepdim=True)
    elif call.normalize == "l1":
        total = (weights.abs().sum(4, keepdim=True) + _L1_EPSILON).where(gathered.sees, 0)
    else:
        total = shift + gathered.sees
    if (factors := gathered.dropout()) is not None:
        weights = weights * factors
    out = (weights @ gathered.v / total.where(total != 0, 1)).where(total != 0, 0)
    return (
        _flat(gathered.q_index, call.q.shape).flatten(),
        out.flatten(0, 3),
        shift.flatten(),
        total.flatten(),
    )


def backward(call: Call, saved: Saved, wanted: Sequence[bool]) -> list[Tensor | None]:
    inputs: Sequence[Tensor] = call[:DIFFERENTIABLE]  # type: ignore[assignment]
    gradients = [
        saved.grad_out.new_zeros(tensor.shape) if is_wanted else None
        for tensor, is_wanted in zip(inputs, wanted, strict=True)
    ]
    with full_precision(call.q.device):
        for gathered in _each_piece(call, may_read_values=True):
            _differentiate(gathered, saved, gradients)
    return gradients


def _differentiate(gathered: _Gathered, saved: Saved, gradients: Sequence[Tensor | None]) -> None:
    call, index, weights = gathered.call, gathered.q_index, gathered.scores
    shift, total = saved.statistics[0].detach()[index][..., None], saved.statistics[1][index][..., None]
    sees = gathered.sees & (total != 0)
    grad = saved.grad_out[index].where(sees, 0) / total.where(sees, 1)
    pull = (grad * saved.out[index].where(sees, 0)).sum(4, keepdim=True)
    if saved.grad_total is not None:
        pull = pull - saved.grad_total[index][..., None].where(sees, 0)

    factors = gathered.dropout()
    grad_scores = grad @ gathered.v.mT
    if factors is not None:
        grad_scores = grad_scores * factors
    if call.normalize == "softmax":
        weights = (weights - shift.where(sees, 0)).exp()
        grad_scores = weights * (grad_scores - pull)
    elif call.normalize == "l1":
        grad_scores = grad_scores - weights.sign() * pull
    grad_scores = grad_scores.where(gathered.piece.visible, 0)

    grad_q, grad_k, grad_v, grad_bias, grad_alibi = gradients
    if grad_bias is not None:
        _add_at(grad_bias, gathered.bias_index(grad_bias), grad_scores)
    if grad_alibi is not None:
        _add_at(grad_alibi, (gathered.piece.head,), -(grad_scores * gathered.distances()).sum((0, 2, 3, 4)))
    if call.softcap is not None:
        grad_scores = grad_scores * (1 - gathered.capped.square())
    if grad_q is not None:
        _add_at(grad_q, index, (grad_scores @ gathered.k).where(sees, 0) * call.factor)
    if grad_k is not None:
        _add_at(grad_k, gathered.k_index, grad_scores.mT @ gathered.q)
    if grad_v is not None:
        _add_at(grad_v, gathered.v_index, (weights if factors is None else weights * factors).mT @ grad)
