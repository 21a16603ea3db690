"""A long run of a small linear step is cut into pieces of time. It must give what the steps in order give."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from blocksparse import scan
from blocksparse._scan.lower.assemble import concatenate
from blocksparse._scan.lower.value import where

from .compare import assert_same, gradients, leaf
from .programs import Program

LENGTH = 40_003


def noise(dtype, *shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


def run_both_ways(program, **options):
    """The outputs of one long run, and of the same run held in order by asking for a snapshot."""
    assert "pieces side by side" in program.plan.describe()
    program.run(**options)
    whole = program.finals + program.stacks + program.sums
    snapshots = [np.empty((1, *each.shape), each.dtype) for each in program.finals]
    program.run(segments=(LENGTH, LENGTH), snapshots=snapshots, **options)
    return whole, program.finals + program.stacks + program.sums


def biquad(first, second, x):
    y = x * 0.2 + first
    return {
        "carries": [x * 0.4 + y * 1.6 + second, x * 0.2 - y * 0.7],
        "stacks": [y],
        "sums": [y * y, x.constant(1)],
    }


def slow_gate(h, x):
    h = where(x > 3, h * 0.5, h * 0.9999) + x.map("tanh")
    return {"carries": [h], "stacks": [(h * 0.01).map("sin"), h.constant(2)], "sums": [abs(h)]}


def delay_line(h, x):
    y = x + (h * h.constant(0.3)).fold("sum", [0], keepdim=False)
    return {"carries": [concatenate([y.unsqueeze(0), h.narrow(0, 0, 2)], 0)], "stacks": [y]}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"steps": (5, 39_000), "reverse": True}])
@pytest.mark.parametrize(
    ("step", "carries", "x"), [(biquad, [(), ()], ()), (slow_gate, [(2,)], (2,)), (delay_line, [(3,)], ())]
)
def test_pieces_give_what_the_steps_in_order_give(step, carries, x, options, dtype):
    xs = noise(dtype, LENGTH, *x)
    program = Program(step, [noise(dtype, *shape) for shape in carries], [xs])
    whole, in_order = run_both_ways(program, slices=[[xs[:1], xs[1:-7], xs[-7:]]], **options)
    for ours, theirs in zip(whole, in_order, strict=True):
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=500 * np.finfo(dtype).eps * max(abs(theirs).max(), 10)
        )


def test_a_running_sum_is_really_cut():
    program = Program(
        lambda h, x: {"carries": [h + x], "stacks": [h]}, [np.array(1e3)], [noise(np.float64, LENGTH)]
    )
    whole, in_order = run_both_ways(program)
    np.testing.assert_allclose(whole[1], in_order[1], rtol=1e-12)
    assert (whole[1] != in_order[1]).any()


def _with(index, value, rest):
    array = np.full(LENGTH, rest, np.float32)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("start", "a", "b"),
    [
        pytest.param(0, _with(0, 2, 2), _with(0, 0, 0), id="a product that overflows"),
        pytest.param(1, _with(0, 1, 1 + 2**-10), _with(0, 0, -(2**-10)), id="an unstable fixed point"),
        pytest.param(0, _with(0, 1, 1), _with(0, 0.1, 0.1), id="a sum whose rounding drifts"),
        pytest.param(0, _with(0, 0.5, 0.5), _with(1300, np.nan, 1), id="NaN"),
        pytest.param(0, _with(0, 0.5, 0.5), _with(1300, np.inf, 1), id="infinity"),
        pytest.param(0, _with(0, 0.85, 0.85), _with(1000, 1e35, 1), id="a spike that outlasts its piece"),
    ],
)
def test_hard_cases_run_in_order(start, a, b):
    program = Program(
        lambda h, a, b: {"carries": [a * h + b], "stacks": [h]}, [np.array(start, np.float32)], [a, b]
    )
    for ours, theirs in zip(*run_both_ways(program), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_filter_and_its_gradients_equal_a_convolution(reverse):
    torch.manual_seed(0)
    pole, xs = torch.tensor(0.9, dtype=torch.float64, requires_grad=True), leaf(LENGTH)
    _, ys = scan(lambda h, x: (pole * h + x,) * 2, xs.new_zeros(()), xs, reverse=reverse, backend="native")
    taps = pole ** torch.arange(400)
    padded = F.pad(xs, (0, 399) if reverse else (399, 0))
    expected = F.conv1d(padded[None], (taps if reverse else taps.flip(0))[None, None])[0]
    assert_same(ys, expected)
    assert_same(gradients(ys, [pole, xs]), gradients(expected, [pole, xs]))
