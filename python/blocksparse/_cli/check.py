"""Compare scan, attention and the sparse layer with plain torch on this machine, in values and speed."""

import argparse
import functools
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import BlockPattern2d, __version__, attention, scan
from .._native import runtime
from ..nn import BlockSparseLinear
from .usage import CheckFailed, first_sentence, usable_device

# Of the largest magnitude in a result. Sums in float32 differ by a hundredth of this, by their order alone.
_TOLERANCE = 2e-4
_TIMED_RUNS = 3


class Comparison(NamedTuple):
    ours: Callable[[], Tensor]
    plain: Callable[[], Tensor]
    leaves: Sequence[Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", default="cpu", help="a torch device (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    device = usable_device(arguments.device)
    print("\n".join(_machine(device)), end="\n\n")
    print(f"{'forward and backward, float32':<32}{'error':>8}{'ours':>12}{'plain torch':>13}{'ratio':>8}")
    # On the CPU a fallback must fail the check, since plain torch would agree with itself.
    backend = "native" if device.type == "cpu" else "auto"
    checks = {
        "scan, a gated average": functools.partial(_gated, backend=backend),
        "scan, a GRU": functools.partial(_gru, backend=backend),
        "attention, a window and a sink": functools.partial(_attention, backend=backend),
        "BlockSparseLinear, a band": functools.partial(_linear, backend=backend),
    }
    if device.type == "cuda":
        checks["scan, the CUDA kernel"] = functools.partial(_gated, backend="native")
    failed = []
    for name, make in checks.items():
        torch.manual_seed(0)
        try:
            agrees, outcome = _compare(make(device))
        except Exception as error:
            agrees, outcome = False, f"  FAILED: {type(error).__name__}: {first_sentence(error)}"
        print(f"{name:<32}{outcome}", flush=True)
        failed += [] if agrees else [name]
    if failed:
        raise CheckFailed(f"these do not give plain torch's values: {'; '.join(failed)}")
    print("\nAll values agree.")


def _machine(device: torch.device) -> Iterator[str]:
    yield f"blocksparse {__version__}, torch {torch.__version__}, NumPy {np.__version__}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield f"instruction set: {runtime.instruction_sets()[-1]}"
    yield f"threads: {runtime.threads()}, on {os.cpu_count()} logical cores"
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    yield f"device: {device}{name}"


def _compare(comparison: Comparison) -> tuple[bool, str]:
    cotangent = torch.randn_like(comparison.plain())

    def timed(function: Callable[[], Tensor]) -> tuple[float, list[Tensor]]:
        start = time.perf_counter()
        out = function()
        results = [out.detach(), *torch.autograd.grad(out, comparison.leaves, cotangent)]
        results[-1].flatten()[0].item()  # This waits for the device.
        return time.perf_counter() - start, results

    # The two take turns, so that a busy machine slows both. The first round compiles.
    rounds = [(timed(comparison.ours), timed(comparison.plain)) for _ in range(1 + _TIMED_RUNS)]
    errors = [
        (mine - other).abs().max() / other.abs().max()
        for (_, ours), (_, plain) in rounds
        for mine, other in zip(ours, plain, strict=True)
    ]
    error = float(torch.stack(errors).max())
    ours_ms, plain_ms = (1e3 * min(seconds for seconds, _ in side[1:]) for side in zip(*rounds, strict=True))
    agrees = error <= _TOLERANCE
    times = f"{ours_ms:9.1f} ms{plain_ms:10.1f} ms{plain_ms / ours_ms:7.1f}x"
    return agrees, f"{error:8.0e}{times}  {'ok' if agrees else 'DIFFERS'}"


def _recurrence(
    update: Callable[[Tensor, Tensor], Tensor], init: Tensor, xs: Tensor, weights: list[Tensor], backend: str
) -> Comparison:
    def step(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state = update(state, x)
        return state, state

    def loop() -> Tensor:
        states = [init]
        for x in xs.unbind():
            states.append(update(states[-1], x))
        return torch.stack(states[1:])

    return Comparison(lambda: scan(step, init, xs, backend=backend)[1], loop, [xs.requires_grad_(), *weights])


def _gated(device: torch.device, backend: str) -> Comparison:
    def update(state: Tensor, x: Tensor) -> Tensor:
        return state + torch.sigmoid(x[0]) * (x[1] - state)

    init, xs = torch.zeros(8, 64, device=device), torch.randn(512, 2, 8, 64, device=device)
    return _recurrence(update, init, xs, [], backend)


def _gru(device: torch.device, backend: str) -> Comparison:
    cell = nn.GRUCell(32, 64, device=device)
    init, xs = torch.zeros(8, 64, device=device), torch.randn(256, 8, 32, device=device)
    return _recurrence(lambda state, x: cell(x, state), init, xs, list(cell.parameters()), backend)


def _attention(device: torch.device, backend: str) -> Comparison:
    pattern = BlockPattern2d.window(64, before=3) | BlockPattern2d.columns(64, [0])
    q, k, v = (torch.randn(1, 4, 2048, 64, device=device, requires_grad=True) for _ in range(3))
    visible = pattern.mask(2048, device=device).tril()
    return Comparison(
        lambda: attention(q, k, v, pattern, causal=True, backend=backend),
        lambda: F.scaled_dot_product_attention(q, k, v, visible),
        [q, k, v],
    )


def _linear(device: torch.device, backend: str) -> Comparison:
    size, blocks = 32, 32
    band = BlockPattern2d.window(size, before=1, after=1)
    layer = BlockSparseLinear(size * blocks, size * blocks, band, backend=backend, device=device)
    x = torch.randn(512, size * blocks, device=device, requires_grad=True)

    def dense() -> Tensor:
        tiles = layer.weight.new_zeros(blocks, blocks, size, size).index_put(
            layer.layout.unbind(1), layer.weight
        )
        return F.linear(x, tiles.transpose(1, 2).reshape(size * blocks, -1), layer.bias)

    return Comparison(lambda: layer(x), dense, [x, *layer.parameters()])
