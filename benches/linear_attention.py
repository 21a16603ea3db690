"""`linear_attention` beside the quadratic form of the same sums, and beside its own plain torch."""

import torch

from blocksparse import BlockPattern2d, attention, linear_attention
from harness import check_agreement, race, report


def contest(label, heads, length, depth, width, target=None):
    inputs = [torch.randn(1, heads, length, size, requires_grad=True) for size in (depth, depth, width)]
    cotangent = torch.randn(1, heads, length, width)
    forms = {
        "ours": lambda: linear_attention(*inputs, causal=True, backend="native")[0],
        "attention": lambda: attention(*inputs, BlockPattern2d.dense(64), causal=True, normalize="none"),
        "chunks in torch": lambda: linear_attention(*inputs, causal=True, backend="torch")[0],
    }
    forward = {name: torch.no_grad()(form) for name, form in forms.items()}
    training = {
        name: lambda f=form: torch.autograd.grad(f(), inputs, cotangent) for name, form in forms.items()
    }
    check_agreement(label, [forward["ours"]()], [forward["attention"]()])
    for kind, contenders in (("forward", forward), ("training", training)):
        times = race(contenders, least=1)
        for peer in list(forms)[1:]:
            row = {name: times[name] for name in ("ours", peer)}
            report(f"{label}, {kind}", row, target=target if peer == "attention" else None)


if __name__ == "__main__":
    contest("4 x 8192, 1024 x 128", 4, 8192, 1024, 128, target=6)
    contest("8 x 4096, 64 x 64", 8, 4096, 64, 64)
