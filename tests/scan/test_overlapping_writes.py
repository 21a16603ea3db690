"""An operator that reads the tensor that it writes: native where the order of its writes cannot matter."""

import pytest
import torch

from blocksparse import FallbackWarning, scan

from .compare import assert_equals_loop, assert_same, gradients, leaf, native, python_loop

# With zeros in the first steps, nothing that is recorded shows the order of the writes.
QUIET_STEPS = 8


def stepping(statement):
    code = compile(statement, "<write>", "exec")

    def step(b, inputs):
        x, t = inputs
        b = 0.5 * b + x
        exec(code, {"b": b, "t": t, "torch": torch})
        return b, b

    return step


def arguments(statement):
    xs = torch.randn(40, 12, 12, dtype=torch.float64)
    xs[:QUIET_STEPS] = 0
    times = torch.cat([torch.full((QUIET_STEPS,), 3), torch.arange(40 - QUIET_STEPS) % 4])
    return stepping(statement), torch.zeros_like(xs[0]), (xs, times)


@pytest.mark.parametrize(
    "statement",
    [
        "b[:, 1:] = b[:, :-1]",
        "b[:, 1:] += b[:, :-1]",
        "b -= b[:, :1]",
        "b[:, 2] = b[0]",
        "b[:, 2] = b[t]",
        "b[:, 2] += b[t]",
        "b[:, t] = b[0]",
        "b[:, t + 1 : t + 8] = b[:, t : t + 7]",
        "b[:, 2:9] = b[:, t : t + 7]",
        "b[1:, t] = b[:-1, 0]",
        "b[1:][:, t] = b[:-1, 0]",
        "b -= b[:, t, None]",
        "b[(torch.arange(12) + t) % 12, 0] = b[:, 0]",
        "torch._foreach_add_([b[1], b[2]], [b[0], b[1]])",
        "torch.where(b[:, 1:] > 0, b[:, :-1], b[:, 1:], out=b[:, 1:])",
        "torch.sum(b, 1, out=b[:, 0])",
        "z = torch.view_as_complex(b.view(12, 6, 2)); z[:, 1:] = z.real[:, :-1]",
    ],
)
def test_a_write_that_depends_on_its_order_is_left_to_the_loop(statement):
    given = arguments(statement)
    with pytest.warns(FallbackWarning, match="clone what it reads"):
        actual = scan(*given)
    assert_same(actual, python_loop(*given))


@pytest.mark.parametrize(
    "statement",
    [
        "b[:, :-1] = b[:, 1:]",
        "b[:, 1:] = b[:, :-1].clone()",
        "b[:, 1:] = b[:, :1]",
        "b[:] = b[:, :1]",
        "b[:, ::2] += b[:, 1::2]",
        "b += b",
        "b[0] = b[t]",
        "b[:, 0] += b[:, t]",
        "b[t] = b[t + 1]",
        "b[:, t] = b[:, 2]",
        "b[t, 1] = b[2, t]",
        "b[t, 1:5] = b[t - 1, 1:5]",
        "b[:] = b[t]",
        "b[:] = b[1, 1]",
        "b[0, :6] += b[t, 6:]",
        "b[t, 6:] = b[t - 1, :6]",
        "u = b.detach().clone(); b += torch.cumsum(u, 1, out=u)",
        "b[t] = b[t, 0]",
        "b.masked_fill_(b > 1, 0)",
    ],
)
def test_any_other_write_runs_natively(statement):
    step, init, (xs, times) = arguments(statement)
    assert_equals_loop(step, init, (xs.requires_grad_(), times))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "resize",
    [lambda u: u.resize_(2), lambda u: u.set_(2 * u[:1]), lambda u: torch.add(u[:2].clone(), 1, out=u)],
)
def test_a_tensor_that_is_resized_is_left_to_the_loop(resize):
    given = lambda h, x: (0.1 * resize(h * x).sum() + x, h), torch.ones(3), torch.rand(40, 3)
    with pytest.warns(FallbackWarning, match="resizes a tensor"):
        actual = scan(*given)
    assert_same(actual, python_loop(*given))


def test_a_second_derivative_after_a_write_through_data():
    def step(h, x):
        product = h * x
        h = product.sin()
        product.data.mul_(0.5)
        return h, h

    init, xs = leaf(3), leaf(8, 3)
    found = [
        gradients(gradients(run(step, init, xs), [init], create_graph=True), [init, xs])
        for run in (native, python_loop)
    ]
    assert_same(*found)
