"""Attention beside torch's options: the targets, then other shapes, decoding, and growth with the length.

Name sections to run only those. `--plot FILE` draws time against density.
"""

import argparse
import functools
import os
import pickle
import random
import subprocess
import sys

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from blocksparse import BlockPattern2d as Pattern
from blocksparse import attention
from harness import check_agreement, race, report

LENGTH = 4096


def window_and_first(block, tokens=512):
    return Pattern.window(block, tokens // block - 1) | Pattern.columns(block, [0])


def scattered(block, share, length=LENGTH):
    """The diagonal, and a share of the tiles below it."""
    rng, rows = random.Random(0), range(length // block)
    return Pattern.from_pairs(
        block, [(r, c) for r in rows for c in range(r + 1) if r == c or rng.random() < share]
    )


def gathering(pattern, mask, attend=sdpa):
    """A call of `attend` for each block row, on that row's keys."""
    block, rows = pattern.block_size, []
    for start in range(0, mask.shape[2], block):
        visible = mask[0, 0, start : start + block]
        keys = visible.any(0).nonzero()[:, 0]
        rows.append((keys, visible[:, keys]))

    def run(q, k, v):
        # Whole blocks from `split`, since the gradient of an indexed tensor is as large as the tensor.
        ks, vs, outs = k.split(block, 2), v.split(block, 2), []
        for queries, (_, visible), columns in zip(q.split(block, 2), rows, blocks, strict=True):
            keys, values = (
                torch.cat([parts[c] for c in columns], 2)[:, :, : visible.shape[1]] for parts in (ks, vs)
            )
            outs.append(attend(queries, keys, values, attn_mask=visible))
        return torch.cat(outs, 2)

    blocks = [(keys // block).unique().tolist() for keys, _ in rows]
    return run


def flexing(pattern, length):
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=pattern.to_block_mask(length, causal=True))


@functools.cache
def mm_gflops():
    a = torch.randn(2048, 2048)
    return 2 * 2048**3 / race({"mm": lambda: a @ a}, seconds=0.4)["mm"] / 1e6


def compare(label, contenders, inputs, *, pairs, targets=(None, None), seconds=0.5, train=True, agree=True):
    """Race forward and in training. `pairs` counts the visible (query, key) pairs of all heads."""
    inputs = [x.requires_grad_() for x in inputs]
    cotangent = torch.randn_like(contenders["ours"](*inputs))
    plain = [x.detach() for x in inputs]
    forwards = {name: lambda f=f: [f(*plain)] for name, f in contenders.items()}
    trains = {
        name: lambda f=f: torch.autograd.grad(f(*inputs), inputs, cotangent)
        for name, f in contenders.items()
        if name != "flex"  # It has no backward on the CPU.
    }
    width, v_width = inputs[0].shape[3], inputs[-1].shape[3]
    kinds = [("forward", forwards, width + v_width), ("train", trains, 4 * width + 3 * v_width)]
    times = {}
    for (kind, runs, multiply_adds), target in zip(kinds[: 1 + train], targets, strict=False):
        ours = runs["ours"]()
        for name, run in runs.items() if agree else ():
            check_agreement(f"{label}, {name}", ours, run(), 1e-3 if cotangent.itemsize > 2 else 3e-2)
        times[kind] = race(runs, seconds=seconds, most=300)
        report(f"{label} {kind}", times[kind], target=target)
        gflops = 2 * pairs * multiply_adds / times[kind]["ours"] / 1e6
        print(f"{'':<28} {gflops:7.0f} useful GFLOP/s, {gflops / mm_gflops():.0%} of torch.mm's")
    return times


def causal(label, pattern, peers, shape=(1, 8, LENGTH, 64), **options):
    mask = pattern.mask(shape[2]).tril()
    makers = {
        "sdpa": lambda: functools.partial(sdpa, is_causal=True),
        "masked": lambda: functools.partial(sdpa, attn_mask=mask),
        "gather": lambda: gathering(pattern, mask),
        "flex": lambda: flexing(pattern, shape[2]),
    }
    contenders = {"ours": functools.partial(attention, pattern=pattern, causal=True, backend="native")}
    contenders |= {name: makers[name]() for name in peers.split()}
    inputs = [torch.randn(shape) for _ in "qkv"]
    return compare(label, contenders, inputs, pairs=int(mask.sum()) * shape[0] * shape[1], **options)


def dense():
    causal("dense causal", Pattern.dense(64), "sdpa flex", targets=(1.0, 1.0))


def window():
    causal("8 blocks and block 0", window_and_first(64), "gather flex masked", targets=(1.7, 1.5))


def sparse():
    causal("diagonal and 12%", scattered(64, 0.12), "gather flex masked", targets=(1.7, 1.5))


def small_blocks():
    """Our own rate of useful work at block 16, as a share of that at block 64."""
    inputs = [torch.randn(1, 8, LENGTH, 64, requires_grad=True) for _ in "qkv"]
    cotangent, patterns = torch.randn_like(inputs[0]), {block: scattered(block, 0.12) for block in (16, 64)}
    pairs = {block: int(pattern.mask(LENGTH).tril().sum()) for block, pattern in patterns.items()}

    def run(pattern, train):
        with torch.set_grad_enabled(train):
            out = attention(*inputs, pattern, causal=True)
        return torch.autograd.grad(out, inputs, cotangent) if train else out

    for kind in ("forward", "train"):
        times = race({block: functools.partial(run, p, kind == "train") for block, p in patterns.items()})
        share = pairs[16] / times[16] / (pairs[64] / times[64])
        verdict = "met" if share >= 0.65 else "MISSED"
        print(f"{'block 16, 12% ' + kind:<28} {share:7.0%} of the rate at block 64 (target 65%: {verdict})")


def shapes():
    causal("block 16, window", window_and_first(16), "gather")
    causal("block 16, 12%", scattered(16, 0.12), "gather")
    causal("block 4, 12%, T 1024", scattered(4, 0.12, 1024), "masked", (1, 8, 1024, 64))
    causal("width 128", window_and_first(64), "gather", (1, 8, LENGTH, 128))
    causal("width 16", window_and_first(64), "gather", (1, 8, LENGTH, 16))
    causal("one head", window_and_first(64), "gather", (1, 1, LENGTH, 64))
    causal("T 128, batch 16, dense", Pattern.dense(32), "sdpa", (16, 4, 128, 32))


def packed():
    ids = torch.arange(16).repeat_interleave(torch.tensor([100, 412] * 8))[None]
    mask = (ids[:, None, :, None] == ids[:, None, None]).tril()

    def each_document(q, k, v):
        documents = zip(*(x.split([100, 412] * 8, 2) for x in (q, k, v)), strict=True)
        return torch.cat([sdpa(*document, is_causal=True) for document in documents], 2)

    ours = functools.partial(attention, pattern=Pattern.dense(64), causal=True, document_ids=ids)
    inputs = [torch.randn(1, 8, LENGTH, 64) for _ in "qkv"]
    compare(
        "16 packed documents",
        {"ours": ours, "per-document": each_document},
        inputs,
        pairs=8 * int(mask.sum()),
    )


def wide():
    pattern = window_and_first(64, 256)
    mask = pattern.mask(1024).tril(-1)
    options = {"causal": "strict", "normalize": "none", "scale": 1.0}
    gather = gathering(pattern, mask, lambda q, k, v, attn_mask: (q @ k.mT * attn_mask) @ v)
    contenders = {
        "ours": lambda q, v: attention(q, q, v, pattern, **options),
        "gather": lambda q, v: gather(q, q, v),
        "masked": lambda q, v: (q @ q.mT * mask) @ v,
    }
    inputs = [torch.randn(1, 4, 1024, 2048), torch.randn(1, 1, 1024, 256)]
    compare("no softmax, width 2048", contenders, inputs, pairs=4 * int(mask.sum()))


def decoding():
    def step(label, pattern, heads=8, kv_heads=8, keys=LENGTH, width=64, dtype=torch.float32, target=None):
        slots = pattern.mask(keys)[0, 0, -1].nonzero()[:, 0]
        peer = functools.partial(sdpa, enable_gqa=heads != kv_heads)
        contenders = {"ours": functools.partial(attention, pattern=pattern, causal=True, q_offset=keys - 1)}
        if len(slots) == keys:
            contenders["sdpa"] = peer
        else:
            contenders["gather"] = lambda q, k, v: peer(q, k.index_select(2, slots), v.index_select(2, slots))
        sizes = (heads, 1), (kv_heads, keys), (kv_heads, keys)
        inputs = [torch.randn(1, *size, width, dtype=dtype) for size in sizes]
        compare(
            f"decode, {label}", contenders, inputs, pairs=heads * len(slots), targets=[target], train=False
        )

    step("dense", Pattern.dense(64), target=1)
    step("window", window_and_first(64))
    step("256 keys", Pattern.dense(64), keys=256, target=0.8)
    step("32/8 heads", Pattern.dense(64), heads=32, width=128)
    step("bfloat16", Pattern.dense(64), dtype=torch.bfloat16)


def growth():
    check_growth(window_and_first(64), most_time=12)


def check_growth(pattern, most_time):
    def train(length):
        inputs = [torch.randn(1, 8, length, 64, requires_grad=True) for _ in "qkv"]
        cotangent = torch.randn_like(inputs[0])
        return lambda: torch.autograd.grad(attention(*inputs, pattern, causal=True), inputs, cotangent)

    def peak_megabytes(length):
        command = [sys.executable, "-c", PEAK_MEMORY, str(length)]
        return (
            int(subprocess.run(command, input=pickle.dumps(pattern), check=True, capture_output=True).stdout)
            / 1024
        )

    times = race({length: train(length) for length in (LENGTH, 10 * LENGTH)})
    figures = {"time": [times[LENGTH], times[10 * LENGTH]]}
    if os.path.exists("/proc/self/status"):
        figures["memory"] = [peak_megabytes(length) for length in times]
    for name, (short, long) in figures.items():
        most = most_time if name == "time" else 12
        verdict = "" if most is None else f" (at most {most}x: {'met' if long <= most * short else 'MISSED'})"
        print(f"10x the length, training:    {long / short:7.2f}x the {name}{verdict}")


PEAK_MEMORY = """
import pickle, sys, torch, blocksparse as bs
pattern = pickle.load(sys.stdin.buffer)
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
def train(length):
    q, k, v = inputs = [torch.randn(1, 8, length, 64, requires_grad=True) for _ in "qkv"]
    torch.autograd.grad(bs.attention(q, k, v, pattern, causal=True).sum(), inputs)
train(256)
before = peak()
train(int(sys.argv[1]))
print(peak() - before)
"""


def plot(path, length=2048):
    from matplotlib.figure import Figure

    patterns = [scattered(64, share, length) for share in (0, 0.12, 0.3, 0.6, 1)]
    densities = [100 * pattern.density(length // 64) for pattern in patterns]
    peers, shape = "gather flex masked", (1, 8, length, 64)
    rows = [
        causal(f"{x:.0f}% of tiles", p, peers, shape, seconds=0.1)
        for x, p in zip(densities, patterns, strict=True)
    ]
    unmasked = causal("dense causal", Pattern.dense(64), "sdpa", shape, seconds=0.1)
    names = {
        "ours": "blocksparse",
        "gather": "SDPA on gathered keys",
        "masked": "SDPA with a mask",
        "flex": "compiled flex attention",
    }
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    for axes, kind, title in zip(
        figure.subplots(1, 2), rows[0], ("Forward", "Forward and backward"), strict=True
    ):
        for name in filter(rows[0][kind].__contains__, names):
            axes.plot(densities, [row[kind][name] for row in rows], "o-", label=names[name])
        axes.axhline(unmasked[kind]["sdpa"], color="grey", linestyle=":", label="SDPA, dense causal")
        axes.set(title=title, xlabel="active tiles, % of the square", ylabel="ms", xlim=0, ylim=0)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)


def run_sections(functions, description, plot=None):
    sections = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    if plot:
        parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no section is called {unknown.pop()}")
    torch.manual_seed(0)
    if plot and arguments.plot:
        plot(arguments.plot)
    else:
        for section in arguments.sections or sections:
            sections[section]()


if __name__ == "__main__":
    run_sections([dense, window, sparse, small_blocks, shapes, packed, wide, decoding, growth], __doc__, plot)
