"""Scan and attention on a CUDA device: against the plain loop, and against flex attention called directly.

`--device cpu --length 256` tries the script without one.
"""

import argparse
import functools
import time

import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._pytree import tree_leaves, tree_map

import scan_workloads
from blocksparse import BlockPattern2d, attention, scan
from harness import check_agreement, race, report


def in_training(function, inputs, cotangent):
    def run():
        out = function()
        results = [out, *torch.autograd.grad(out, inputs, cotangent)]
        if out.is_cuda:
            torch.cuda.synchronize()
        return results

    return run


def compare(label, contenders, inputs, target=None, tolerance=1e-3):
    cotangent = torch.randn_like(contenders["ours"]())
    runs = {name: in_training(function, inputs, cotangent) for name, function in contenders.items()}
    start = time.perf_counter()
    ours = runs["ours"]()
    print(f"{label}: the first backward took {time.perf_counter() - start:.1f} s")
    for name, run in runs.items():
        check_agreement(f"{label}, {name}", ours, run(), tolerance)
    report(label, race(runs), target=target)


def spiking():
    def make_step(_, decay):
        def step(potential, current):
            potential = decay * potential + current
            smooth = torch.sigmoid(4 * (potential - 1))
            spikes = (potential > 1).float() + (smooth - smooth.detach())
            return potential - spikes.detach(), spikes

        return step

    # Eighths add up without rounding for a while, so that no spike depends on the order of a sum.
    currents = torch.randint(0, 5, (1024, 16, 256)) / 8
    return scan_workloads.Workload(make_step, (torch.full((256,), 0.75),), torch.zeros(16, 256), currents)


# With the targets of "parallel", where the step is linear, and of "native".
SCANS = {
    scan_workloads.gated: {"parallel": 20, "native": 30},
    scan_workloads.ssm: {"parallel": 20, "native": 30},
    scan_workloads.crf: {"native": 30},
    spiking: {"native": 30},
    scan_workloads.pendulum: {"native": 30},
    scan_workloads.gru: {"native": None},
    scan_workloads.delta: {"native": None},
}


def recur(make, targets, length, device):
    workload = make()
    weights = [each.to(device).requires_grad_() for each in workload.weights]
    xs = tree_map(lambda x: x[:length].to(device).requires_grad_(), workload.xs)
    step, init = workload.make_step(torch, *weights), tree_map(lambda x: x.to(device), workload.init)

    def run(backend):
        return scan(step, init, xs, backend=backend)[1]

    for backend, target in targets.items():
        contenders = {"ours": functools.partial(run, backend), "loop": functools.partial(run, "torch")}
        compare(f"{make.__name__}, {backend}", contenders, [*tree_leaves(xs), *weights], target)


def attend(block, length, device):
    """Blocks of 64 and 128 take the flex route, and blocks of 32 the block lists."""
    pattern = BlockPattern2d.window(block, 512 // block - 1) | BlockPattern2d.columns(block, [0])
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    inputs = [torch.randn(2, 8, length, 64, device=device, dtype=dtype, requires_grad=True) for _ in "qkv"]
    contenders = {
        "ours": functools.partial(attention, *inputs, pattern, causal=True),
        "masked": functools.partial(sdpa, *inputs, pattern.mask(length, device=device).tril()),
    }
    has_flex = device.type == "cuda" and block % (64 if torch.__version__ >= "2.14" else 128) == 0
    if has_flex:
        mask = pattern.to_block_mask(length, causal=True, device=device)
        contenders["flex"] = functools.partial(torch.compile(flex_attention), *inputs, block_mask=mask)
    compare(f"attention, block {block}", contenders, inputs, 0.9 if has_flex else None, tolerance=2e-2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--length", type=int, default=8192, help="tokens, and twice the most steps of a scan")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device.")
    print("Forward and backward together.")
    for make, targets in SCANS.items():
        recur(make, targets, arguments.length // 2, arguments.device)
    for block in (128, 64, 32):
        attend(block, arguments.length, arguments.device)
