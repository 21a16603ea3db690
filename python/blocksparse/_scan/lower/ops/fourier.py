"""Short Fourier transforms, as products with matrices that are made before the loop."""

import math
from collections.abc import Sequence

from ...errors import Declined
from ..assemble import take
from ..contents import Complex
from ..table import Context
from ..value import Value, iota, where
from .complex_numbers import entry

# Past these, torch's fast transform outruns the product by more than a call-out costs.
_LONGEST, _MOST_MULTIPLICATIONS = 256, 1 << 20


def _waves(like: Value, length: int, shape: tuple[int, int], is_forward: bool) -> Complex:
    """`exp(±2πi · row · column / length)`. What should be zero is, so that a real bin has no phase of its own."""
    graph = like.graph
    turn = iota(graph, length)
    angle = turn.to("f64") * (2 * math.pi / length)
    quarters = (4 * turn).map("fmod", 2 * length)
    cosine = where(quarters.eq(length), 0, angle.map("cos"))
    sine = where(quarters.eq(0), 0, angle.map("sin") * (-1 if is_forward else 1))
    index = (iota(graph, shape[0]).unsqueeze(1) * iota(graph, shape[1])).map("fmod", length)
    flat = index.reshape([index.size])
    return Complex(*(take(table.to(like.kind), 0, flat).reshape(shape) for table in (cosine, sine)))


def _times(x: Value, axis: int, matrix: Value) -> Value:
    return (x.movedim(axis, -1).unsqueeze(-2) @ matrix).select(-2, 0).movedim(-1, axis)


def _along_each(x: Complex, axes: Sequence[int], is_forward: bool) -> Complex:
    for axis in axes:
        length = x.real.shape[axis]
        cosine, sine = _waves(x.real, length, (length, length), is_forward)
        x = Complex(
            _times(x.real, axis, cosine) - _times(x.imag, axis, sine),
            _times(x.real, axis, sine) + _times(x.imag, axis, cosine),
        )
    return x


def _divisor(shape: Sequence[int], axes: Sequence[int], normalization: int) -> float:
    """For a signal of `shape`, provided that it is short. `normalization` counts half powers of its length."""
    lengths = [shape[axis] for axis in axes]
    if max(lengths, default=0) > _LONGEST or 2 * math.prod(shape) * sum(lengths) > _MOST_MULTIPLICATIONS:
        raise Declined("the transform is long")
    return math.pow(math.prod(lengths), normalization / 2)


@entry("_fft_c2c")
def complex_to_complex(
    context: Context, x: Complex, axes: list[int], normalization: int, is_forward: bool
) -> Complex:
    divisor = _divisor(context.shape, axes, normalization)
    return Complex(*(plane / divisor for plane in _along_each(x, axes, is_forward)))


@entry("_fft_r2c")
def real_to_complex(context: Context, x: Value, axes: list[int], normalization: int, _: bool) -> Complex:
    divisor, last = _divisor(x.shape, axes, normalization), axes[-1]
    waves = _waves(x, x.shape[last], (x.shape[last], context.shape[last]), is_forward=True)
    half = Complex(*(_times(x, last, each) for each in waves))
    # Adding 0 leaves no negative zero, whose phase would be the opposite of torch's.
    return Complex(*(plane / divisor + 0 for plane in _along_each(half, axes[:-1], is_forward=True)))


@entry("_fft_c2r")
def complex_to_real(context: Context, x: Complex, axes: list[int], normalization: int, length: int) -> Value:
    divisor, last = _divisor(context.shape, axes, normalization), axes[-1]
    real, imag = _along_each(x, axes[:-1], is_forward=False)
    # Each bin but the first and the middle one stands for its mirror image too. Those two count as real.
    bins, mirrored = length // 2 + 1, (length - 1) // 2
    cosine, sine = _waves(real, length, (bins, length), is_forward=True)
    position = iota(real.graph, bins, real.kind).unsqueeze(1)
    signal = _times(real.narrow(last, 0, bins), last, cosine * (1 + (position > 0) * (position <= mirrored)))
    if mirrored:
        signal += _times(imag.narrow(last, 1, mirrored), last, 2 * sine.narrow(0, 1, mirrored))
    return signal / divisor
