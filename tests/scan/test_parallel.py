"""`backend="parallel"` against the plain loop."""

import functools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from blocksparse import UnsupportedError, explain, scan
from blocksparse._scan import native
from blocksparse._scan.backends import engines, timeline
from blocksparse._scan.backends.parallel import PARALLEL
from blocksparse._scan.errors import Declined

from . import random_steps
from .compare import assert_equals_loop, assert_same, gradients, leaf, python_loop, tensors
from .operations import ELEMENTWISE, LAYERS, OTHERS, REDUCTIONS

ROWS = ELEMENTWISE | REDUCTIONS | OTHERS
parallel = functools.partial(scan, backend="parallel")


def twice(h):
    return h, h


def gated(new, length):
    return (
        (lambda h, x: twice(x[0].sigmoid() * h + x[1])),
        new(3, 5),
        (new(length, 3, 5), new(length, 3, 5)),
        [],
    )


def min_gru(new, length):
    w = new(4, 10)

    def step(h, x):
        gate, update = (x @ w).chunk(2, -1)
        h = torch.lerp(h, update, gate.sigmoid())
        return h, h.tanh() @ w[:, :5].T

    return step, new(3, 5), new(length, 3, 4), [w]


def selective(new, length):
    rates = new(6, 4)

    def step(h, x):
        dt, u, b, c = x
        dt = F.softplus(dt)[:, :, None]
        h = torch.exp(-dt * rates.exp()) * h + dt * u[:, :, None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    return step, new(2, 6, 4), [new(length, 2, size) for size in (6, 6, 4, 4)], [rates]


def linear_attention(new, length):
    def step(carry, x):
        (state, total), (q, k, v, gate) = carry, x.unbind()
        state, total = gate.sigmoid()[:, None] * state + k.outer(v), 0.9 * total + k.exp()
        return (state, total), q @ state / (q.exp() @ total)

    return step, (new(4, 4), new(4).detach().exp()), new(length, 4, 4), []


def complex_unit(new, length):
    angles = new(5)

    def step(h, x):
        h = torch.polar(torch.full_like(angles, 0.95), angles) * h + torch.complex(x[0], x[1])
        return h, h.abs()

    return step, torch.complex(new(5), new(5)).detach(), new(length, 2, 5), [angles]


def biquad(new, length):
    taps = new(3)

    def step(z, x):
        y = taps[0] * x + z[0]
        return (taps[1] * x + 1.6 * y + z[1], taps[2] * x - 0.8 * y), y

    return step, (new(2), new(2)), new(length, 2), [taps]


def changing_matrix(new, length):
    def step(carry, x):
        h = (0.4 * x[0].tanh() @ carry["h"][..., None])[..., 0] + x[1]
        return {"h": h, "sum": carry["sum"] + 1}, h

    return step, {"h": new(2, 3), "sum": new()}, (new(length, 2, 3, 3), new(length, 2, 3)), []


def delay_line(new, length):
    def step(line, x):
        return torch.cat([line[1:], x[None] + 0.5 * line[:1]]), line.flip(0).cumsum(0)

    return step, new(3, 2), new(length, 2), []


def returns(new, length):
    def step(total, x):
        return twice(torch.where(x[1], x[0], x[0] + 0.99 * total))

    return step, new(3), (new(length, 3), torch.rand(length, 3) < 0.1), []


def with_any_operator(new, length):
    def step(h, x):
        h = x.topk(3).values.sigmoid() * h + torch.fft.rfft(x, 300)[:3].abs()
        return h, torch.linalg.svdvals(h.tanh().outer(x[:3]).matrix_exp())

    return step, new(3), new(length, 5), []


STEPS = [
    gated, min_gru, selective, linear_attention, complex_unit, biquad, changing_matrix, delay_line, returns,
    with_any_operator,
]  # fmt: skip


@pytest.mark.parametrize("make", STEPS)
@pytest.mark.parametrize(
    ("length", "dtype", "budget", "options"),
    [
        (37, torch.float64, None, {}),
        (130, torch.float32, None, {"reverse": True, "out_dim": -1}),
        (1, torch.float64, None, {}),
        (75, torch.float64, 40_000, {"checkpoint": 4}),
        (75, torch.float64, 40_000, {"reverse": True, "checkpoint": 7, "used": [0]}),
    ],
)
def test_linear_steps(make, length, dtype, budget, options, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_BYTES", budget or timeline.MOST_BYTES)
    step, init, xs, weights = make(functools.partial(leaf, dtype=dtype), length)
    assert_equals_loop(step, init, xs, weights, backend="parallel", **options)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("make", [gated, min_gru, selective])
def test_rows_of_different_lengths(make, reverse):
    step, init, xs, weights = make(leaf, 40)
    options = {"lengths": torch.tensor([23, 40, 0][: len(init)]), "reverse": reverse}
    ours, loop = (scan(step, init, xs, backend=backend, **options) for backend in ("parallel", "torch"))
    assert_same(ours, loop)
    assert_same(*(gradients(each, tensors((init, xs, weights))) for each in (ours, loop)))


@pytest.mark.parametrize("name", [*ROWS, *LAYERS])
def test_y_may_be_any_operator(name):
    layer = LAYERS[name][0]().double() if name not in ROWS else torch.nn.Identity()
    function = ROWS.get(name) or functools.partial(LAYERS[name][1], layer)
    tolerance = {"floats": 1e-2, "mixed dtypes": 1e-6, "factories": 1e-6}.get(name)
    assert_equals_loop(
        lambda h, x: (0.5 * h + x[0], function(h, x[1])),
        leaf(5, 11),
        (leaf(4, 5, 11), leaf(4, 5, 11)),
        layer.parameters(),
        backend="parallel",
        tolerance=tolerance,
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_steps_one_at_a_time(seed, monkeypatch):
    """They are not linear, as the backward of a custom Function may not be."""
    native.self_check()
    monkeypatch.setattr(engines, "CPU", PARALLEL)
    monkeypatch.setattr(PARALLEL, "accept", lambda step: None)
    monkeypatch.setattr(PARALLEL, "name", "step by step")
    random_steps.check(seed)


def pieces(*runs):
    return torch.cat([torch.full((count,), float(value)) for value, count in runs])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("start", "a", "b"),
    [
        (0, pieces((2, 300)), pieces((0, 300))),
        (1, pieces((2, 300)), pieces((-1, 300))),
        (1e-30, pieces((2, 200), (0, 1), (0.5, 99)), pieces((0, 200), (1, 100))),
        (1e30, pieces((1e-30, 2), (1e30, 2), (1, 20)), pieces((0, 24))),
        (1, pieces((3, 100), (0, 1), (1, 20)), pieces((1, 121))),
        (1, pieces((0.5, 50), (math.nan, 1), (0.5, 20)), pieces((1, 71))),
        (1, pieces((0.5, 300)), pieces((1, 10), (math.inf, 1), (1, 289))),
        (1, pieces((0.9999, 4096)), pieces((0, 4096))),
    ],
    ids=[
        "growing zero",
        "unstable rest",
        "growth and reset",
        "down and up",
        "overflow",
        "nan",
        "inf",
        "slow decay",
    ],
)
def test_zeros_and_growth_give_the_loops_values(start, a, b, reverse):
    arguments = torch.tensor(float(start)), tuple(x.flip(0) if reverse else x for x in (a, b))

    def step(h, x):
        return twice(x[0] * h + x[1])

    ours, loop = (run(step, *arguments, reverse=reverse) for run in (parallel, python_loop))
    torch.testing.assert_close(ours, loop, rtol=1e-4, atol=1e-34, equal_nan=True)


def test_a_reset_forgets_a_nan():
    xs = pieces((1, 5), (math.nan, 1), (1, 30)), torch.arange(36) % 10 == 0
    step = returns(leaf, 1)[0]
    assert_same(parallel(step, torch.zeros(()), xs), python_loop(step, torch.zeros(()), xs))


def test_a_backward_that_is_not_linear():
    class Clipped(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1.5)
        backward = staticmethod(lambda _, gradient: gradient.clamp(-1, 1))

    assert_equals_loop(lambda h, x: twice(Clipped.apply(h) + x), leaf(3), leaf(20, 3), backend="parallel")


@pytest.mark.parametrize(
    "update",
    [
        lambda h, x: h.relu() + x,
        lambda h, x: h * h.detach() + x,
        lambda h, x: torch.where(h > 1e9, x, h + x),
        lambda h, x: h + x + 1e-30 * h.square(),
        lambda h, x: (h + x).clamp(-1e9, 1e9),
        lambda h, x: x / (h + 1e9),
        lambda h, x: (h + x).half().double(),
        lambda h, x: h.amax(0, keepdim=True) + x,
    ],
)
def test_steps_that_only_look_linear_are_refused(update):
    arguments = lambda h, x: twice(update(h, x)), torch.ones(3).double(), torch.rand(20, 3).double()
    with pytest.raises(UnsupportedError, match="not linear"):
        parallel(*arguments)
    assert "not linear" in explain(*arguments, backend="parallel").reason


def test_a_large_matrix_is_refused_and_a_bad_index_gives_torchs_error():
    matrix = torch.randn(40, 40)
    with pytest.raises(UnsupportedError, match="40 elements"):
        parallel(lambda h, x: twice(h @ matrix + x), torch.ones(40), torch.ones(20, 40))
    with pytest.raises(IndexError):
        parallel(lambda h, x: twice(h + F.embedding(x, matrix)), torch.ones(40), torch.arange(50))


def test_off_the_cpu_auto_takes_it_where_it_applies_and_fits_and_else_the_loop_in_silence(monkeypatch):
    native.self_check()
    monkeypatch.setattr(engines, "CPU", engines.engine_for("auto", torch.device("cuda")))
    lengths, execute = [], PARALLEL.execute
    monkeypatch.setattr(PARALLEL, "execute", lambda *run: lengths.append(run[1].length) or execute(*run))
    for update, width, length, chosen in [
        (torch.add, 4, 1000, "parallel"),
        (torch.add, 4, 20, "torch"),
        (torch.add, 500_000, 300, "torch"),
        (torch.hypot, 4, 1000, "torch"),
    ]:
        lengths.clear()
        arguments = (lambda h, x, f=update: (f(0.5 * h, x), h[0])), torch.ones(width), torch.rand(length)
        assert_same(scan(*arguments), python_loop(*arguments))
        assert (max(lengths, default=0) > 1) == (chosen == "parallel")
        assert explain(*arguments, backend="auto").backend == chosen


def test_on_the_cpu_auto_keeps_its_own_engine_and_other_devices_have_no_native_one():
    explanation = explain(*gated(leaf, 1000)[:3], backend="parallel")
    assert explanation.backend == "native" and "element by element" in str(explanation)
    with pytest.raises(Declined, match="on mps"):
        engines.engine_for("native", torch.device("mps"))


class Counting(TorchDispatchMode):
    """Operators, views included, and the most memory that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.operators = self.peak = 0
        self.live = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators += 1
        if isinstance(result, torch.Tensor) and not operator.is_view and not operator._schema.is_mutable:
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("make", [gated, selective])
def test_long_scans_take_a_hundredth_of_the_loops_operators(make):
    def count(run, length):
        step, init, xs, weights = make(leaf, length)
        for _ in range(2):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                torch.autograd.grad(run(step, init, xs)[1].sum(), tensors((xs, weights)))
        return count_operators(profile)

    assert count(parallel, 4096) < 0.01 * 4096 / 64 * count(functools.partial(scan, backend="torch"), 64)


def count_operators(profile):
    def is_operator(event):
        return event is not None and event.name.startswith("aten::")

    return sum(is_operator(event) and not is_operator(event.cpu_parent) for event in profile.events())


@pytest.mark.parametrize("make", [gated, selective, changing_matrix, complex_unit])
def test_work_stays_within_the_budget(make, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_BYTES", 300_000)
    execute, peaks = PARALLEL.execute, []

    def measured(program, launch):
        with Counting() as counting:
            ran = execute(program, launch)
        peaks.append(counting.peak)
        return ran

    monkeypatch.setattr(PARALLEL, "execute", measured)
    step, init, xs, weights = make(leaf, 3000)
    gradients(parallel(step, init, xs), tensors((xs, weights)))
    assert 30_000 < max(peaks) <= 300_000


def test_a_phase_of_the_backward_that_gives_no_gradient():
    def step(h, x):
        return x[0], (x[1], x[0].imag)

    xs = torch.randn(4, 2, dtype=torch.cdouble, requires_grad=True), leaf(4, 2)
    assert_equals_loop(step, torch.zeros(2, dtype=torch.cdouble), xs, backend="parallel", used=[0])
