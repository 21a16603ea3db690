"""Attention and scan on a CUDA device, beside torch's own options.

`--device cpu --length 256` tries the script without one.
"""

import argparse
import functools

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from blocksparse import BlockPattern2d, attention, scan
from harness import check_agreement, race, report


def compare(label, contenders, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    cotangent = torch.randn_like(contenders["ours"](*inputs))

    def timed(function, train):
        def run():
            with torch.set_grad_enabled(train):
                out = function(*inputs)
            results = torch.autograd.grad(out, inputs, cotangent) if train else [out]
            if out.is_cuda:
                torch.cuda.synchronize()
            return results

        return run

    for kind in ("forward", "train"):
        runs = {name: timed(function, kind == "train") for name, function in contenders.items()}
        for name, run in runs.items():
            check_agreement(f"{label}, {name}", runs["ours"](), run(), tolerance=2e-2)
        report(f"{label} {kind}", race(runs))


def attend(block, length, device):
    """Blocks of 64 and 128 take the flex route, and blocks of 32 the block lists."""
    pattern = BlockPattern2d.window(block, 512 // block - 1) | BlockPattern2d.columns(block, [0])
    ours = functools.partial(attention, pattern=pattern, causal=True)
    contenders = {
        "ours": ours,
        "block-lists": functools.partial(ours, backend="torch"),
        "masked": functools.partial(sdpa, attn_mask=pattern.mask(length, device=device).tril()),
    }
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    compare(
        f"attention, block {block}",
        contenders,
        [torch.randn(2, 8, length, 64, device=device, dtype=dtype) for _ in "qkv"],
    )


def recur(length, device):
    def step(h, x):
        h = x[0] * h + x[1]
        return h, h

    def loop(a, x):
        h, states = torch.zeros_like(x[0]), []
        for pair in zip(a, x, strict=True):
            h, state = step(h, pair)
            states.append(state)
        return torch.stack(states)

    contenders = {"ours": lambda a, x: scan(step, torch.zeros_like(x[0]), (a, x))[1], "loop": loop}
    compare("scan, gated", contenders, [torch.rand(length, 8, 256, device=device) for _ in "ax"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--length", type=int, default=8192)
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
    else:
        for block in (128, 64, 32):
            attend(block, arguments.length, arguments.device)
        recur(arguments.length // 8, arguments.device)
