"""The oracle: a Python loop that shares no code with the package."""

import random
from dataclasses import is_dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from blocksparse import FallbackWarning, UnsupportedError, scan

TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}

native = partial(scan, backend="native")


def python_loop(step, init, xs=None, *, dim=0, reverse=False, out_dim=0, steps=None):
    length = steps if steps is not None else tree_leaves(xs)[0].shape[dim]
    carry, ys = init, [None] * length
    for time in reversed(range(length)) if reverse else range(length):
        x = tree_map(lambda leaf, time=time: None if leaf is None else leaf.select(dim, time), xs)
        carry, ys[time] = step(carry, x)
    return carry, tree_map(lambda *leaves: None if leaves[0] is None else torch.stack(leaves, out_dim), *ys)


def tensors(tree):
    leaves = [
        each for leaf in tree_leaves(tree) for each in (vars(leaf).values() if is_dataclass(leaf) else [leaf])
    ]
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def assert_same(actual, expected, tolerance=None):
    """Equal up to rounding, relative to the largest finite value, with NaN and infinity in the same places."""
    for mine, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if mine is None or theirs is None:
            assert all(each is None or not each.any() for each in (mine, theirs))
            continue
        if theirs.is_complex():
            mine, theirs = (torch.view_as_real(each.resolve_conj()) for each in (mine, theirs))
        finite = theirs.detach().double().nan_to_num(0, 0, 0).abs()
        bound = tolerance or TOLERANCES.get(theirs.dtype, 0)
        scale = max(finite.max().item(), 1e-2) if finite.numel() else 1
        torch.testing.assert_close(mine, theirs, rtol=bound, atol=bound * scale, equal_nan=True)


def gradients(result, inputs, used=None, **options):
    """Of a fixed random mix of the outputs that `used` lists by position."""
    outputs = [
        leaf for at, leaf in enumerate(tensors(result)) if leaf.requires_grad and (used is None or at in used)
    ]
    generator = torch.Generator().manual_seed(1)
    cotangents = [
        torch.randn(leaf.shape, generator=generator, dtype=torch.cfloat if leaf.is_complex() else None).to(
            leaf.dtype
        )
        for leaf in outputs
    ]
    if not outputs or not inputs:
        return [None] * len(inputs)
    return torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True, **options)


def assert_equals_loop(
    step,
    init,
    xs=None,
    weights=(),
    *,
    backend="native",
    used=None,
    tolerance=None,
    checkpoint=None,
    **options,
):
    inputs = list(
        {id(leaf): leaf for leaf in tensors((init, xs, tuple(weights))) if leaf.requires_grad}.values()
    )
    expected = python_loop(step, init, xs, **options)
    actual = scan(step, init, xs, backend=backend, checkpoint=checkpoint, **options)
    assert_same(actual, expected, tolerance)
    used = [
        at for at, leaf in enumerate(tensors(expected)) if leaf.requires_grad and (used is None or at in used)
    ]
    assert_same(
        gradients(actual, inputs, used, retain_graph=True), gradients(expected, inputs, used), tolerance
    )
    # A second call finds its program from one recording.
    with torch.no_grad():
        for _ in range(2):
            assert_same(scan(step, init, xs, backend=backend, **options), expected, tolerance)
    return actual


def assert_leaves_the_same(make, run=native, tolerance=None, oracle=python_loop, **options):
    """`make` gives a new `Model` each time. Results, gradients, its state and the generator must end as in the loop."""
    found = []
    for each in (oracle, run):
        torch.manual_seed(0)
        model = make()
        inputs = [leaf for leaf in tensors((model.init, model.xs)) if leaf.requires_grad] + model.weights()
        result = tensors(each(model.step, model.init, model.xs, **options)) + model.state()
        used = found[0][2] if found else [at for at, leaf in enumerate(result) if leaf.requires_grad]
        found.append((result, torch.rand(3), used, gradients(result, inputs, used)))
    (expected, draw, _, wanted), (actual, next_draw, _, got) = found
    assert_same(actual, expected, tolerance)
    assert torch.equal(next_draw, draw)
    assert_same(got, wanted, tolerance)


def seed_everything():
    torch.manual_seed(3)
    random.seed(1)
    np.random.seed(1)


def assert_falls_back(make_step, cause, xs=None):
    """`make_step` gives a step with fresh state. The results must equal the loop's, with one warning."""
    xs = leaf(100, 3) if xs is None else xs
    init = torch.ones(3, dtype=xs.dtype)
    seed_everything()
    expected = python_loop(make_step(), init, xs)
    expected_gradients = gradients(expected, [xs])
    seed_everything()
    with pytest.warns(FallbackWarning, match=cause) as caught:
        actual = scan(make_step(), init, xs)
    assert [each.filename for each in caught if each.category is FallbackWarning] == [__file__]
    assert_same(actual, expected)
    assert_same(gradients(actual, [xs]), expected_gradients)
    with pytest.raises(UnsupportedError, match=cause):
        scan(make_step(), init, xs, backend="native")


def ramp(first, last):
    return torch.linspace(first, last, 100, dtype=torch.float64)[:, None].repeat(1, 3).requires_grad_()


def leaf(*shape, dtype=torch.float64, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).to(dtype).requires_grad_()
