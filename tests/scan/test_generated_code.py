"""What scan's code generator promises a user. Its own table of tests is in Rust."""

import pytest
import torch

from blocksparse import explain, scan
from blocksparse._native import runtime
from blocksparse._runtime import instruction_set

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
