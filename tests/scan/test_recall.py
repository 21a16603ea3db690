"""A step whose code shows all that it can read is not run again. Every change must still be seen."""

import enum
import gc
import math
import os
import sys
import types
import weakref
from collections import namedtuple
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from blocksparse import FallbackWarning, Loop, scan, while_loop
from blocksparse._scan.capture.probe import Probe
from blocksparse.nn import Scan

from .compare import assert_equals_loop, assert_same, gradients, leaf, native, python_loop

INIT, XS = torch.ones(2, 3), torch.linspace(-1, 1, 120).reshape(20, 2, 3)
RATE = 0.5


@pytest.fixture
def recordings(monkeypatch):
    """A list that grows with each recorded step."""
    native(lambda h, x: (h + x, h), INIT, XS)
    made, watch = [], Probe.watch
    monkeypatch.setattr(Probe, "watch", lambda *arguments: made.append(1) or watch(*arguments))
    return made


def through(function):
    return lambda h, x: (torch.tanh(0.5 * h + function(x)),) * 2


def test_a_new_closure_over_new_tensors_is_not_run(recordings):
    for length in 20, 20, 7, 31:
        rate, cell, xs = leaf(3), nn.GRUCell(3, 3).double(), leaf(2, length, 3)

        def step(h, x, rate=rate, cell=cell):
            h = cell(F.gelu(x * rate.exp()), h)
            return h, {"y": h.sum(-1), "nothing": None}

        init, known = torch.zeros(2, 3, dtype=torch.float64), len(recordings)
        assert_equals_loop(step, init, xs, [rate, *cell.parameters()], dim=1, reverse=length == 7)
        assert length == 20 or len(recordings) == known


class Pair(NamedTuple):
    fast: torch.Tensor
    slow: torch.Tensor


class Model(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Sequential(nn.LayerNorm(3), nn.Dropout(0.3))])
        self.bias, self.log = nn.Parameter(torch.randn(3)), open  # The step never looks at `log`.
        self.register_buffer("scale", torch.rand(3))

    @property
    def root(self):
        return math.sqrt(self.gain)

    def forward(self, state, x):
        for layer in self.layers:
            x = layer(x)
        fast = torch.tanh(state.fast + x * self.scale + self.bias) / self.root
        return Pair(fast, 0.9 * state.slow + fast), fast


@pytest.mark.parametrize("options", [{}, {"checkpoint": 4}, {"lengths": torch.tensor([20, 5])}], ids=str)
def test_a_module_of_the_users_is_not_run(recordings, options):
    counts = []
    for model in Model(), Model():
        found = []
        for backend in "torch", "native":
            torch.manual_seed(0)
            result = scan(model, Pair(INIT, INIT), XS, backend=backend, **options)
            found.append((result, gradients(result, list(model.parameters())), torch.rand(2)))
        assert_same(*found[::-1])
        counts.append(len(recordings))
    assert counts[0] == counts[1]


def a_closure(_):
    rate = 0.5

    def change():
        nonlocal rate
        rate = 0.25

    return lambda x: x * rate, change


def a_global(patch):
    return lambda x: x * RATE, lambda: patch.setitem(globals(), "RATE", 2.0)


def the_sign_of_a_zero(_):
    zero = [0.0]
    return lambda x: x * math.copysign(1, zero[0]), lambda: zero.__setitem__(0, -0.0)


def the_type_of_a_number(_):
    number = [1]
    return lambda x: x if isinstance(number[0], int) else -x, lambda: number.__setitem__(0, 1.0)


def a_default(_):
    def function(x, rate=0.5, *, shift=0.0):
        return x * rate + shift

    return function, lambda: function.__kwdefaults__.update(shift=1.0)


def an_attribute_of_a_function(_):
    def function(x):
        return x * function.rate

    function.rate = 1.0
    return function, lambda: setattr(function, "rate", 2.0)


def an_attribute_of_a_tensor(_):
    weight = torch.rand(3)
    weight.rate = 1.0
    return lambda x: x * weight * weight.rate, lambda: setattr(weight, "rate", 2.0)


def new_code(_):
    def function(x):
        return x + 1

    return function, lambda: setattr(function, "__code__", (lambda x: x - 1).__code__)


def a_keyword_of_a_partial(_):
    function = partial(F.leaky_relu, negative_slope=0.1)
    return function, lambda: function.keywords.update(negative_slope=0.7)


def the_order_of_a_dictionary(_):
    steps = {"a": torch.sin, "b": torch.exp}

    def function(x):
        for each in steps.values():
            x = each(x)
        return x

    return function, lambda: steps.update(a=steps.pop("a"))


def which_tensors_are_one(_):
    weights = [torch.rand(3)] * 2
    return lambda x: x * weights[0] + weights[1], lambda: weights.__setitem__(1, torch.rand(3))


def the_shape_of_an_unused_tensor(_):
    table = torch.zeros(4)
    return lambda x: x / len(table), lambda: table.resize_(2)


def a_class_attribute(_):
    class Base:
        rate = 1.0

    class Settings(Base):
        pass

    settings = Settings()
    return lambda x: x * settings.rate, lambda: setattr(Base, "rate", 2.0)


def an_operator_of_an_object(_):
    class Scale:
        def __mul__(self, x):
            return self.rate * x

    scale = Scale()
    scale.rate = 1.0
    return lambda x: scale * x, lambda: setattr(scale, "rate", 2.0)


def an_attribute_of_a_python_module(_):
    settings = types.ModuleType("settings")
    settings.rate = 1.0
    return lambda x: x * settings.rate, lambda: setattr(settings, "rate", 2.0)


def a_field_of_a_named_tuple(_):
    box = types.SimpleNamespace(pair=namedtuple("Rates", "up down")(1.0, 2.0))
    return lambda x: x * box.pair.down, lambda: setattr(box, "pair", box.pair._replace(down=3.0))


def evaluation_mode(_):
    layer = nn.Sequential(nn.Dropout(1.0))
    return layer, layer.eval


def a_setting_of_a_layer(_):
    layer = nn.LeakyReLU()
    return layer, lambda: setattr(layer, "negative_slope", 0.8)


def a_new_hook(_):
    layer = nn.Linear(3, 3)
    return layer, lambda: layer.register_forward_hook(lambda _, __, y: -y)


def a_forward_of_the_instance(_):
    layer = nn.Linear(3, 3)
    return layer, lambda: setattr(layer, "forward", torch.cos)


def a_parametrization(_):
    layer = nn.Linear(3, 3)
    return layer, lambda: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())


def a_patched_function(patch):
    return lambda x: torch.sin(x), lambda: patch.setattr(torch, "sin", torch.cos)


def a_patch_beneath_a_layer(patch):
    return nn.Linear(3, 3), lambda: patch.setattr(F, "linear", lambda x, *_: -x)


def a_patch_beneath_an_operator(patch):
    return lambda x: 2**x, lambda: patch.setattr(torch, "pow", torch.mul)


def a_patch_beneath_a_method(patch):
    return lambda x: x.norm(), lambda: patch.setattr(torch, "norm", lambda x, *_, **__: x.sum())


def a_patched_layer(patch):
    return nn.Linear(3, 3), lambda: patch.setattr(nn.Linear, "forward", lambda _, x: -x)


def a_patched_method(patch):
    return lambda x: x.sin(), lambda: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos)


def a_shadowed_builtin(patch):
    return lambda x: abs(x), lambda: patch.setitem(globals(), "abs", torch.neg)


def a_setting_in_the_environment(patch):
    patch.setenv("SCAN_RATE", "1")
    return lambda x: x * float(os.environ["SCAN_RATE"]), lambda: patch.setenv("SCAN_RATE", "2")


def a_value_that_is_read(_):
    rate = torch.tensor(1.0)
    return lambda x: x * float(rate), lambda: rate.data.fill_(2.0)


def a_branch_on_a_tensor(_):
    flag = torch.tensor(True)
    return lambda x: x if flag else -x, lambda: flag.data.fill_(False)


def a_gradient(_):
    weight = torch.ones(3, requires_grad=True)
    return lambda x: x if weight.grad is None else -x, lambda: weight.sum().backward()


def a_version(_):
    counter = torch.zeros(1)
    return lambda x: x * counter._version, lambda: counter.add_(0)


def a_flag_of_torch(patch):
    patch.setattr(torch.backends.cudnn, "benchmark", False)
    change = partial(patch.setattr, torch.backends.cudnn, "benchmark", True)
    return lambda x: x * torch.backends.cudnn.benchmark, change


def the_seed(_):
    torch.manual_seed(1)
    return lambda x: x * torch.initial_seed(), lambda: torch.manual_seed(2)


def an_attribute_by_a_made_name(_):
    box = Model()
    return lambda x: x * getattr(box, "GAIN".lower()), lambda: setattr(box, "gain", 2.0)


def an_attribute_through_the_dictionary(_):
    box = Model()
    box.rate = 1.0
    return lambda x: x * box.__dict__["rate"], lambda: setattr(box, "rate", 2.0)


def all_parameters(_):
    box = Model()
    return lambda x: x * len(list(box.parameters())), lambda: setattr(box, "more", nn.Linear(1, 1))


def an_import(patch):
    patch.setitem(sys.modules, "scan_settings", types.SimpleNamespace(rate=1.0))

    def function(x):
        import scan_settings

        return x * scan_settings.rate

    return function, lambda: setattr(sys.modules["scan_settings"], "rate", 2.0)


def an_array(_):
    rates = np.ones(3)
    return lambda x: x * float(rates[0]), lambda: rates.fill(2)


def a_memo(_):
    rates = [1.0]
    rate = lru_cache(lambda: rates[0])
    return lambda x: x * rate(), lambda: (rates.insert(0, 2.0), rate.cache_clear())


def a_comparison_of_dataclasses(_):
    @dataclass
    class Settings:
        rate: float

    ours, theirs = Settings(1.0), Settings(1.0)
    return lambda x: x if ours == theirs else -x, lambda: setattr(ours, "rate", 2.0)


def a_member_of_an_enum(_):
    kinds = enum.Enum("kinds", "up down")
    chosen = [kinds.up]
    return lambda x: x if chosen[0] is kinds.up else -x, lambda: chosen.insert(0, kinds.down)


def the_text_of_a_module(_):
    box = Model()
    return lambda x: x * len(f"{box}"), lambda: setattr(box, "more", nn.Linear(1, 1))


def a_method_that_a_layer_calls(_):
    class Scaled(nn.Conv1d):
        def _conv_forward(self, x, *_):
            return x * self.rate

    layer = Scaled(2, 2, 1)
    layer.rate = 1.0
    return layer, lambda: setattr(layer, "rate", 2.0)


def the_state_of_an_earlier_patch(patch):
    rates = [1.0]
    patch.setattr(F, "linear", lambda x, *_: x * rates[0])
    return nn.Linear(3, 3), lambda: rates.insert(0, 2.0)


def the_state_of_a_mock(patch):
    patch.setattr(F, "linear", mock.Mock(return_value=torch.ones(3)))
    return nn.Linear(3, 3), lambda: setattr(F.linear, "return_value", torch.zeros(3))


def data_on_a_class_of_torch(patch):
    patch.setattr(nn.Linear, "rates", [1.0], raising=False)
    layer = nn.Linear(3, 3)
    return lambda x: x * layer.rates[0], lambda: nn.Linear.rates.insert(0, 2.0)


def a_method_added_to_all_modules(patch):
    rates, layer = [1.0], nn.Linear(3, 3)
    patch.setattr(nn.Module, "scaled", lambda module, x: module(x) * rates[0], raising=False)
    return lambda x: layer.scaled(x), lambda: rates.insert(0, 2.0)


def data_on_all_parameters(patch):
    patch.setattr(nn.Parameter, "rate", 1.0, raising=False)
    weight = nn.Parameter(torch.rand(3))
    return lambda x: x * weight * weight.rate, lambda: patch.setattr(nn.Parameter, "rate", 2.0)


def the_keys_of_an_object(_):
    class Options:
        def keys(self):
            return self.chosen

        def __getitem__(self, _):
            return 0.5

    options = Options()
    options.chosen = ["min"]
    return lambda x: x.clamp(**options), lambda: setattr(options, "chosen", ["max"])


def an_item_of_a_class(_):
    class Registry:
        rate = 1.0

        def __class_getitem__(cls, _):
            return cls.rate

    return lambda x: x * Registry["rate"], lambda: setattr(Registry, "rate", 2.0)


def the_offset_of_a_view(_):
    whole = torch.rand(8)
    part = [whole[:6]]
    return (
        lambda x: x * part[0].as_strided((3,), (1,), 2) + part[0][0],
        lambda: part.insert(0, whole[2:]) or part.pop(),
    )


def the_axes_of_a_product(_):
    weight, axes = torch.rand(3, 3), torch.tensor([[1], [0]])
    return lambda x: torch.tensordot(x, weight, axes), lambda: axes.data[1].fill_(1)


LISTED = [
    *(data_on_a_class_of_torch, data_on_all_parameters, the_keys_of_an_object, a_method_added_to_all_modules),
    *(a_closure, a_global, the_sign_of_a_zero, the_type_of_a_number, a_default, an_attribute_of_a_function),
    *(an_attribute_of_a_tensor, new_code, a_keyword_of_a_partial, the_order_of_a_dictionary),
    *(which_tensors_are_one, the_shape_of_an_unused_tensor, a_class_attribute, an_operator_of_an_object),
    *(an_attribute_of_a_python_module, a_field_of_a_named_tuple, evaluation_mode, a_setting_of_a_layer),
    *(a_new_hook, a_forward_of_the_instance, a_parametrization, a_patched_function, a_patch_beneath_a_layer),
    *(a_patched_layer, a_patched_method, a_shadowed_builtin),
    *(a_patch_beneath_an_operator, a_patch_beneath_a_method),
]
UNLISTED = [
    *(an_item_of_a_class, the_offset_of_a_view, the_axes_of_a_product),
    *(a_setting_in_the_environment, a_value_that_is_read, a_branch_on_a_tensor, a_gradient, a_version),
    *(a_flag_of_torch, the_seed, an_attribute_by_a_made_name, an_attribute_through_the_dictionary),
    *(all_parameters, an_import, an_array, a_memo, a_comparison_of_dataclasses, a_member_of_an_enum),
    *(the_text_of_a_module, a_method_that_a_layer_calls, the_state_of_an_earlier_patch, the_state_of_a_mock),
]


@pytest.mark.parametrize("case", LISTED + UNLISTED, ids=lambda case: case.__name__)
def test_a_change_is_seen(case, recordings, monkeypatch):
    function, change = case(monkeypatch)
    step = through(function)
    for _ in range(3):
        known, before = len(recordings), native(step, INIT, XS)
    assert (len(recordings) == known) == (case in LISTED)
    change()
    expected = python_loop(step, INIT, XS)
    assert not torch.allclose(before[1], expected[1])
    for _ in range(3):
        assert_same(native(step, INIT, XS), expected)


def loop_of(first, second, arguments, include_eos):
    loop = Loop()
    loop.input("x"), loop.prev("h", initial=INIT)
    loop.layer("a", first, "x")
    loop.layer("h", second, *arguments)
    if include_eos is not None:
        loop.end(loop.layer("done", lambda x: x[:, 0] > 0, "x"), include_eos=include_eos)
    return loop


@pytest.mark.parametrize("lengths", [None, [20, 5]])
def test_each_graph_of_a_loop_gets_its_own_program(recordings, lengths):
    def mix(a, h):
        return torch.tanh(a - 0.5 * h)

    for first in torch.sin, lambda x: x * RATE:
        for arguments in ("a", "prev:h"), ("prev:h", "a"):
            for include_eos in None, True, False:
                call = partial(loop_of(first, mix, arguments, include_eos), {"x": XS}, lengths=lengths)
                for stack in "h", ["a", "h"], ["h", "a"]:
                    for _ in range(3):
                        known, found = len(recordings), call(stack=stack, backend="native")
                        assert_same(found, call(stack=stack, backend="torch"))
                    assert len(recordings) == known


@pytest.mark.parametrize("by_row", [False, True])
def test_a_while_loop_is_not_run(recordings, by_row):
    counts = []
    for limit in 5.0, 5.0, 9.0:
        rate = (1.1 + torch.rand(2)).requires_grad_()

        def goes_on(state, limit=limit):
            return state["x"] < limit if by_row else state["x"].sum() < limit

        run = partial(while_loop, goes_on, lambda state, rate=rate: {"x": state["x"] * rate})
        init = {"x": 0.5 + torch.rand(2)}
        found = [run(init, backend=backend) for backend in ("native", "torch")]
        assert_same(*[(each, gradients(each, [rate])) for each in found])
        counts.append(len(recordings))
    assert counts[0] == counts[1] < counts[2]


class Scaling(TorchFunctionMode):
    rate = 1.0

    def __torch_function__(self, func, _, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * self.rate if func is torch.sin else func(*args, **kwargs or {})


def test_the_state_of_a_function_mode_is_seen():
    step = through(torch.sin)
    with Scaling() as mode:
        for mode.rate in 1.0, 1.0, 1.0, 2.0:
            assert_same(native(step, INIT, XS), python_loop(step, INIT, XS))


def test_a_global_hook_is_seen():
    step = through(nn.Tanh())
    native(step, INIT, XS)
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: -y):
        assert_same(native(step, INIT, XS), python_loop(step, INIT, XS))


def test_each_setting_gets_its_own_program():
    weight = torch.rand(3, 3)

    def step(h, x):
        return (h + (x @ weight).float() + torch.full((), 1 / 3).float() * torch.rand_like(x),) * 2

    transposed = XS.transpose(1, 2).contiguous().transpose(1, 2)
    for _ in range(2):
        for setting in torch.enable_grad, torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu"):
            for xs in XS, transposed:
                weight.requires_grad_(not weight.requires_grad)
                found = []
                for run in native, python_loop:
                    torch.manual_seed(0)
                    with setting():
                        found.append(run(step, INIT, xs))
                assert_same(*found, tolerance=1e-2)
                assert found[0][1].requires_grad == found[1][1].requires_grad


def test_the_choice_of_attention_kernels_is_seen():
    keys, xs = leaf(1, 1, 4, 3), XS.double()
    step = through(lambda x: F.scaled_dot_product_attention(x[None, None], keys, keys)[0, 0])

    def second_derivative(run):
        (slope,) = gradients(run(step, INIT.double(), xs), [keys], create_graph=True)
        return gradients(slope, [keys])

    native(step, INIT.double(), xs)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(second_derivative(native), second_derivative(python_loop))


def test_deterministic_mode_is_seen():
    step = through(lambda x: x.put(torch.tensor([0]), torch.ones(1)))
    native(step, INIT, XS)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            native(step, INIT, XS)
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_keys_of_y_are_this_calls_objects():
    for layer in nn.Tanh(), nn.Tanh():
        assert layer in native(lambda h, x, layer=layer: (h + x, {layer: layer(h)}), INIT, XS)[1]


def test_a_method_of_all_modules_is_not_skipped():
    layer = nn.Linear(3, 3)
    step = through(lambda x: layer.zero_grad() or layer(x))
    native(step, INIT, XS)[1].sum().backward()
    with pytest.warns(FallbackWarning, match="grad"):
        scan(step, INIT, XS.repeat(300, 1, 1))
    assert layer.weight.grad is None


def test_a_change_just_before_the_recording_is_not_kept_for_the_state_before(monkeypatch):
    layer, start = nn.Dropout(1.0), Probe.__init__
    step = through(lambda x: layer(x) * 0.123)
    native(through(torch.sin), INIT, XS)
    with monkeypatch.context() as patch:
        patch.setattr(Probe, "__init__", lambda *arguments: layer.eval() and start(*arguments))
        native(step, INIT, XS)
    layer.train()
    assert_same(native(step, INIT, XS), python_loop(step, INIT, XS))


def test_a_proxy_of_an_object_that_is_gone_is_no_obstacle():
    model = Model().eval()
    vars(model)["owner"] = weakref.proxy(Model())
    vars(model.layers[0])["owner"] = model.owner
    gc.collect()
    for run in partial(native, model), Scan(model, backend="native"):
        assert_same(run(Pair(INIT, INIT), XS), python_loop(model, Pair(INIT, INIT), XS))


def test_bad_data_in_the_first_slice_raises_torchs_error():
    table, indices = torch.rand(5, 3), torch.zeros(100, 2, dtype=torch.int64)
    step = through(lambda x: table[x])
    for _ in range(2):
        native(step, INIT, indices)
    indices[0] = 5
    with pytest.raises(IndexError, match="out of bounds"):
        native(step, INIT, indices)


def test_nothing_of_a_step_is_kept_alive():
    model = Model()
    for _ in range(3):
        native(model, Pair(INIT, INIT), XS)
    watched = [weakref.ref(each) for each in (model, model.bias, model.layers[0], model.layers[0].weight)]
    del model
    gc.collect()
    assert [each() for each in watched] == [None] * 4
