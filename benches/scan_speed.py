"""scan beside its peers: `python benches/scan_speed.py [peers] [tiny] [cells] [fields] [rnn]`, or all of them."""

import statistics
import sys

import torch
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

import blocksparse
import scan_fields
import scan_workloads
from harness import check_agreement, race, report


def ours(step, init, xs):
    return blocksparse.scan(step, init, xs, backend="native")


def python_loop(step, init, xs):
    leaves, nesting = tree_flatten(xs)
    is_bare, carry, ys = isinstance(xs, torch.Tensor), init, []
    for x in zip(*(leaf.unbind(0) for leaf in leaves), strict=True):
        carry, y = step(carry, x[0] if is_bare else x if isinstance(xs, tuple) else nesting.unflatten(x))
        ys.append(y)
    return carry, torch.stack(ys)


def torch_operator(step, init, xs):
    def unaliased(carry, x):
        carry, y = step(carry, x)
        return carry, y.clone()

    return torch_scan(unaliased, init, xs)


def torch_calls(run, step, init, xs, inputs, cotangent):
    """The forward call and the training call of one torch contender. Each returns a list of tensors."""

    def forward():
        with torch.no_grad():
            return [run(step, init, xs)[1]]

    return forward, lambda: torch.autograd.grad(run(step, init, xs)[1], inputs, cotangent)


def jax_calls(workload, cotangent):
    import jax

    class Functions:
        exp, sin, tanh, sigmoid, logsumexp = (
            jax.numpy.exp,
            jax.numpy.sin,
            jax.numpy.tanh,
            jax.nn.sigmoid,
            jax.nn.logsumexp,
        )

    def run(weights, init, xs):
        return jax.lax.scan(workload.make_step(Functions, *weights), init, xs)[1]

    *inputs, cotangent = tree_map(
        lambda leaf: jax.numpy.asarray(leaf.detach().numpy()), (*workload[1:], cotangent)
    )
    forward = jax.jit(lambda *inputs: [run(*inputs)])

    @jax.jit
    def train(cotangent, *inputs):
        ys, backward = jax.vjp(run, *inputs)
        return ys, jax.tree.leaves(backward(cotangent))

    return lambda: jax.block_until_ready(forward(*inputs)), lambda: jax.block_until_ready(
        train(cotangent, *inputs)
    )[1]


def compare(label, calls, targets=(None, None)):
    """Checks that the contenders agree, times them, and returns the times forward and in training."""
    found = []
    for mode, name in enumerate(["forward", "train"]):
        contenders = {peer: pair[mode] for peer, pair in calls.items()}
        expected = contenders["ours"]()
        for peer in list(contenders)[1:]:
            try:
                theirs = [
                    each if isinstance(each, torch.Tensor) else torch.from_dlpack(each)
                    for each in contenders[peer]()
                ]
            except Exception as error:
                if not peer.startswith("torch"):
                    raise
                print(f"{label} {name}: {peer} fails with {type(error).__name__}")
                del contenders[peer]
            else:
                check_agreement(f"{label} {name}, {peer}", expected, theirs, tolerance=5e-3)
        times = race(contenders, seconds=0.5, least=1 if label == "pendulum" else 3)
        found.append((report(f"{label} {name}", times, target=targets[mode]), times))
    return found


def against_peers(name, make, targets):
    workload = make()
    inputs = [leaf.requires_grad_() for leaf in tree_leaves(tuple(workload[1:]))]
    step = workload.make_step(torch, *workload.weights)
    cotangent = torch.randn_like(ours(step, workload.init, workload.xs)[1])
    torch.compiler.reset()
    runs = {"ours": ours, "loop": python_loop, "torch scan": torch_operator}
    runs["torch compiled"] = torch.compile(torch_operator, fullgraph=True)
    calls = {
        peer: torch_calls(run, step, workload.init, workload.xs, inputs, cotangent)
        for peer, run in runs.items()
    }
    return compare(name, calls | {"jax": jax_calls(workload, cotangent)}, targets)


def peers():
    rows = [against_peers(name, make, (2, 3)) for name, make in scan_workloads.WIDE.items()]
    for mode, (name, target) in enumerate([("forward", 3), ("train", 7)]):
        print(
            f"geometric mean, {name}: {statistics.geometric_mean(row[mode][0] for row in rows):.2f}x (target {target}x)"
        )


def tiny():
    for name, (_, times) in zip(
        ["forward", "train"], against_peers("pendulum", scan_workloads.pendulum, (1, 1)), strict=True
    ):
        report(
            f"pendulum {name}, torch only",
            {peer: taken for peer, taken in times.items() if peer != "jax"},
            target=100,
        )


def calls_of(run, step, init, xs, weights):
    inputs = weights + [leaf.requires_grad_() for leaf in tree_leaves(xs) if leaf.is_floating_point()]

    def result(*args):
        # Where the outputs are indices, the loss is on the last state.
        carry, ys = run(*args)
        return None, ys if ys.is_floating_point() else carry

    torch.manual_seed(1)
    return torch_calls(result, step, init, xs, inputs, torch.randn_like(result(step, init, xs)[1]))


def against_loop(makers):
    ratios = []
    for make in makers:
        torch.manual_seed(0)
        problem = make()
        calls = {"ours": calls_of(ours, *problem), "loop": calls_of(python_loop, *problem)}
        ratios.append(compare(make.__name__, calls, (3, 3))[1][0])
    return statistics.geometric_mean(ratios)


def cells():
    against_loop(scan_fields.CELLS)


def fields():
    print(f"geometric mean, train: {against_loop(scan_fields.FIELDS):.1f}x (target 10x)")


def rnn():
    sparse, dense = (
        calls_of(ours, *scan_fields.wide_rnn()),
        calls_of(python_loop, *scan_fields.wide_rnn(sparse=False)),
    )
    check_agreement("wide RNN", [sparse[0]()[0], sparse[1]()[-1]], [dense[0]()[0], dense[1]()[-1]])
    for mode, (name, target) in enumerate([("forward", None), ("train", 4)]):
        report(f"wide RNN {name}", race({"ours": sparse[mode], "dense loop": dense[mode]}), target=target)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, tiny, cells, fields, rnn)}
    for chosen in sys.argv[1:] or parts:
        torch.manual_seed(0)
        parts[chosen]()
