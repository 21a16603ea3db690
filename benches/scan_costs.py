"""What scan costs besides its steady speed: the first call, a short call, peak memory, and growth with length.

Each memory figure comes from a process of its own, and needs Linux.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

import blocksparse
import scan_workloads
from harness import race
from scan_speed import python_loop

WORKLOADS = scan_workloads.WIDE | {"pendulum": scan_workloads.pendulum}


def training(name, run, share=1.0):
    """One training call of a workload, on `share` of its length."""
    workload = WORKLOADS[name]()
    xs = tree_map(lambda leaf: leaf[: round(share * len(leaf))].clone(), workload.xs)
    inputs = [leaf.requires_grad_() for leaf in tree_leaves((workload.weights, workload.init, xs))]
    step = workload.make_step(torch, *workload.weights)
    return lambda: torch.autograd.grad(run(step, workload.init, xs)[1].sum(), inputs)


def checkpointed(step, init, xs):
    return blocksparse.scan(step, init, xs, checkpoint=64, backend="native")


def native(step, init, xs):
    return blocksparse.scan(step, init, xs, backend="native")


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def first_call(name, run, share=1.0):
    """The peak memory in MB that the first call adds to a process, and its ms beyond those of the second."""
    training(name, python_loop, 0.002)()
    call = training(name, run, share)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = megabytes("VmRSS"), time.perf_counter()
    call()
    middle, peak = time.perf_counter(), megabytes("VmHWM") - before
    if run is native:
        call()
    return peak, 1e3 * ((middle - start) - (time.perf_counter() - middle))


def alone(*args):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_call, *args).result()


def main():
    print(
        "training      first call   peak MB: ours  checkpoint=64   loop   ten times the length: time  memory"
    )
    for name in WORKLOADS:
        (ours, extra), (lean, _), (loop, _) = (
            alone(name, run) for run in (native, checkpointed, python_loop)
        )
        times = race({"short": training(name, native, 0.1), "long": training(name, native)}, seconds=0.3)
        growth = times["long"] / times["short"], ours / alone(name, native, 0.1)[0]
        print(
            f"{name:<12} {extra:+8.0f} ms {ours:15.0f} {lean:14.0f} {loop:6.0f} {growth[0]:27.1f}x {growth[1]:6.1f}x"
        )
    short = race({run.__name__: training("pendulum", run, 16e-5) for run in (native, python_loop)})
    print(
        f"16 steps of the pendulum, training: ours {short['native']:.1f} ms, loop {short['python_loop']:.1f} ms"
    )


if __name__ == "__main__":
    main()
