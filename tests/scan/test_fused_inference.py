"""torch's transformer modules have a fused way for inference, which they do not take while a step is recorded."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from blocksparse import FallbackWarning, scan
from blocksparse.nn import Scan

from .compare import assert_equals_loop, assert_same, native, python_loop

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

LAYER = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
ENCODER = nn.TransformerEncoder(LAYER, 2, mask_check=False).eval()
DISTANCE = torch.arange(4.0)[:, None] - torch.arange(4.0)
CAUSAL, WINDOW = DISTANCE < 0, (DISTANCE < 0) | (DISTANCE > 1)
RIGHT_PADDING = torch.arange(4) > torch.tensor([[1], [3]])


def attention(x, **masks):
    return LAYER.self_attn(x, x, x, need_weights=False, **masks)[0]


def biased(x):
    return LAYER(x, src_mask=-DISTANCE.abs())


def altered(**parts):
    layer = deepcopy(LAYER)
    for name, part in parts.items():
        setattr(layer, name, part)
    return layer


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


DIFFERENT = {
    "a hint with no mask": lambda x: LAYER(x, is_causal=True),
    "dropout in training": altered(dropout1=nn.Dropout(0.5)),
    "another activation": altered(activation=nn.functional.silu),
    "an approximate GELU": nn.TransformerEncoderLayer(8, 2, 16, 0, nn.GELU("tanh"), batch_first=True).eval(),
    "a wrapped weight": altered(linear1=Doubled(8, 16)),
    "attention of its own": altered(_sa_block=lambda x, *_, **__: x),
    "a bias": biased,
    "padding in the encoder": lambda x: ENCODER(x, src_key_padding_mask=RIGHT_PADDING),
    "a false hint": lambda x: LAYER(x, src_mask=WINDOW, is_causal=True),
    "a false hint in attention": lambda x: attention(x, attn_mask=WINDOW, is_causal=True),
    "left padding": lambda x: LAYER(x, src_mask=CAUSAL, src_key_padding_mask=RIGHT_PADDING.flip(1)),
    "only padding": lambda x: attention(x, key_padding_mask=RIGHT_PADDING | RIGHT_PADDING.flip(1)),
}

ALIKE = {
    "no dropout": altered(dropout1=nn.Identity()),
    "GELU": nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval(),
    "a true hint": lambda x: ENCODER(x, mask=CAUSAL, is_causal=True),
    "a window": lambda x: LAYER(x, src_mask=WINDOW),
    "a mask for each head": lambda x: attention(
        x, attn_mask=CAUSAL.repeat(4, 1, 1), key_padding_mask=RIGHT_PADDING
    ),
}


def given(function):
    return (
        lambda h, x: (function(h + x),) * 2,
        torch.zeros(2, 4, 8),
        torch.arange(2560.0).view(40, 2, 4, 8).sin(),
    )


@pytest.mark.parametrize("name", DIFFERENT)
@torch.no_grad()
def test_what_it_reads_differently_gives_the_loop(name):
    with pytest.warns(FallbackWarning, match="fused way"):
        assert_same(scan(*given(DIFFERENT[name])), python_loop(*given(DIFFERENT[name])))


@pytest.mark.parametrize("name", ALIKE)
@torch.no_grad()
def test_other_calls_run_natively(name):
    assert_equals_loop(*given(ALIKE[name]), tolerance=1e-3)


def test_nothing_is_fused_with_gradients():
    assert_same(native(*given(biased)), python_loop(*given(biased)), 1e-3)


@torch.no_grad()
def test_the_recorded_step_is_taken_back():
    def run(loop):
        torch.manual_seed(0)
        calls, total = [], torch.zeros(())
        _, ys = loop(*given(lambda x: calls.append(0) or biased(x) + total.add_(torch.rand(()))))
        return ys, total, torch.tensor(len(calls))

    with pytest.warns(FallbackWarning, match="differently .*Pass") as caught:
        assert_same(run(scan), run(python_loop))
    assert "taken back" not in str(caught[0].message)


@torch.no_grad()
def test_a_step_that_cannot_be_taken_back_is_not_repeated_and_is_warned_of():
    counter, lazy, calls = iter(range(40)), nn.LazyLinear(8), torch.zeros(())
    for function in lambda x: biased(x) + next(counter), lambda x: lazy(biased(x)) + calls.add_(1):
        with pytest.warns(FallbackWarning, match="cannot be taken back, so the results differ"):
            scan(*given(function))
    assert next(counter, None) is None and calls == 40


@pytest.mark.parametrize("effect", ["data", "numpy", "backward"])
def test_an_effect_that_is_not_recorded_does_not_happen_twice(effect):
    total = torch.zeros((), requires_grad=effect == "backward")

    def function(x):
        if effect == "data":
            total.data = total.data + 1
        elif effect == "numpy":
            total.numpy()[...] += 1
        else:
            total.clone().backward()
        return torch.no_grad()(biased)(x)

    with pytest.warns(FallbackWarning, match="cannot be taken back"):
        scan(*given(function))
    assert (total.grad if effect == "backward" else total) == 40


def test_checkpoints_in_the_plain_loop_are_warned_of():
    with pytest.warns(FallbackWarning, match="results differ .* fused way"):
        scan(*given(torch.no_grad()(biased)), backend="torch", checkpoint=8)


@torch.no_grad()
def test_a_module_sees_the_fused_way_being_turned_on():
    class Step(nn.Module):
        def forward(self, h, x):
            return (biased(h + x),) * 2

    step, (_, init, xs) = Step(), given(biased)
    module = Scan(step)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert_same(module(init, xs), python_loop(step, init, xs), 1e-3)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    with pytest.warns(FallbackWarning, match="fused way"):
        assert_same(module(init, xs), python_loop(step, init, xs))
