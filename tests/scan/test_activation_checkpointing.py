"""torch's checkpoint runs a function twice, and takes the second run's saved tensors for the first's, by position."""

import itertools
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from blocksparse import FallbackWarning, Loop, scan, while_loop
from blocksparse.nn import Scan

from .compare import assert_same, gradients, leaf, native, python_loop

checkpointed = partial(checkpoint, use_reentrant=False)
# Each test must be the first to see its step, and a new shape makes a new one.
new_rows = partial(next, itertools.count(11))


class Cell(nn.Module):
    """All that it saves has one shape, so torch cannot tell when the tensors are shifted."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, dtype=torch.float64) / width**0.5)

    def forward(self, h, x):
        return (torch.tanh(h @ self.weight + x),) * 2


class Memoizing(Cell):
    decay = None

    def forward(self, h, x):
        if self.decay is None:
            self.decay = torch.linspace(0.5, 1, h.shape[-1], dtype=h.dtype)
        return super().forward(h * self.decay, x)


class Branching(Cell):
    def forward(self, h, x):
        return super().forward(h if x.max() < 9 else -h, x)


def as_module(cell, init, xs, **options):
    if "module" not in vars(cell):
        vars(cell)["module"] = Scan(cell, **options)
    return vars(cell)["module"](init, xs)


def as_loop(cell, init, xs):
    loop = Loop()
    loop.layer("h", lambda *given: cell(*given)[0], loop.prev("h", initial=init), loop.input("x"))
    out = loop({"x": xs}, stack=["h"], last=["h"])
    return out.last["h"], out.stacked["h"]


@pytest.mark.parametrize("run", [scan, native, as_module, as_loop, partial(scan, checkpoint=4)])
@pytest.mark.parametrize("kind", [Cell, Memoizing])
@pytest.mark.parametrize(("length", "width"), [(1, 4), (2, 4), (3, 4), (17, 4), (90, 4), (20, 256)])
def test_around_a_scan_from_its_first_call(length, width, kind, run):
    cell, rows = kind(width), new_rows()
    inputs = [leaf(rows, width), leaf(length, rows, width)]
    found = [gradients(checkpointed(run, cell, *inputs), [*inputs, cell.weight]) for _ in range(3)]
    expected = gradients(python_loop(cell, *inputs), [*inputs, cell.weight])
    assert_same(found, [expected] * 3)


def test_around_a_scan_that_falls_back_at_a_late_step():
    cell, xs = Branching(4), leaf(300, 4, 4)
    xs.data[250] = 10
    for _ in range(2):
        with pytest.warns(FallbackWarning):
            found = gradients(checkpointed(scan, cell, xs[0], xs), [xs, cell.weight])
        assert_same(found, gradients(python_loop(cell, xs[0], xs), [xs, cell.weight]))


def test_around_layers_whose_steps_look_alike():
    def layer(run, inner, outer, xs):
        return run(lambda h, x: (torch.tanh(h @ inner @ outer + x),) * 2, xs[0], xs)[1]

    xs, found = leaf(200, new_rows(), 4), []
    weights = [(leaf(4, width, scale=0.1), leaf(width, 4, scale=0.1)) for width in (2, 4096, 2)]
    for run in partial(checkpointed, layer, scan), partial(layer, python_loop):
        ys = xs
        for pair in weights:
            ys = run(*pair, ys)
        found.append(gradients(ys, [xs, *itertools.chain(*weights)]))
    assert_same(*found)


@pytest.mark.parametrize("backend", ["auto", "native"])
@pytest.mark.parametrize("kind", [Cell, Memoizing])
def test_around_a_while_loop(kind, backend):
    cell, start = kind(4), leaf(new_rows(), 4)

    def counted(start):
        carry = start, torch.tensor(0)
        return while_loop(
            lambda c: c[1] < 200, lambda c: (cell(c[0], start)[0], c[1] + 1), carry, backend=backend
        )

    found = gradients(checkpointed(counted, start)[0], [start, cell.weight])
    assert_same(
        found, gradients(python_loop(cell, start, start.expand(200, -1, -1))[0], [start, cell.weight])
    )


def test_the_reentrant_kind():
    cell, xs, found = Cell(4), leaf(40, 3, 4), []
    for run in native, python_loop:
        checkpoint(run, cell, xs[0], xs, use_reentrant=True)[1].square().sum().backward()
        found.append([xs.grad, cell.weight.grad])
        xs.grad = cell.weight.grad = None
    assert_same(*found)


@pytest.mark.parametrize("run", [native, partial(scan, backend="torch")])
def test_the_callers_hooks_get_what_grows_with_the_length(run):
    cell, xs, sizes = Cell(4), leaf(200, 3, 4), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x.detach(), lambda x: x
    ):
        result = run(cell, xs[0], xs)
    assert sum(sizes) >= xs.numel()
    assert_same(gradients(result, [xs]), gradients(python_loop(cell, xs[0], xs), [xs]))


LSTM, PLACE, INNER = nn.LSTM(4, 4).double(), torch.tensor(1), Cell(4)


def changed_at_a_tensor(x):
    x = x.clone()
    x[PLACE] = x[0].clone().sin()
    x[PLACE] += 1
    return x.exp()


PARTS = {
    "quantile": lambda x: x.quantile(0.3, 1),
    "lstm": lambda x: LSTM(x[:2])[0],
    "an assignment": changed_at_a_tensor,
    "a scan": lambda x: native(INNER, x[0], x)[1],
}


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("falls_back", [False, True])
def test_inside_a_step(name, falls_back):
    xs = leaf(20, 5, 3, 4)

    def step(h, x):
        return h + x[x > 0].sum() if falls_back else h, checkpointed(PARTS[name], x)

    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        found = gradients(scan(step, xs.new_zeros(()), xs), [xs])
    assert_same(found, gradients(python_loop(step, xs.new_zeros(()), xs), [xs]))
