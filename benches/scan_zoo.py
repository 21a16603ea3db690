"""Other people's steps from tests/scan/zoo, unchanged, in training: `python benches/scan_zoo.py [name ...]`."""

import math
import statistics
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

import blocksparse
from harness import check_agreement, race, report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from scan.zoo import MAKERS

STEPS = 200
# The names, and the targets for their geometric mean and for each.
GROUPS = [
    (
        "euler_maruyama gaussian_rssm categorical_rssm particle_filter lstm_with_dropout zoneout sampling_decoder",
        4,
        None,
    ),
    ("complex_lru", None, 20),
    (
        "batch_norm_gru spectral_norm_rnn weight_norm_rnn orthogonal_rnn snntorch_init_hidden hamiltonian_net "
        "extended_kalman torchdiffeq_rk4 torchdiffeq_dopri5 autocast_gru sinkhorn",
        4,
        None,
    ),
    ("beam_search spectral_burgers square_root_filter matrix_exponential lstm_token_by_token", None, 1.2),
]


def python_loop(step, carry, xs):
    leaves, nesting = tree_flatten(xs)
    ys = []
    for x in zip(*(leaf.unbind(0) for leaf in leaves), strict=True):
        carry, y = step(carry, x[0] if nesting.is_leaf() else x)
        ys.append(y)
    return carry, tree_map(lambda *steps: torch.stack(steps), *ys)


def python_while(cond_fn, body_fn, carry):
    while cond_fn(carry):
        carry = body_fn(carry)
    return carry


def training(name, is_ours, steps=STEPS):
    """A call that gives the results and the gradients. Each contender has its own copy of the model."""
    torch.manual_seed(0)
    if name == "sinkhorn":
        return sinkhorn(is_ours)
    model = MAKERS[name][1](steps)
    neurons = [each for part in model.parts if isinstance(part, torch.nn.Module) for each in part.modules()]

    def call():
        for neuron in neurons:
            getattr(neuron, "reset_mem", lambda: None)()
        _, ys = blocksparse.scan(*model[:3], backend="native") if is_ours else python_loop(*model[:3])
        outputs = [leaf for leaf in tree_leaves(ys) if leaf.requires_grad]
        return outputs, torch.autograd.grad(
            sum(leaf.float().square().mean() for leaf in outputs), model.weights(), allow_unused=True
        )

    return call


def sinkhorn(is_ours):
    cost, margin = torch.rand(32, 32, requires_grad=True), torch.full((32,), 1 / 32).log()

    def body(state):
        f = margin - (state[1] - cost / 0.01).logsumexp(1)
        g = margin - (f[:, None] - cost / 0.01).logsumexp(0)
        return f, g, (f - state[0]).abs().max()

    def call():
        arguments = lambda state: state[2] > 1e-3, body, (margin * 0, margin * 0, torch.tensor(1.0))
        f, g, _ = (
            blocksparse.while_loop(*arguments, backend="native") if is_ours else python_while(*arguments)
        )
        plan = (f[:, None] + g - cost / 0.01).exp()
        return [plan[None]], torch.autograd.grad((plan * cost).sum(), cost)

    return call


def compare(name, target, steps=STEPS, in_turn=False):
    calls, firsts = {"ours": training(name, True, steps), "loop": training(name, False, steps)}, []
    for call in calls.values():
        torch.manual_seed(1)
        # In float32 a sample or a spike may fall the other way sooner or later. The tests compare all, in float64.
        firsts.append([leaf[:8].float() for leaf in call()[0]])
    check_agreement(name, *firsts, tolerance=3e-2 if "autocast" in name else 1e-3)
    label = name + f", {steps} steps" * (steps != STEPS) + ", always in turn" * in_turn
    return report(label, race(calls, seconds=math.inf if in_turn else 0.2), target=target)


if __name__ == "__main__":
    for names, mean_target, target in [(" ".join(sys.argv[1:]), None, None)] if sys.argv[1:] else GROUPS:
        mean = statistics.geometric_mean([compare(name, target) for name in names.split()])
        if mean_target:
            print(f"geometric mean: {mean:.1f}x (target {mean_target}x)")
    if not sys.argv[1:]:
        # Once the loop drops out of a race, so short a call finds its caches warm, and takes a third of the time.
        for steps in STEPS, 1000:
            compare("complex_lru", 20, steps, in_turn=True)
