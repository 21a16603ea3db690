"""The built-in kernels have a form for each small size. All of them against torch, values and gradients."""

import pytest
import torch
from torch import fft, linalg

from blocksparse import UnsupportedError, explain, scan

from .compare import assert_equals_loop, leaf, python_loop


@pytest.mark.parametrize(
    ("rows", "sides"), [(1, 2), (2, 5), (3, 3), (4, 4), (5, 9), (6, 2), (7, 8), (9, 7), (13, 17)]
)
def test_solves(rows, sides):
    def step(noise, x):
        # The large elements are off the diagonal, so that the rows must be swapped.
        general = noise + 4 * rows * torch.eye(rows, dtype=noise.dtype).roll(1, 0)
        factor = linalg.cholesky(general @ general.mT)
        solutions = [
            (linalg.solve(general, b), torch.cholesky_solve(b, factor), linalg.solve(general.mT, b))
            for b in (x[1], x[1][..., :1])
        ]
        return x[0], (factor, solutions)

    xs = leaf(4, 3, rows, rows, dtype=torch.float64), leaf(4, 3, rows, sides, dtype=torch.float64)
    assert_equals_loop(step, leaf(3, rows, rows, dtype=torch.float64), xs)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 9, 16, 19])
@pytest.mark.parametrize("count", [3, 11])
def test_lookups(width, count):
    def step(table, x):
        following, index, rows = x
        wide = (index[:, None] + torch.arange(width)) % 4
        return following, (
            table[index],
            table.T[:, index],
            table.gather(0, wide),
            table.index_add(0, index, rows),
            table.scatter_add(0, wide, rows),
            # The indices repeat, and the later write stays.
            table.scatter(0, wide, rows).detach(),
            table.index_copy(0, index, rows).detach(),
            table.T.index_copy(1, index, rows.T).detach(),
        )

    xs = leaf(5, 4, width), torch.randint(4, (5, count)), leaf(5, count, width)
    assert_equals_loop(step, leaf(4, width), xs)


@pytest.mark.parametrize("width", [1, 2, 16, 19])
@pytest.mark.parametrize("bad", [-1, 4, 2**40])
def test_an_index_out_of_range_is_never_used(width, bad):
    indices = torch.zeros(9, 3, dtype=torch.int64)
    indices[7, 2] = bad
    for step in (
        lambda table, index: (table * 0.5, table.index_select(0, index)),
        lambda table, index: (table.index_add(0, index, table[:3]), None),
    ):
        with pytest.raises((IndexError, RuntimeError), match="out of") as caught:
            scan(step, torch.ones(4, width), indices, backend="native")
        assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_wrap_and_shift_as_in_torch(dtype):
    limits = torch.iinfo(dtype)

    def step(a, x):
        b, count = x
        return b, (a + b, a * b, -a, a << count, a >> count, a << 3, a >> 3, a + limits.max, a.to(torch.int8))

    numbers = torch.randint(limits.min, limits.max, (7, 37), dtype=dtype)
    numbers[:, :2] = torch.tensor([limits.min, limits.max], dtype=dtype)
    counts = torch.randint(-3, 70, (6, 37)).to(dtype)
    expected = python_loop(step, numbers[0], (numbers[1:], counts))[1]
    actual = scan(step, numbers[0], (numbers[1:], counts), backend="native")[1]
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("shape", "norm"),
    [((3, 1), None), ((3, 2), "ortho"), ((4, 7), "forward"), ((5, 12), None), ((2, 256), "ortho")],
)
def test_fourier_transforms(shape, norm, dtype):
    def step(a, x):
        z, length = torch.complex(a, x[1]), shape[1]
        return x[0], (
            fft.fft(a, norm=norm),
            fft.ifft(z, dim=0, norm=norm),
            fft.rfft2(a, norm=norm),
            fft.ihfft(a, norm=norm),
            fft.fftn(z, dim=(1, 0), norm=norm),
            # These spectra are not those of a real signal.
            fft.irfft(z, length, norm=norm),
            fft.irfft2(z.T, s=(length, 5), norm=norm),
        )

    arguments = step, leaf(*shape, dtype=dtype), (leaf(4, *shape, dtype=dtype), leaf(4, *shape, dtype=dtype))
    assert_equals_loop(*arguments)
    assert "left to torch" not in str(explain(*arguments))


def test_the_real_bins_of_a_spectrum_have_torchs_phase():
    xs = torch.cat([-leaf(4, 3, 8).abs(), leaf(12, 3, 8)]).detach()
    assert_equals_loop(lambda a, x: (x, fft.rfft(a).angle()), xs[0], xs)


def test_a_long_transform_is_left_to_torch():
    arguments = lambda a, x: (fft.irfft(fft.rfft(a) * 0.5j) + x, None), leaf(2, 300), leaf(5, 2, 300)
    assert_equals_loop(*arguments)
    assert "left to torch" in str(explain(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [31, 32, 77])
def test_runs_of_casts(count, dtype):
    xs = (
        torch.randn(8, count, dtype=dtype)
        * torch.tensor([1, 1, 1, 1, 1e3, 2.0**49, 2.0**52, 2.0**60])[:, None]
    )
    xs[1, 3], xs[2, -1], xs[3, :3] = torch.nan, 1e30, torch.tensor([-0.0, -0.9, 2.0**51 - 1])

    def step(earlier, x):
        return x.long(), (earlier, earlier.to(dtype), x.float(), x.double())

    init = torch.zeros(count, dtype=torch.int64)
    torch.testing.assert_close(
        scan(step, init, xs, backend="native"), python_loop(step, init, xs), rtol=0, atol=0, equal_nan=True
    )
