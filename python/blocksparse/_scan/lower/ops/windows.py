"""The sliding windows of a convolution or a pooling, as a view whose elements overlap."""

import itertools
from collections.abc import Callable, Sequence

from ..assemble import ADD_PRODUCT, overlay, whole, write
from ..value import Value
from .structure import pad_with


class Windows:
    """Over the last axes of `source`, one for each of `kernel`. An option with one number serves every axis."""

    def __init__(
        self,
        source: Sequence[int],
        result: Sequence[int],
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
    ) -> None:
        self.rank = rank = len(kernel)
        self.extents, self.positions, self.kernel = source[-rank:], result[-rank:], kernel
        self.stride, self.padding, self.dilation = (
            list(each) * (rank // len(each)) for each in (stride, padding, dilation)
        )
        # In the form of `pad_with`. The last window may end past the stated padding, or short of it.
        self.pad: list[int] = []
        for axis in reversed(range(rank)):
            reach = (
                (self.positions[axis] - 1) * self.stride[axis] + (kernel[axis] - 1) * self.dilation[axis] + 1
            )
            self.pad += [self.padding[axis], reach - self.padding[axis] - self.extents[axis]]

    @property
    def kernel_axes(self) -> range:
        return range(-2 * self.rank, -self.rank)

    def over_padded(self, x: Value) -> Value:
        """With the axes `[..., *kernel, *positions]`."""
        spacings = zip(x.strides[-self.rank :] * 2, self.dilation + self.stride, strict=True)
        return x.strided(
            [*x.shape[: -self.rank], *self.kernel, *self.positions],
            [*x.strides[: -self.rank], *(a * b for a, b in spacings)],
        )

    def over(self, x: Value, fill: float) -> Value:
        return self.over_padded(pad_with(x, self.pad, x.constant(fill)))

    def spread(self, x: Value, arranged: Callable[[Value], Value], grad: Value, weights: Value) -> Value:
        """The gradient of `x`, where `arranged(self.over(x, 0))` has the gradient `grad * weights`, summed to fit."""
        zero = x.constant(0)
        shape = pad_with(zero.expand(x.shape), self.pad, zero).shape
        regions, writes = arranged(self.over_padded(whole(x, shape))), []
        # One write for each place in the kernel, since the windows of one write must not overlap.
        for place in itertools.product(*map(range, self.kernel)):
            region, taps = regions, weights
            for axis, index in zip(self.kernel_axes, place, strict=True):
                region, taps = region.narrow(axis, index, 1), taps.narrow(axis, index, 1)
            writes.append(write(ADD_PRODUCT, region, grad, taps))
        return pad_with(overlay(zero.expand(shape), writes), [-width for width in self.pad], zero)
