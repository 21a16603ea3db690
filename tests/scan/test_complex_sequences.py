"""Complex inputs and outputs, whose two planes the engine reads from one tensor and writes into one."""

from functools import partial

import pytest
import torch

from blocksparse import scan, while_loop
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set

from .compare import assert_equals_loop, assert_same, gradients, native, python_loop


def complex_leaf(*shape, dtype=torch.cdouble):
    return (0.5 * torch.randn(shape, dtype=dtype)).requires_grad_()


def recurrence(rate):
    return lambda h, x: (rate * h + x,) * 2


@pytest.mark.parametrize("instructions", runtime.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
@pytest.mark.parametrize("shape", [(), (1,), (3, 5), (16,), (17,), (4, 33), (9, 64), (70, 2)])
def test_at_sizes_around_each_vector_width(shape, dtype, instructions):
    init, xs, rate = (complex_leaf(*lead, *shape, dtype=dtype) for lead in [(), (41,), ()])
    for options in {}, {"reverse": True, "out_dim": -1}:
        with instruction_set(instructions):
            assert_equals_loop(recurrence(rate), init, xs, [rate], **options)


STEPS = {
    "one plane of x": lambda h, x: (0.5j * h + x.imag, h),
    "a plane without rows": lambda h, x: (0.5 * h + x, torch.complex(h.real, torch.ones(()).double())),
    "equal planes": lambda h, x: (0.5 * h + x, torch.complex(h.imag, h.imag)),
    "beside other dtypes": lambda h, x: (0.5 * h + x, (h.real > 0, h, x.abs().float(), h.conj())),
    "planes that mix rows": lambda h, x: (0.5 * h + x, torch.complex(h.real, h.imag.sum(0))),
    "a gradient of zeros": lambda h, x: (0.5 * h + x, h.real.sign() * x),
}


@pytest.mark.parametrize("used", [None, [0], [1]])
@pytest.mark.parametrize("name", STEPS)
def test_planes_that_are_not_alike(name, used):
    assert_equals_loop(STEPS[name], complex_leaf(8, 40), complex_leaf(60, 8, 40), used=used, out_dim=1)


def test_an_input_whose_planes_get_gradients_in_different_steps():
    def step(state, x):
        return (state[1] + x.real, x.imag), None

    assert_equals_loop(step, tuple(torch.zeros(2, 20).double()), complex_leaf(9, 20), used=[0])


def test_outputs_that_are_written_past_the_cache():
    xs, rate = torch.randn(1100, 8, 256, dtype=torch.cfloat), torch.full((256,), 0.6j)
    arguments = recurrence(rate), torch.zeros_like(xs[0]), xs
    assert_same(native(*arguments), python_loop(*arguments))


def test_in_pieces_of_time():
    rate = torch.tensor(0.6 + 0.7j, dtype=torch.cdouble)
    xs, init = complex_leaf(17_001), complex_leaf()
    whole = native(recurrence(rate), init, xs)
    halfway, first = native(recurrence(rate), init, xs[:9000])
    last, second = native(recurrence(rate), halfway, xs[9000:])
    halves = last, torch.cat([first, second])
    assert_same(whole, halves)
    assert_same(gradients(whole, [xs, init]), gradients(halves, [xs, init]))


def test_ys_may_be_changed_in_place_before_the_backward():
    init, xs, rate = complex_leaf(20), complex_leaf(30, 20), complex_leaf(20)
    found = [
        gradients(run(recurrence(rate), init, xs)[1].mul_(2j), [init, xs, rate])
        for run in (native, python_loop)
    ]
    assert_same(*found)


def test_second_derivatives():
    def scanned(init, xs, rate):
        return native(recurrence(rate), init, xs, out_dim=1)

    assert torch.autograd.gradgradcheck(scanned, (complex_leaf(2), complex_leaf(4, 2), complex_leaf(2)))


def test_a_loop_that_stops():
    start, rate = complex_leaf(20), torch.full((20,), 0.9j, dtype=torch.cdouble)
    expected = start
    while expected.abs().max() > 1e-8:
        expected = rate * expected
    actual = while_loop(lambda z: z.abs().max() > 1e-8, lambda z: rate * z, start, backend="native")
    assert_same(1e8 * actual, 1e8 * expected)
    assert_same(gradients(1e8 * actual, [start]), gradients(1e8 * expected, [start]))


LAZY = {"conjugate": torch.conj, "negative": torch._neg_view, "both": lambda z: torch._neg_view(z.conj())}


@pytest.mark.parametrize("backend", ["native", "parallel"])
@pytest.mark.parametrize("name", LAZY)
def test_inputs_and_cotangents_with_a_lazy_sign(name, backend):
    leaves, lazy = (complex_leaf(5), complex_leaf(30, 5), complex_leaf(5)), LAZY[name]
    cotangents = [lazy(torch.randn_like(each)) for each in leaves[:2]]
    found = []
    for run in (partial(scan, backend=backend), python_loop):
        init, xs, rate = map(lazy, leaves)
        result = run(recurrence(rate), init, xs)
        found.append((result, torch.autograd.grad(result, leaves, cotangents)))
    assert_same(*found)


@pytest.mark.parametrize("backend", ["native", "parallel"])
@pytest.mark.parametrize("length", [1, 2, 30])
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "out_dim": 1}, {"checkpoint": 4}, {"used": [0]}, {"used": [1]}]
)
def test_one_plane_of_a_weight_or_a_carry(options, length, backend):
    rate = complex_leaf(3, 4).T

    def step(h, x):
        return rate.imag * h + x, h.real

    assert_equals_loop(
        step, complex_leaf(4, 3), complex_leaf(length, 4, 3), [rate], backend=backend, **options
    )


@pytest.mark.parametrize("shape", [(1, 1), (6, 1), (6, 20)])
def test_a_complex_table(shape):
    table, rows = complex_leaf(*shape), torch.randint(shape[0], (30, 2))
    assert_equals_loop(lambda h, row: (0.5j * h + table[row],) * 2, complex_leaf(2, shape[1]), rows, [table])
