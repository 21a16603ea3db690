"""The CUDA engine against the plain loop: emulated, and on a GPU where there is one.

The emulated tests take a sample of the tables, since each program needs g++. BLOCKSPARSE_ALL=1 takes all.
"""

import functools
import itertools
import os
import re
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

from blocksparse import UnsupportedError, explain, scan, while_loop
from blocksparse._scan import native
from blocksparse._scan.backends import engines, timeline
from blocksparse._scan.backends.cuda import Cuda, driver
from blocksparse._scan.backends.cuda.kernels import plan_of

from . import random_steps
from . import test_conformance as table
from .compare import assert_equals_loop, assert_same, gradients, leaf, python_loop, tensors
from .emulator import emulated_driver

# Each engine gets a name of its own, so that it shares no kernel with an earlier test's driver.
_numbers = itertools.count()
TAKES_ALL = bool(os.environ.get("BLOCKSPARSE_ALL"))


class ByWayOfGpu(Cuda):
    """Lets the tables, whose tensors are on the CPU, run on a real device."""

    def execute(self, program, launch):
        inputs, outputs = ([x.to(self.device) for x in each] for each in (launch.inputs, launch.outputs))
        moved = launch._replace(inputs=inputs, outputs=outputs)
        ran = super().execute(program, moved)
        for target, result in zip(launch.outputs, moved.outputs, strict=True):
            target.copy_(result)
        return ran


@pytest.fixture
def emulator(monkeypatch):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the emulator needs Linux and g++")
    native.self_check()
    monkeypatch.setattr(engines, "CPU", Cuda(torch.device("cpu")))
    engines.CPU.name = f"emulated {next(_numbers)}"
    with emulated_driver() as emulator:
        yield emulator


@pytest.fixture
def gpu(monkeypatch):
    native.self_check()
    monkeypatch.setattr(engines, "CPU", ByWayOfGpu(torch.device("cuda", 0)))


def cases(items, every=1):
    """All of them on a GPU, and one in `every` emulated."""
    items = list(items)
    real = [pytest.param("gpu", item, marks=pytest.mark.gpu) for item in items]
    return pytest.mark.parametrize(
        ("where", "case"), [*(("emulator", item) for item in items[:: 1 if TAKES_ALL else every]), *real]
    )


def unless_declined(test, *arguments):
    try:
        test(*arguments)
    except UnsupportedError as error:
        if "the CUDA kernel" not in str(error):
            raise
        pytest.skip(str(error))


@cases(table.ROWS, every=12)
def test_operator(where, case, request):
    request.getfixturevalue(where)
    for dtype in [torch.float32, torch.float64][: 2 if TAKES_ALL or where == "gpu" else 1]:
        unless_declined(table.test_operator, case, dtype)


@cases(table.LAYERS, every=5)
def test_layer(where, case, request):
    request.getfixturevalue(where)
    unless_declined(table.test_layer, case, torch.float32)


@cases(table.ELEMENTWISE | table.REDUCTIONS, every=25)
def test_nan_and_infinity(where, case, request):
    request.getfixturevalue(where)
    unless_declined(table.test_nan_and_infinity_travel_as_in_torch, case, torch.float32)


@cases(range(120), every=40)
def test_random_step(where, case, request):
    request.getfixturevalue(where)
    unless_declined(random_steps.check, case)


@cases([torch.float16, torch.bfloat16])
def test_16_bit_floats_round_as_in_torch(where, case, request):
    request.getfixturevalue(where)
    halves = torch.arange(-(2**15), 2**15, 37).short().view(case).float()
    xs = torch.stack([halves * (1 + nudge * torch.finfo(case).eps) for nudge in (0.25, 0.5, 0.75, 1.5)])
    xs[0, :3] = torch.tensor([65519.9, 65520, -1e-8])
    ys = scan(lambda c, x: (c, x.to(case).float()), torch.zeros(()), xs, backend="native")[1]
    torch.testing.assert_close(ys, xs.to(case).float(), rtol=0, atol=0, equal_nan=True)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, excess):
        context.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(context, gradient):
        return gradient / (1 + 5 * context.saved_tensors[0].abs()) ** 2


def workload(name, new, length, rows, width):
    """The steps of the benchmarks and a spiking layer. Each gives its step, init, xs and weights."""
    inner = max(width // 16, 3)
    w, u, a = new(width // 2, 3 * width, scale=0.1), new(width, 3 * width, scale=0.1), new(width, inner)
    transitions, gravity = new(2 * inner, 2 * inner), new()

    def gru(h, x):
        (xr, xz, xn), (hr, hz, hn) = (x @ w).chunk(3, 1), (h @ u).chunk(3, 1)
        return (torch.lerp(torch.tanh(xn + (xr + hr).sigmoid() * hn), h, (xz + hz).sigmoid()),) * 2

    def ssm(h, x):
        h = torch.exp(-(x[0][:, :, None] * a).abs()) * h + (x[0] * x[1])[:, :, None] * x[2][:, None]
        return h, (h * x[3][:, None]).sum(-1)

    def delta(state, x):
        q, k, v = x[0], F.normalize(x[1], dim=1), x[2]
        state = state + k[:, :, None] * (0.5 * (v[:, None] - k[:, None] @ state))
        return state, (q[:, None] @ state)[:, 0]

    def pendulum(state, push):
        speed = state[1] + 0.01 * (push - gravity * state[0].sin() - 0.5 * state[1])
        return (state[0] + 0.01 * speed, speed), state[0]

    def spiking(potential, x):
        potential = 0.9 * potential + x @ w[:, :width]
        spikes = Spike.apply(potential - 1)
        return potential - spikes.detach(), spikes

    def xs(*sizes):
        return [new(length, rows, size) for size in sizes]

    side = width // 4
    return {
        "gated": (lambda h, x: (x[0].sigmoid() * h + x[1],) * 2, new(rows, width), xs(width, width), []),
        "gru": (gru, new(rows, width), xs(width // 2)[0], [w, u]),
        "ssm": (ssm, new(rows, width, inner), xs(width, width, inner, inner), [a]),
        "crf": (
            lambda alpha, x: ((alpha[:, :, None] + transitions).logsumexp(1) + x,) * 2,
            new(rows, 2 * inner),
            xs(2 * inner)[0],
            [transitions],
        ),
        "delta": (delta, new(rows, side, side), xs(side, side, side), []),
        "pendulum": (pendulum, (new(rows), new(rows)), new(length, rows), [gravity]),
        "spiking": (spiking, new(rows, width), xs(width // 2)[0], [w]),
    }[name]


WORKLOADS = ["gated", "gru", "ssm", "crf", "delta", "pendulum", "spiking"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name, emulator):
    step, init, xs, weights = workload(name, leaf, 4, 2, 256 if TAKES_ALL else 32)
    inputs, ours, loop = (
        tensors((init, xs, weights)),
        scan(step, init, xs, backend="native"),
        python_loop(step, init, xs),
    )
    assert_same((ours, gradients(ours, inputs)), (loop, gradients(loop, inputs)))


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_take_one_kernel_each_way_that_compiles_without_spills(name, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    native.self_check()
    texts, execute = set(), engines.CPU.execute
    monkeypatch.setattr(
        engines.CPU, "execute", lambda program, launch: texts.add(program.text) or execute(program, launch)
    )
    step, init, xs, weights = workload(
        name, functools.partial(leaf, dtype=torch.float32), 3, 16, 128 if name == "gru" else 256
    )
    gradients(scan(step, init, xs, backend="native"), tensors((init, xs, weights)))
    assert len(texts) >= 2
    for text, (capability, shared_kib) in itertools.product(texts, {(8, 0): 163, (9, 0): 227}.items()):
        source = plan_of(text, shared_kib << 10)["source"]
        binary = driver.compile_for(source, capability)
        assert source.count("i64 direction") == 1 and binary.cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes spill", binary.log)) == {"0"}


@pytest.mark.parametrize("name", ["gru", "ssm", "pendulum"])
def test_stretches_replays_and_values_that_overflow_shared_memory(name, emulator, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_BYTES", 4_000)
    emulator.shared_bytes = 256
    step, init, xs, weights = workload(name, leaf, 11, 2, 16)
    assert_equals_loop(step, init, xs, weights, reverse=True, out_dim=-1, checkpoint=3)
    assert_equals_loop(step, init, xs, weights, used=[0], checkpoint=5)


@pytest.fixture
def sanitized(emulator):
    emulator.sanitizers = "thread", "address"
    return emulator


@pytest.mark.parametrize("name", WORKLOADS if TAKES_ALL else ["gru", "ssm"])
def test_the_sanitizers_find_nothing(name, sanitized):
    step, init, xs, weights = workload(name, leaf, 5, 2, 32)
    gradients(scan(step, init, xs, backend="native", checkpoint=2), tensors((init, xs, weights)))
    assert sanitized.sources and sanitized.complaints == []


def test_the_thread_sanitizer_sees_missing_barriers(sanitized):
    sanitized.sanitizers, sanitized.edit = ["thread"], lambda source: source.replace("__syncthreads();", "")
    with torch.no_grad():
        scan(*workload("gru", leaf, 3, 1, 32)[:3], backend="native")
    assert "data race" in sanitized.complaints[0]


def test_faults_give_torchs_errors_and_the_rest_is_declined_by_name(emulator):
    rows = torch.randn(9, 3)
    with pytest.raises(IndexError):
        scan(lambda h, x: (h + F.embedding(x, rows), h), rows[0], torch.arange(20), backend="native")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        scan(lambda h, x: (h + 7 // x, h), torch.tensor(0), torch.arange(-9, 9), backend="native")
    with pytest.raises(UnsupportedError, match="CUDA kernel has no Cholesky"):
        scan(lambda h, x: (torch.linalg.cholesky(h @ h.T), h), torch.eye(3), rows, backend="native")
    with pytest.raises(UnsupportedError, match=r"CUDA kernel has no aten.*fft"):
        scan(
            lambda h, x: (torch.fft.fft(h, 300).real[..., : h.shape[-1]], h), rows[0], rows, backend="native"
        )
    with pytest.raises(UnsupportedError, match="cannot end a loop early"):
        while_loop(lambda h: h < 100, lambda h: h + 1, torch.zeros(()), backend="native")
    assert "one kernel for the loop" in str(explain(lambda h, x: (h + x, h), rows[0], rows, backend="native"))


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(driver.Declined, match="needs the package cuda-bindings"):
        driver.compile_for("", (9, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "auto"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_tensors_on_the_device_and_a_stream_of_their_own(name, backend):
    def new(*shape, scale=1.0):
        return leaf(*shape, scale=scale).detach().cuda().requires_grad_()

    with torch.cuda.stream(torch.cuda.Stream()):
        assert_equals_loop(*workload(name, new, 300, 4, 256), backend=backend)
