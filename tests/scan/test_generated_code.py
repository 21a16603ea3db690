"""What scan's code generator promises a user. Its own table of tests is in Rust."""

import pytest
import torch

from blocksparse import explain, scan
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set

from .compare import assert_equals_loop, leaf, python_loop

SETS = runtime.instruction_sets()


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_odd_functions_keep_the_sign_of_zero(name, dtype):
    def step(count, x):
        return count + 1, [1 / odd(x) for odd in (torch.sin, torch.tan, torch.expm1, torch.log1p)]

    zeros = torch.tensor([0.0, -0.0], dtype=dtype).expand(6, 2)
    with instruction_set(name):
        _, ys = scan(step, torch.zeros(()), zeros, backend="native")
    assert all(torch.equal(y, 1 / zeros) for y in ys)


@pytest.mark.parametrize("name", SETS)
def test_the_arithmetic_of_a_small_carry_is_the_loops_bit_for_bit(name):
    def step(state, push):
        position, speed = state
        speed = speed + 0.01 * (push - 9.81 * position / (1 + position * position) - 0.5 * speed)
        return (position + 0.01 * speed, speed), position

    torch.manual_seed(0)
    init, pushes = (torch.rand(3), torch.zeros(3)), torch.randn(700, 3)
    with instruction_set(name):
        _, ys = scan(step, init, pushes, backend="native")
    assert torch.equal(ys, scan(step, init, pushes, backend="torch")[1])


def test_products_along_both_axes_share_a_loop_with_what_makes_the_matrix():
    def step(state, inputs):
        left, right = inputs
        state = 0.5 * state + 1
        return state, (left @ state, state @ right)

    plan = explain(step, torch.zeros(12, 20), (torch.ones(50, 12), torch.ones(50, 20)))
    assert "mul add dot dot" in str(plan)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sequences_with_time_innermost_go_in_and_out_of_the_lanes(name, reverse, dtype):
    def step(h, x):
        h = 0.5 * h + x
        return h, h

    xs = torch.randn(19, 301, dtype=dtype)
    options = {"dim": 1, "out_dim": 1, "reverse": reverse}
    with instruction_set(name):
        _, ys = scan(step, xs[:, 0], xs, backend="native", **options)
    assert torch.equal(ys, python_loop(step, xs[:, 0], xs, **options)[1])


def overwritten(h, x):
    whole = torch.cat([h, x], 1) * 1
    whole[:, 4:8] = x[:, :4].sin()
    return torch.cat([whole, h], 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda h, x: torch.stack([h, x], -1)[..., 1] * h,
        lambda h, x: torch.cat([h, x], 1)[:, 3:9],
        lambda h, x: torch.cat([h, x], 1)[:, ::2],
        lambda h, x: torch.cat([torch.cat([h.flip(1), x], 1), h], 1)[:, :6],
        lambda h, x: torch.nn.functional.pad(h * x, (7, 1), value=2.0)[:, :6] + h,
        lambda h, x: torch.nn.functional.pad(h * x, (7, 1))[:, 7:13],
        lambda h, x: torch.cat([h, x], 1).scatter_add(1, torch.full((4, 2), 7), h[:, :2])[:, 6:],
        lambda h, x: torch.cat([h, x, h * x, x[:1].expand(4, 6)]).T[:, 12:].T,
        lambda h, x: overwritten(h, x)[:, 2:8],
        lambda h, x: torch.complex(h, x).exp().imag,
    ],
)
def test_a_part_of_an_assembled_tensor(read):
    assert_equals_loop(lambda h, x: (read(h, x).tanh() + 0.1 * h,) * 2, leaf(4, 6), leaf(9, 4, 6))


def test_pieces_that_are_only_read_again_are_never_assembled():
    def step(h, x):
        pair = torch.stack([h * x, h + x], -1)
        return pair[..., 0] - pair[..., 1], None

    plan = explain(step, torch.zeros(4, 64), torch.ones(50, 4, 64))
    assert "mul add sub" in str(plan)
