"""scan under torch's compilers and transforms, on other devices, and in threads and workers."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.data import DataLoader

from blocksparse import FallbackWarning, Loop, UnsupportedError, scan
from blocksparse._scan.capture.recorder import Recorder
from blocksparse._scan.compiled import CompiledStep

from .compare import assert_equals_loop, assert_same, gradients, leaf, python_loop


class Model(torch.nn.Module):
    def __init__(self, run=scan, width=4, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.run, self.options = torch.nn.Linear(width, width), run, options

    def step(self, state, x):
        h = torch.tanh(self.layer(state["h"]) + x)
        return {"h": h}, (h, None)

    def forward(self, xs):
        state, (ys, _) = self.run(
            self.step, {"h": xs.new_zeros(xs.shape[0], xs.shape[2])}, xs * 2, dim=1, **self.options
        )
        return state["h"] + 1, ys


def inputs(length=20):
    return torch.randn(3, length, 4, requires_grad=True)


def test_compile_breaks_the_graph_and_runs_the_engine():
    model, xs = Model(backend="native"), inputs()
    actual, expected = torch.compile(model, backend="aot_eager")(xs), Model(python_loop)(xs)
    assert_same(actual, expected)
    assert_same(gradients(actual, [xs]), gradients(expected, [xs]))


@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "out_dim": 1}, {"lengths": torch.tensor([20, 0, 7])}]
)
def test_traced_compiles_to_one_graph(options):
    xs = inputs()
    with torch.no_grad():
        expected = Model(backend="torch", **options)(xs)
        assert_same(
            torch.compile(Model(backend="traced", **options), fullgraph=True, backend="aot_eager")(xs),
            expected,
        )
        assert_same(Model(backend="traced", **options)(xs), expected)


def test_traced_without_inputs_or_outputs():
    assert scan(lambda c, _: (c * 2, None), torch.ones(()), steps=5, backend="traced") == (32, None)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, xs: make_fx(model)(xs),
        lambda model, xs: torch.export.export(model, (xs,)).module(),
        lambda model, xs: torch.export.export(model, (xs,), strict=True).module(),
    ],
    ids=["make_fx", "export", "strict export"],
)
def test_a_captured_graph_does_not_grow_with_the_length(capture):
    sizes = set()
    for length in (10, 30):
        graph, xs = capture(Model(), inputs(length).detach()), inputs(length).detach()
        with torch.no_grad():
            assert_same(graph(xs), Model(python_loop)(xs))
        sizes.add(len(graph.graph.nodes))
    assert len(sizes) == 1


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_make_fx_without_values(mode):
    def run(weight, xs):
        return scan(lambda h, x: (torch.tanh(h * weight + x),) * 2, xs[0], xs)

    weight, xs = torch.randn(4), torch.randn(20, 4)
    assert_same(make_fx(run, tracing_mode=mode)(weight, xs)(weight, xs), run(weight, xs))


def test_export_with_a_dynamic_length():
    exported = torch.export.export(
        Model(), (inputs().detach(),), dynamic_shapes=({1: torch.export.Dim("length", min=2)},)
    )
    xs = inputs(33).detach()
    assert_same(exported.module()(xs), Model(python_loop)(xs))


class Forward(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.full((4,), 0.5))

    def forward(self, xs):
        return self.function(self.weight, xs)


def running_sum(_, xs):
    return scan(lambda c, x: (c + x,) * 2, torch.zeros_like(xs[0]), xs)


def with_a_count(weight, xs):
    return scan(lambda c, x: ((c[0] * weight + x, c[1] + 1), c[1]), (xs[0], torch.tensor(0)), xs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("function", [running_sum, with_a_count])
def test_export_with_a_dynamic_batch(function, strict):
    model, shapes = Forward(function), ({1: torch.export.Dim("batch")},)
    # An earlier export with fixed sizes must leave nothing behind.
    torch.export.export(model, (torch.randn(10, 3, 4),), strict=strict)
    exported = torch.export.export(model, (torch.randn(10, 3, 4),), dynamic_shapes=shapes, strict=strict)
    xs = torch.randn(10, 6, 4)
    assert_same(exported.module()(xs), model(xs))


def test_export_of_a_loop_that_ends():
    loop = Loop()
    total = loop.layer("total", torch.add, loop.input("x"), loop.prev("total", initial=torch.zeros(3)))
    loop.end(loop.layer("done", lambda total: total > 2, total), include_eos=True)
    model, xs = Forward(lambda _, xs: tuple(loop({"x": xs}, stack="total", last="total"))), torch.rand(30, 3)
    (stacked, last, lengths), expected = torch.export.export(model, (xs * 2,)).module()(xs), model(xs)
    assert_same([stacked["total"][: lengths.max()], last, lengths], [expected[0]["total"], *expected[1:]])
    assert not stacked["total"][lengths.max() :].any()


def test_under_fullgraph_the_error_shows_the_ways_out():
    with pytest.raises(Exception, match=r'nn\.Scan, or pass backend="traced"'):
        torch.compile(Model(), fullgraph=True, backend="eager")(inputs())


@pytest.mark.parametrize("place", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_values(place):
    with place():
        model = Model(lengths=torch.tensor([20, 3, 0]), checkpoint=4)
        carry, ys = model(inputs())
        ys.sum().backward()
        with pytest.raises(UnsupportedError):
            Model(backend="native")(inputs())
    assert (carry.shape, ys.shape, model.layer.weight.grad.shape) == ((3, 4), (20, 3, 4), (4, 4))


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, xs: torch.func.grad(lambda xs: model(xs)[1].square().sum())(xs),
        lambda model, xs: torch.func.jvp(model, (xs,), (xs,)),
        lambda model, xs: torch.func.hessian(lambda scale: model(xs * scale)[0].sum())(torch.ones(4)),
        lambda model, xs: torch.func.functionalize(model)(xs),
    ],
    ids=["grad", "jvp", "hessian", "functionalize"],
)
def test_torch_func(transform):
    xs = inputs().detach()
    with pytest.warns(FallbackWarning, match="torch.func"):
        assert_same(transform(Model(checkpoint=4), xs), transform(Model(python_loop), xs))


def test_a_scan_inside_a_step():
    weight = leaf(3)

    def step(h, x):
        h, _ = scan(lambda h, x: (torch.tanh(h * weight + x), None), h, x)
        return h, h

    assert_equals_loop(step, leaf(3), leaf(20, 10, 3), [weight])


def test_a_default_device_does_not_reach_the_engine():
    model, xs = Model(backend="native"), inputs()
    expected = gradients(model(xs), [xs])
    with torch.device("meta"):
        actual = model(xs)
    assert_same(gradients(actual, [xs]), expected)


@pytest.mark.gpu
def test_on_a_gpu():
    xs, options = inputs(), {"lengths": torch.tensor([20, 0, 7]), "checkpoint": 4}
    actual, expected = [each.cpu() for each in Model(**options).cuda()(xs.cuda())], Model(**options)(xs)
    assert_same(actual, expected)
    assert_same(gradients(actual, [xs]), gradients(expected, [xs]))


MODEL, XS = Model(width=64, backend="native"), torch.linspace(-1, 1, 16 * 50 * 64).reshape(16, 50, 64)


def train_once(_=None):
    return torch.autograd.grad(MODEL(XS)[1].square().sum(), MODEL.layer.weight)[0]


def test_eight_threads_at_once_repeat_the_result_exactly():
    expected = train_once()
    with ThreadPoolExecutor(8) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(train_once, range(64)))


def test_recordings_that_overlap_leave_torch_compile_on():
    first, second = Recorder([]), Recorder([])
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
        other.submit(second.__exit__, None, None, None).result()
    assert not is_in_torch_dispatch_mode()


def test_the_thread_count_may_change():
    expected, threads = train_once(), torch.get_num_threads()
    try:
        for count in (1, 5, 2, 16):
            torch.set_num_threads(count)
            assert_same(train_once(), expected)
    finally:
        torch.set_num_threads(threads)


def forward_once(_):
    with torch.no_grad():
        return MODEL(XS)[1]


@pytest.mark.parametrize("start", ["spawn"] if sys.platform == "win32" else ["fork", "spawn"])
def test_in_a_data_loader_worker(start):
    expected = forward_once(None)
    loader = DataLoader(
        [0], collate_fn=forward_once, num_workers=1, multiprocessing_context=start, timeout=120
    )
    assert_same(next(iter(loader)), expected)


@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="runs autograd in a forked child"
)
def test_a_child_forked_while_another_thread_compiles_a_backward_can_train(monkeypatch):
    model, xs = Model(width=5, backend="native"), torch.randn(3, 20, 5, requires_grad=True)
    outputs = [model(xs)[0] for _ in range(2)]
    expected = gradients(Model(python_loop, width=5)(xs)[0], [xs])
    compiling, forked, phases = threading.Event(), threading.Event(), CompiledStep._phases

    def wait_for_the_fork(*arguments):
        if not compiling.is_set():
            compiling.set()
            forked.wait(60)
        return phases(*arguments)

    def train():
        torch.set_num_threads(1)
        assert_same(gradients(outputs[1], [xs]), expected)

    monkeypatch.setattr(CompiledStep, "_phases", wait_for_the_fork)
    child = multiprocessing.get_context("fork").Process(target=train)
    with ThreadPoolExecutor(1) as other:
        in_parent = other.submit(gradients, outputs[0], [xs])
        assert compiling.wait(60)
        child.start()
        forked.set()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert_same(in_parent.result(), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_stops_a_scan_that_would_take_hours():
    def step(h, _):
        return h.sin() + 1, None

    scan(step, torch.zeros(64, 64), steps=10, backend="native")
    timer, start = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)), time.monotonic()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            scan(step, torch.zeros(64, 64), steps=10**10, backend="native")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - start < 30


def test_a_length_beyond_memory_is_an_error():
    with pytest.raises(RuntimeError, match=r"allocate|overflow"):
        scan(lambda h, _: (h, h), torch.zeros(1000), steps=10**12, backend="native")


FIRST_USE = """
import sys, torch, blocksparse
from concurrent.futures import ThreadPoolExecutor

assert not {"torch._dynamo", "blocksparse._scan.native"} & set(sys.modules)

def total(xs):
    return blocksparse.scan(lambda h, x: (h + x, None), xs[0] * 0, xs, backend="native")[0]

xs = torch.ones(20, 3)
"""


@pytest.mark.parametrize(
    "use",
    [
        "totals = list(ThreadPoolExecutor(8).map(total, [xs] * 8))",
        "totals = [torch.compile(total, backend='eager')(xs)]",
        "with torch.device('meta'), torch.inference_mode(): totals = [total(xs)]",
    ],
)
def test_the_engine_loads_at_first_use(use):
    script = f"{FIRST_USE}{use}\nassert all(each.tolist() == [20] * 3 for each in totals)"
    subprocess.run([sys.executable, "-c", script], check=True)
