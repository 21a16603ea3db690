"""`nn.Scan` records once, and still sees every change."""

import copy
import io
import os
import pickle
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from blocksparse import FallbackWarning, Loop
from blocksparse._scan import torch_private
from blocksparse._scan.capture.recording import Recording
from blocksparse.nn import Scan

from .compare import assert_same, gradients, leaf, native, python_loop, tensors

SHIFT = 0.0
OFFSET = torch.zeros(3, dtype=torch.float64)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.rate, self.activation = nn.Linear(3, 3).double(), 0.5, torch.tanh
        self.config = SimpleNamespace(gains=[1.0])
        self.register_buffer("scale", torch.ones(3, dtype=torch.float64))

    def forward(self, h, x, context=0.0):
        u = self.layer(h) * self.rate * self.config.gains[0] + x * self.scale + context + SHIFT + OFFSET
        u = u * getattr(getattr(self.layer, "weight", None), "gain", 1.0)
        h = self.activation(F.dropout(u, 0.5, self.training))
        return h, {"h": h, "nothing": None}


@pytest.fixture
def recordings(monkeypatch):
    made, make = [], Recording.__init__
    monkeypatch.setattr(Recording, "__init__", lambda *args, **options: made.append(make(*args, **options)))
    return made


def check(layer, run=None, length=9, rows=2, args=(), init=leaf):
    init, xs, found = init(rows, 3), leaf(length, rows, 3), []
    inputs = [
        each for each in (init, xs, *args, *layer.parameters()) if getattr(each, "requires_grad", False)
    ]
    for each in (
        layer if run is None else run,
        lambda init, xs, *args: python_loop(lambda h, x: layer.step(h, x, *args), init, xs),
    ):
        torch.manual_seed(1)
        result = each(init, xs, *args)
        found.append([result, gradients(result, inputs) if torch.is_grad_enabled() else None])
    assert_same(*found)


@pytest.mark.parametrize("init", [leaf, lambda *_: torch.zeros(2, 3).double()])
def test_new_lengths_weights_and_arguments_need_no_recording(recordings, init):
    layer = Scan(Cell(), backend="native")
    check(layer, args=[layer.step.layer.bias], init=init)
    recordings.clear()
    for length in (1, 2, 50):
        layer.step.layer.weight.data.mul_(0.5)
        layer.step.scale += 1
        check(layer, length=length, args=[leaf(3)], init=init)
    assert not recordings


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "a number": lambda step: setattr(step, "rate", 0.25),
    "a function": lambda step: setattr(step, "activation", torch.sin),
    "deep inside": lambda step: step.config.gains.__setitem__(0, 2.0),
    "a parameter": lambda step: setattr(step.layer, "weight", nn.Parameter(leaf(3, 3))),
    "a buffer": lambda step: setattr(step, "scale", leaf(3).detach()),
    "a module": lambda step: setattr(step, "layer", nn.Identity()),
    "strides": lambda step: setattr(step.layer.weight, "data", leaf(3, 3).detach().T),
    "training": lambda step: step.train(not step.training),
    "requires_grad": lambda step: step.layer.bias.requires_grad_(),
    "a hook": lambda step: step.layer.register_forward_hook(lambda _, inputs, output: output * 2),
    "a class": lambda step: setattr(step.layer, "__class__", Negated),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_modules_is_seen(name):
    layer = Scan(Cell(), backend="native")
    layer.step.layer.bias.requires_grad_(False)
    check(layer)
    CHANGES[name](layer.step)
    check(layer)


def test_an_attribute_of_a_parameter_is_seen():
    layer = Scan(Cell(), backend="native")
    check(layer)
    layer.step.layer.weight.gain = 2.0
    check(layer)


class Reading(nn.Module):
    def __init__(self, source, read):
        super().__init__()
        self.source, self.read = source, read

    def forward(self, h, x):
        return torch.tanh(h + x * self.read(self.source)), None


class Setting:
    value = 1.0


def by_shape():
    table = torch.zeros(2)
    return table, len, lambda: setattr(table, "data", torch.zeros(5))


def by_flag():
    table = torch.zeros(2)
    return table, lambda table: 1 + table.requires_grad, table.requires_grad_


def by_grad():
    table = leaf(3)
    return table, lambda table: 1 + (table.grad is None), lambda: table.sum().backward()


def by_class():
    setting, other = Setting(), type("Other", (), {"value": 2.0})
    return setting, lambda setting: setting.value, lambda: setattr(setting, "__class__", other)


def by_code():
    def read(_):
        return 1.0

    return None, read, lambda: setattr(read, "__code__", (lambda _: 2.0).__code__)


def by_holder(wrap, read):
    setting = Setting()
    return wrap(setting), read, lambda: setattr(setting, "value", 2.0)


def by_view():
    array = np.ones(1)
    return np.broadcast_to(array, 3), lambda view: float(view[0]), lambda: array.fill(2)


@pytest.mark.parametrize(
    "make",
    [
        *(by_shape, by_flag, by_grad, by_class, by_code, by_view),
        partial(by_holder, weakref.proxy, lambda proxy: proxy.value),
        partial(by_holder, lambda setting: MappingProxyType({0: setting}), lambda view: view[0].value),
        partial(by_holder, lambda setting: {0: setting}.values(), lambda view: next(iter(view)).value),
        partial(by_holder, lambda setting: np.array([setting]), lambda array: array[0].value),
    ],
)
def test_a_change_that_assigns_to_none_of_the_modules_is_seen(make):
    source, read, change = make()
    layer = Scan(Reading(source, read), backend="native")
    check(layer)
    change()
    check(layer)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_scripted_module_within_the_step():
    layer = Scan(
        Reading(torch.jit._script.script(nn.Dropout()), lambda module: module(OFFSET + 1)), backend="native"
    )
    check(layer)
    check(layer.eval())


def test_a_step_with_more_attributes_than_can_be_watched_is_recorded_at_each_call():
    layer = Scan(Cell(), backend="native")
    layer.step.data = [[[each] for each in range(500)] for _ in range(50)]
    layer.step.activation = nn.Sequential(nn.Sequential(nn.Sequential(nn.LeakyReLU(0.1))))
    check(layer)
    layer.step.activation[0][0][0].negative_slope = 0.5
    check(layer)


def test_a_loop_keeps_the_recordings_of_torchs_own_layers_only(recordings, monkeypatch):
    def looped(function):
        loop = Loop()
        loop.layer("h", function, loop.input("x"), loop.prev("h", initial=torch.zeros(2, 3)))
        return lambda backend="native": loop({"x": torch.ones(20, 2, 3)}, last="h", backend=backend).last["h"]

    own, other = looped(nn.GRUCell(3, 3)), looped(lambda x, h: h + x * float(os.getenv("GAIN", "1")))
    own(), other()
    recordings.clear()
    assert_same(own(), own("torch"))
    assert not recordings
    monkeypatch.setenv("GAIN", "2")
    assert (other() == 40).all()


def test_shapes_modes_and_numbers_among_the_arguments_are_seen():
    layer = Scan(Cell(), backend="native")
    for _ in range(2):
        check(layer, rows=5, args=[1.0])
        check(layer, args=[2.0])
        with torch.no_grad():
            check(layer, args=[2.0])


def test_autocast_is_seen_and_its_casts_are_not_kept():
    class Product(nn.Linear):
        def forward(self, h, _):
            return super().forward(h).float(), None

    layer, init = Scan(Product(3, 3), backend="native"), torch.ones(3)
    for enabled in (True, True, False, True):
        layer.step.weight.data.mul_(1.1)
        with torch.autocast("cpu", enabled=enabled), torch.no_grad():
            assert_same(
                layer(init, steps=5)[0], python_loop(layer.step, init, steps=5)[0], 2e-2 if enabled else None
            )


def test_reset_reads_globals_again(monkeypatch):
    layer = Scan(Cell(), backend="native")
    check(layer)
    monkeypatch.setitem(globals(), "SHIFT", 1.0)
    layer.reset()
    check(layer)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.level = nn.BatchNorm1d(3).double(), None
        self.register_buffer("gain", torch.tensor(0.5))

    def forward(self, h, x):
        self.level = x if self.level is None else self.level * self.gain.item() + self.norm(x)
        return self.level if h is None else h + self.level, self.level


@pytest.mark.parametrize("length", [1, 4])
def test_a_stream_keeps_its_state_between_calls(recordings, length):
    layer = Scan(Stream(), backend="native")
    twin, carries = copy.deepcopy(layer.step), [None, None]
    for call in range(10):
        xs = leaf(length, 4, 3)
        if call == 8:
            assert not recordings
            layer.step.gain.fill_(0.25), twin.gain.fill_(0.25)
        carries, ys = zip(layer(carries[0], xs), python_loop(twin, carries[1], xs), strict=True)
        states = [[each.level, *each.buffers()] for each in (layer.step, twin)]
        assert_same(
            *([y, state, gradients(y, [xs], retain_graph=True)] for y, state in zip(ys, states, strict=True))
        )
        if call < 4:
            recordings.clear()


def test_lengths_may_be_new_at_each_call(recordings):
    layer, plain = (
        Scan(Cell().eval(), reverse=True, backend="native"),
        Scan(Cell(), reverse=True, backend="torch"),
    )
    plain.step = layer.step
    for lengths in ([9, 3], [0, 5], [1, 1]):
        recordings.clear()
        arguments = leaf(2, 3), leaf(9, 2, 3)
        assert_same(*(each(*arguments, lengths=torch.tensor(lengths)) for each in (layer, plain)))
    assert not recordings


def test_python_state_runs_as_the_loop():
    class Counting(nn.Module):
        calls = 0

        def forward(self, h, x):
            self.calls += 1
            return h + x, None

    layer = Scan(Counting())
    with pytest.warns(FallbackWarning, match=r"`step\.calls`"):
        for _ in range(2):
            layer(torch.zeros(()), torch.ones(5))
    assert layer.step.calls == 10


def test_copies_and_pickles_have_their_own_weights():
    layer = Scan(Cell(), backend="native")
    size = len(pickle.dumps(layer))
    check(layer)
    assert len(pickle.dumps(layer)) == size
    assert list(layer.state_dict()) == ["step.scale", "step.layer.weight", "step.layer.bias"]
    torch.save(layer, file := io.BytesIO())
    for other in copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        other.step.layer.weight.data.zero_()
        check(other)


def test_a_function_is_not_a_step():
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        Scan(lambda h, x: (h, x))


def compiled(layer, backend="aot_eager", **options):
    if torch.__version__ < "2.12":
        pytest.skip("the layer is one operator from torch 2.12 on")
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend=backend, **options)


def test_it_is_one_operator_for_any_length():
    graphs, layer = [], Scan(Cell())
    run = compiled(layer, lambda graph, _: graphs.append(graph) or graph)
    for length in (5, 9, 40, 100):
        check(layer, run, length, args=[leaf(3)])
    targets = [str(node.target) for node in graphs[-1].graph.nodes if node.op.startswith("call")]
    assert len(graphs) <= 2
    assert [each for each in targets if "blocksparse" in each or "tanh" in each] == ["blocksparse.scan"]


@pytest.mark.parametrize("name", CHANGES)
def test_a_compiled_layer_sees_changes_too(name):
    layer = Scan(Cell(), checkpoint=4)
    layer.step.layer.bias.requires_grad_(False)
    run = compiled(layer)
    check(layer, run)
    CHANGES[name](layer.step)
    check(layer, run)


@dataclass(slots=True)
class Gain:
    value: float

    def __call__(self, x):
        return x * self.value


class Amplified(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.gain, self.owners = Gain(0.5), [self]

    def forward(self, h, x):
        return self.gain(h).tanh() + x + self.shift, None


@pytest.mark.parametrize(("name", "value"), [("shift", 1.0), ("gain", Gain(2.0))])
def test_a_compiled_layer_sees_slots_and_hidden_class_attributes(name, value):
    layer = Scan(Amplified())
    run = compiled(layer)
    check(layer, run)
    setattr(layer.step, name, value)
    check(layer, run)


@pytest.mark.parametrize(("value", "cause"), [(np.exp(-1), "NumPy"), (nn.GRU(3, 3), "allow_rnn")])
def test_what_dynamo_cannot_watch_is_named(value, cause):
    layer = Scan(Amplified())
    layer.step.other = value
    with pytest.raises(Exception, match=cause):
        check(layer, compiled(layer))


@dataclass
class Pair:
    h: torch.Tensor
    wave: torch.Tensor


class Paired(nn.Linear):
    def forward(self, pair, x):
        pair = pair or Pair(x, x * 1j)
        return Pair(super().forward(pair.h + x).tanh(), 0.5j * pair.wave + pair.h), (pair.wave, 1)


def test_compiled_with_a_dataclass_that_the_first_step_makes():
    layer, xs = Scan(Paired(3, 3).double()), leaf(9, 2, 3)
    results = compiled(layer)(None, xs), layer(None, xs)
    assert_same(*([tensors(each), gradients(each, [xs, *layer.parameters()])] for each in results))


def test_inductor_with_lengths_and_two_layers():
    first, second = Scan(Cell().eval(), out_dim=1), Scan(Cell().eval(), dim=1, reverse=True)

    def model(xs, lengths):
        return second(xs[0] * 0, first(xs[0], xs, lengths=lengths)[1]["h"])[1]["h"].sin()

    run = compiled(model, "inductor", dynamic=True)
    for length in (7, 12):
        xs, lengths = leaf(length, 2, 3), torch.tensor([length, 3])
        assert_same(
            *([ys, gradients(ys, [xs, *first.parameters()])] for ys in (run(xs, lengths), model(xs, lengths)))
        )


def test_a_step_with_state_breaks_the_graph_and_stays_right():
    layer, xs = Scan(Stream()), leaf(6, 4, 3)
    with pytest.raises(Exception, match="changes its attributes or buffers"):
        compiled(layer)(xs[0], xs)
    twin = copy.deepcopy(layer.step)
    torch.compiler.reset()
    assert_same(torch.compile(layer, backend="eager")(xs[0], xs), python_loop(twin, xs[0], xs))
    assert_same(list(layer.step.buffers()), list(twin.buffers()))


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
@pytest.mark.parametrize("way", ["function", "module", "compiled"])
@pytest.mark.parametrize("length", [1, 9])
def test_a_parametrization_is_drawn_once_while_it_is_cached(way, length):
    layer = Scan(Cell().eval(), backend="native")
    parametrize.register_parametrization(layer.step.layer, "weight", nn.Dropout(0.5))
    layer.step.layer.train()
    torch.compiler.reset()
    runs = {"function": partial(native, layer.step), "compiled": torch.compile(layer, backend="eager")}
    init, xs, weights = leaf(2, 3), leaf(length, 2, 3), list(layer.parameters())
    for setting in [nullcontext, parametrize.cached] * 2:
        found = []
        for run in runs.get(way, layer), partial(python_loop, layer.step):
            torch.manual_seed(1)
            with setting():
                result = run(init, xs)
            found.append([result, gradients(result, weights)])
        assert_same(*found)


def test_a_compiled_layer_gives_no_gradient_to_a_weight_of_unused_outputs():
    class WithHead(nn.ModuleList):
        def forward(self, h, x):
            return self[0](h + x), self[1](h)

    layer, xs = Scan(WithHead([nn.Linear(3, 3), nn.Linear(3, 3)]).double()), leaf(9, 2, 3)
    inputs = [xs, *layer.parameters()]
    found = gradients(compiled(lambda xs: layer(xs[0], xs)[0])(xs), inputs)
    assert [each is None for each in found] == [False, False, False, True, True]
    assert_same(found, gradients(python_loop(layer.step, xs[0], xs)[0], inputs))


def test_an_older_torch_breaks_the_graph_and_stays_right(monkeypatch):
    monkeypatch.setattr(torch_private, "DYNAMO_LISTS_ATTRIBUTES", False)
    layer = Scan(Cell())
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"before torch 2\.12"):
        check(layer, torch.compile(layer, backend="eager", fullgraph=True))
    torch.compiler.reset()
    check(layer, torch.compile(layer, backend="eager"))


def test_export(monkeypatch):
    # torch's scan operator cannot export a global tensor.
    monkeypatch.setitem(globals(), "OFFSET", 0.0)
    layer, xs = Scan(Cell().eval()), leaf(9, 2, 3).detach()
    assert_same(torch.export.export(layer, (xs[0], xs)).module()(xs[0], xs), layer(xs[0], xs))
