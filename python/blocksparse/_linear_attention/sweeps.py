"""The sweep through time that the result and every gradient are made of, in Rust and in plain torch.

rust/linear_attention/src/lib.rs says what the three modes compute.
"""

import contextlib
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._attention.modes import is_autocast
from .._native import linear_attention as native
from .._runtime import as_array, empty

Mode = Literal["forward", "reverse", "tangent"]

# Longer than in Rust, since each chunk costs a dozen calls of torch.
_CHUNK = 128


class Sweep(NamedTuple):
    """The fields are the operators' arguments. The tensors are all float32 or all float64."""

    q: Tensor  # The heads of q, k and v each divide those of `decay`.
    k: Tensor
    v: Tensor
    decay: Tensor
    state: Tensor | None
    scale: float | None
    strict: bool
    backend: str  # "torch" off the CPU.

    @property
    def factor(self) -> float:
        """`scale`, or its default."""
        return float(max(self.q.shape[3], 1) ** -0.5) if self.scale is None else self.scale

    def output_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        (batch, _, length, depth), heads, width = self.q.shape, self.decay.shape[0], self.v.shape[3]
        return (batch, heads, length, width), (batch, heads, depth, width)

    def run(self, mode: Mode = "forward") -> tuple[Tensor, Tensor]:
        """The result and the last state."""
        out_shape, state_shape = self.output_shapes()
        if self.backend == "torch" or 0 in out_shape or 0 in state_shape:
            device = self.q.device
            with (
                torch.autocast(device.type, enabled=False)
                if is_autocast(device)
                else contextlib.nullcontext()
            ):
                return _in_torch(self, mode)
        out, last = empty(out_shape, self.q.dtype), empty(state_shape, self.q.dtype)
        state = None if self.state is None else as_array(self.state)
        inputs = (
            as_array(self.q),
            as_array(self.k),
            as_array(self.v),
            as_array(self.decay.contiguous()),
            state,
        )
        native.sweep(inputs, self.factor, self.strict, mode, [as_array(out), as_array(last)])
        return out, last


def _in_torch(sweep: Sweep, mode: Mode) -> tuple[Tensor, Tensor]:
    heads, scale, is_reversed = sweep.decay.shape[0], sweep.factor, mode == "reverse"
    tokens = [x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in sweep[:3]]
    steps = torch.arange(min(sweep.q.shape[2], _CHUNK) + 1, device=sweep.q.device)
    powers = sweep.decay[:, None] ** steps
    state = sweep.q.new_zeros(sweep.output_shapes()[1]) if sweep.state is None else sweep.state
    # The state and the weights, each followed by its derivative by the decay if that is asked for.
    states, weights = [state], [powers]
    if mode == "tangent":
        states.append(torch.zeros_like(state))
        weights.append(steps * powers.roll(1, 1))
    lag, read_scale, write_scale = (0, 1.0, scale) if is_reversed else (1, scale, 1.0)

    outs = []
    for q, k, v in zip(*((x.flip(2) if is_reversed else x).split(_CHUNK, 2) for x in tokens), strict=True):
        n = q.shape[2]
        distances = (steps[:n, None] - steps[:n]).abs()
        out = _times_values(
            (q @ k.mT * (scale * weights[-1][:, distances])).tril(-sweep.strict), v, sweep.strict
        )
        for held, weight in zip(states, reversed(weights), strict=True):
            out = out + q @ held * (read_scale * weight[:, lag : n + lag, None])
        outs.append(out)
        added = [
            k.mT @ (v * (write_scale * each[:, 1 - lag : n + 1 - lag, None].flip(1))) for each in weights
        ]
        if mode == "tangent":
            added[1] = added[1] + weights[1][:, n, None, None] * states[0]
        states = [new + powers[:, n, None, None] * held for new, held in zip(added, states, strict=True)]
    out = torch.cat(outs, 2)
    return out.flip(2) if is_reversed else out, states[-1].contiguous()


def _times_values(scores: Tensor, v: Tensor, strict: bool) -> Tensor:
    """`scores @ v` for lower triangles, in which a value that is not finite spoils only the queries that see it."""
    is_finite = v.isfinite()
    spoilt = v.detach().masked_fill(is_finite, 0)
    if strict:
        spoilt = torch.nn.functional.pad(spoilt, (0, 0, 1, 0))[:, :, :-1]
    return scores @ v.masked_fill(~is_finite, 0) + spoilt.cumsum(2) * 0
