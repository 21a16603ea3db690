"""Timing shared by the benchmarks: contenders take turns, so that a noisy machine slows them alike."""

import statistics
import time

import torch


def race(contenders, *, seconds=1.0, least=3, most=30):
    """The median time in ms of each named callable, warm, over interleaved rounds.

    A contender drops out once it has run `least` times and for `seconds`, so a slow one costs little.
    """
    for run in contenders.values():
        run()
    times = {name: [] for name in contenders}
    for _ in range(most):
        for name, run in contenders.items():
            if len(times[name]) < least or sum(times[name]) < seconds:
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(taken) for name, taken in times.items()}


def check_agreement(label, ours, theirs, tolerance=1e-3):
    """Stop unless two sequences of tensors agree, relative to the largest magnitude in each."""
    for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        other = torch.as_tensor(other).detach()
        error = float((mine.detach() - other).abs().max() / other.abs().max().clamp(min=1e-30))
        if not error <= tolerance:
            raise SystemExit(f"{label}: result {index} is off by {error:.2g} of its largest value")


def report(label, times, *, ours="ours", target=None):
    """Print one row of times, and return how many times faster `ours` is than the fastest peer."""
    peers = {name: taken for name, taken in times.items() if name != ours}
    fastest = min(peers, key=peers.get)
    ratio = peers[fastest] / times[ours]
    verdict = "" if target is None else f" (target {target}x: {'met' if ratio >= target else 'MISSED'})"
    columns = "  ".join(f"{name} {taken:.4g}" for name, taken in times.items())
    print(f"{label:<28} {ratio:7.2f}x {fastest}{verdict} | ms: {columns}", flush=True)
    return ratio
