"""The torch operators that `backend="parallel"` and the loop take in training. On a GPU each is a launch."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import scan_workloads
from blocksparse import scan
from harness import check_agreement

STEPS = 4096


def is_operator(event):
    return event is not None and event.name.startswith("aten::")


def count(make):
    workload = make()
    xs = tree_map(lambda x: x[torch.arange(STEPS) % len(x)].requires_grad_(), workload.xs)
    inputs = [leaf.requires_grad_() for leaf in tree_leaves((xs, workload.weights))]
    step = workload.make_step(torch, *workload.weights)

    def train(backend):
        return torch.autograd.grad(scan(step, workload.init, xs, backend=backend)[1].sum(), inputs)

    check_agreement(make.__name__, train("parallel"), train("torch"))
    counts = {}
    for backend in ("parallel", "torch"):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(backend)
        counts[backend] = sum(
            is_operator(each) and not is_operator(each.cpu_parent) for each in profile.events()
        )
    share = counts["parallel"] / counts["torch"]
    verdict = "met" if share < 0.01 else "MISSED"
    print(f"{make.__name__:<8} {counts['parallel']} of {counts['torch']}: {share:.2%} (under 1%: {verdict})")


if __name__ == "__main__":
    torch.manual_seed(0)
    count(scan_workloads.gated)
    count(scan_workloads.ssm)
