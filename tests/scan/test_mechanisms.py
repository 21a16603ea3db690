"""Draws, guards, tensors changed in place, call-outs and complex numbers: alone, together, and with every option."""

import itertools

import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from blocksparse import FallbackWarning, UnsupportedError, explain, scan
from blocksparse._scan.run import stretches
from blocksparse.nn import Scan

from .compare import (
    assert_equals_loop,
    assert_leaves_the_same,
    assert_same,
    gradients,
    leaf,
    native,
    python_loop,
)
from .zoo import Model

DRAWS = {
    "randn_like": torch.randn_like,
    "randn_like of a transpose": lambda u: torch.randn_like(u.T).T * u,
    "rand": lambda u: torch.rand(3) * u,
    "two of a kind": lambda u: torch.rand(3) * u + torch.rand(4, 1),
    "sixteen normal numbers": lambda u: torch.randn(4, 4)[:, 1:] * u,
    "randint": lambda u: torch.randint(-2, 5, (4, 3)) * u + torch.randint_like(u, 3),
    "dropout": lambda u: F.dropout(u, 0.3) + F.alpha_dropout(u, 0.2, True),
    "bernoulli": lambda u: (
        torch.bernoulli(u.sigmoid()) + torch.empty(4, 3).bernoulli_(u[0].sigmoid().detach())
    ),
    "normal": lambda u: torch.normal(u, u.exp()) + torch.normal(0.5, u.exp()) + torch.normal(u, 2.0),
    "multinomial": lambda u: u.gather(1, torch.multinomial(u.exp(), 1)),
    "multinomial of several": lambda u: u.gather(1, torch.multinomial(u.exp(), 3)) * torch.rand(()),
    "gumbel_softmax": lambda u: F.gumbel_softmax(u, hard=True),
    "randperm": lambda u: u[torch.randperm(4)],
    "rrelu": lambda u: F.rrelu(u, training=True),
    "into a slice": lambda u: (lambda made: made[:, ::2].normal_().sum() * u)(u.new_zeros(4, 5)),
    "unused": lambda u: (torch.randn(2), torch.poisson(u.exp()), u)[2],
    "complex": lambda u: (torch.randn(3, dtype=torch.cdouble) * u).abs(),
    "Laplace and Cauchy": lambda u: D.Laplace(u, 1.0).rsample() + D.Cauchy(u, 1.0).rsample().atan(),
    "Exponential and Gumbel": lambda u: D.Exponential(u.exp()).rsample() + D.Gumbel(u, 1.0).rsample(),
    "MultivariateNormal": lambda u: D.MultivariateNormal(u, scale_tril=torch.eye(3).double()).rsample(),
    "Dirichlet": lambda u: D.Dirichlet(u.exp() + 1).rsample(),
    "StudentT": lambda u: D.StudentT(5.0, u, 1.0).rsample(),
    "RelaxedBernoulli": lambda u: D.RelaxedBernoulli(torch.tensor(0.5), logits=u).rsample(),
}


@pytest.mark.parametrize("as_layer", [False, True])
@pytest.mark.parametrize("draw", [torch.randn_like, F.dropout, F.dropout2d])
def test_draws_follow_the_order_of_a_tensor_in_memory(draw, as_layer):
    class Noisy(nn.Module):
        def forward(self, state, x):
            return (x + draw(state[1]), state[0] * 0.5), draw(x)

    layer = Scan(Noisy(), backend="native")

    def run(step, init, xs):
        return layer(init, xs) if as_layer else native(step, init, xs)

    def laid_out(tensor, is_channels_last):
        return tensor.movedim(-3, -1).contiguous().movedim(-1, -3) if is_channels_last else tensor

    for flags in itertools.product([False, True], repeat=2):

        def make(flags=flags):
            init, xs = laid_out(leaf(2, 3, 4, 5), flags[0]), laid_out(leaf(9, 2, 3, 4, 5), flags[1])
            return Model(layer.step, (init, init * 2), xs, ())

        assert_leaves_the_same(make, run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "fill", ["normal_", "uniform_", "exponential_", "bernoulli_", "cauchy_", "log_normal_", "random_"]
)
def test_many_steps_draw_as_the_loop_for_any_size_and_strides(fill, dtype):
    for shape, is_transposed in itertools.product([(1, 1), (3, 5), (4, 4), (8, 6), (7, 9)], [False, True]):
        like, found = torch.zeros(shape, dtype=dtype), []
        like = like.T if is_transposed else like

        def step(count, _, like=like):
            return count + 1, getattr(torch.empty_like(like), fill)()

        for run in (python_loop, native):
            torch.manual_seed(0)
            # This leaves half of a pair of normal numbers in the generator.
            torch.randn(1)
            found.append([run(step, torch.zeros(()), steps=150)[1], torch.randn(3)])
        assert all(map(torch.equal, *found))


def through(function, length=20):
    def make():
        w = leaf(3)
        return Model(
            lambda h, x: (torch.tanh(0.5 * h + function(h * w + x)),) * 2,
            leaf(4, 3),
            leaf(length, 4, 3),
            (w,),
        )

    return make


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_the_loops(name):
    assert_leaves_the_same(through(DRAWS[name]), tolerance=1e-6)


@pytest.mark.parametrize("name", ["randn_like", "dropout", "Dirichlet"])
@pytest.mark.parametrize(
    "options", [{"reverse": True}, {"checkpoint": 3}, {"checkpoint": 4, "reverse": True}]
)
def test_draws_in_stretches_with_options(name, options, monkeypatch):
    monkeypatch.setattr(stretches, "_MOST_NOISE_BYTES", 1500)

    def run(*args, **reverse):
        return native(*args, **options)

    assert_leaves_the_same(through(DRAWS[name], 37), run, reverse=options.get("reverse", False))


def test_a_generator_of_the_callers():
    found = []
    for run in (python_loop, native):
        generator, xs = torch.Generator().manual_seed(5), torch.ones(30, 3)
        torch.manual_seed(0)
        result = run(
            lambda h, x, g=generator: (h + torch.randn(3, generator=g) * torch.rand(3), h), xs[0], xs
        )
        found.append([result, torch.rand(2, generator=generator), torch.rand(2)])
    assert_same(*found)


def test_a_second_derivative_repeats_the_draws():
    found = []
    for run in (python_loop, native):
        torch.manual_seed(0)
        model = through(DRAWS["dropout"])()
        first = gradients(run(*model[:3]), model.weights(), create_graph=True)
        found.append([gradients(first, model.weights()), torch.rand(2)])
    assert_same(*found)


class Everything(nn.Module):
    def __init__(self, limit=100.0):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 3).double(), nn.BatchNorm1d(3).double()
        self.limit, self.trace = limit, torch.zeros(4, 3, dtype=torch.float64)

    def forward(self, h, x):
        u = F.dropout(self.norm(self.layer(h) + x), 0.2, self.training)
        self.trace = 0.5 * self.trace + torch.fft.fft(u, 300)[:, :3].abs()
        if x.max() > self.limit:
            u = -u
        return D.Normal(u, 1.0).rsample().tanh(), self.trace.topk(2).values


def everything(length=30):
    model = Everything()
    return Model(model, leaf(4, 3), leaf(length, 4, 3), (model,))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("checkpoint", [None, 7])
@pytest.mark.parametrize("lengths", [None, torch.tensor([30, 0, 11, 29])])
@pytest.mark.filterwarnings("ignore:the rows end one by one")
def test_all_together(reverse, checkpoint, lengths):
    def run(backend):
        return lambda *args: scan(
            *args, reverse=reverse, checkpoint=checkpoint, lengths=lengths, backend=backend
        )

    assert_leaves_the_same(everything, run("native"), oracle=run("torch"))


def test_a_guard_that_fails_late_makes_nothing_happen_twice():
    def make():
        model = everything(500)
        model.xs.data[400, 0, 0] = 1000
        return model

    with pytest.warns(FallbackWarning, match=r"branches on.*x\.max\(\) > self\.limit"):
        assert_leaves_the_same(make, scan)
    model, generator = make(), torch.get_rng_state()
    with pytest.raises(UnsupportedError, match="branches on"):
        native(*model[:3])
    assert model.step.norm.num_batches_tracked == 0
    assert not model.step.trace.any()
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_check_that_fails_late_raises_the_loops_error(backend):
    xs = torch.ones(300)
    xs[250] = -1
    with pytest.raises(ValueError, match="Expected parameter scale"):
        scan(lambda h, x: (D.Normal(h, x).rsample(), None), torch.zeros(()), xs, backend=backend)


@pytest.mark.parametrize(
    "read",
    [
        lambda u, flag: u * 2 if flag[0] > 0 else u,
        lambda u, flag: u * flag[0].item(),
        lambda u, flag: u * flag.tolist()[1],
        lambda u, flag: u[:, : flag.long()[0] + 2].mean(),
        lambda u, flag: u * torch.equal(flag, flag.abs()) + torch.allclose(flag, flag * 0 + 1),
    ],
)
def test_a_value_that_is_the_same_at_every_step_may_change_between_calls(read):
    flag = torch.ones(2)
    for value in (1, 1, -1, 0.5):
        flag.fill_(value)
        assert_leaves_the_same(through(lambda u: read(u, flag)))


def test_a_counter_in_a_tensor():
    count = torch.zeros(())
    _, ys = native(lambda carry, _: (carry, count.view(1).add_(1).clone()), torch.zeros(1), steps=30)
    assert (ys.flatten().tolist(), count) == (list(range(1, 31)), 30)


def test_a_changed_tensor_that_is_also_an_output_or_an_input():
    count, xs = torch.zeros(()), torch.ones(100)
    with pytest.warns(FallbackWarning, match="also returns"):
        assert (scan(lambda h, _: (h, count.add_(1)), xs, steps=100)[1] == 100).all()
    with pytest.raises(UnsupportedError, match="shares its memory with xs"):
        native(lambda h, x: (h + x + 0 * xs.add_(1)[0], None), torch.zeros(()), xs)
    assert (xs == 1).all()


def test_an_output_that_the_next_step_will_change():
    def make():
        state = {"v": torch.zeros(3, dtype=torch.float64)}

        def step(h, x):
            state["v"] += x
            state["v"] = state["v"] * 0.5
            return h, state["v"]

        return Model(step, leaf(3), leaf(100, 3).detach())

    with pytest.warns(FallbackWarning, match="also returns"):
        assert_leaves_the_same(make, scan)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.orthogonal])
def test_a_layered_lstm_with_reparametrised_weights(wrap):
    def make():
        lstm = wrap(nn.LSTM(3, 3, 2, dropout=0.3, bidirectional=True).double(), "weight_hh_l0")
        return Model(lambda h, x: (lstm(x + h)[0][0, :, 3:],) * 2, leaf(4, 3), leaf(9, 2, 4, 3), (lstm,))

    assert_leaves_the_same(make)


def test_a_long_fused_lstm():
    lstm = nn.LSTM(3, 3)
    assert_equals_loop(
        lambda h, x: (lstm(x + h)[0][-1],) * 2, torch.zeros(2, 3), torch.randn(3, 20, 2, 3), lstm.parameters()
    )


def test_a_weight_that_the_step_itself_updates():
    def make():
        w = leaf(3)

        def step(h, x):
            with torch.no_grad():
                w.mul_(0.9)
            return h + x * w.clone(), h

        return Model(step, leaf(3), leaf(20, 3), (w,))

    assert_leaves_the_same(make)


LEFT_TO_TORCH = {
    "topk": lambda u: u.topk(2, 0).values.sum(0),
    "long sort": lambda u: (u.flatten().repeat(30) * torch.linspace(1, 2, 360)).sort().values[:3],
    "qr": lambda u: torch.linalg.qr(u).Q,
    "large solve": lambda u: torch.linalg.solve(torch.eye(60).double() * 9 + u.mean(), u.flatten().repeat(5))[
        :3
    ],
    "in place": lambda u: (0.5 * u.tanh()).detach().erfinv_() + u,
    "kthvalue with out=": lambda u: (
        u * torch.kthvalue(u.detach(), 2, out=(u.new_empty(0), torch.empty(0).long()))[0][:, None]
    ),
    "scatter of maxima": lambda u: u.scatter_reduce(0, torch.tensor([[0, 1, 1]] * 4), u.sin(), "amax"),
    "large convolution": lambda u: F.conv2d(u.repeat(8, 32, 4, 4), torch.ones(32, 32, 3, 3).double() / 300)[
        0, 0, :4, :3
    ],
    "integers by way of floats": lambda u: (
        u + torch.linspace(u[0, 0].detach(), 50, 3, dtype=torch.int64) / 50
    ),
    "the same at every step": lambda u: u * torch.fft.fft(torch.arange(300.0))[:3].abs() / 1e4,
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_an_operator_that_the_engine_lacks(name):
    make = through(LEFT_TO_TORCH[name], 6)
    assert_leaves_the_same(make, tolerance=1e-6)
    assert explain(*make()[:3]).left_to_torch


def test_an_operator_of_torchs_that_fails_late():
    xs = torch.ones(30, 2, 2)
    xs[20] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError):
        native(lambda h, x: (h + torch.linalg.svdvals(x), None), torch.zeros(2), xs)


COMPLEX = {
    "arithmetic": lambda z, w: (z * w - 2j) / (w + 3) + 1 / (z + 5) - (1 - z) * 0.5,
    "functions": lambda z, w: (0.1 * z).exp() + (w + 4).log() + z.sgn() * w.angle() + z**2 / 9,
    "conjugates": lambda z, w: z.conj() * w + w.conj().imag + torch.conj_physical(z),
    "products": lambda z, w: z @ w.mH @ w / 9 + F.linear(z, w[:3], w[0]) + torch.mv(z, w[0])[:, None],
    "parts": lambda z, w: torch.view_as_complex(torch.view_as_real(z).flip(-1) * w.real[..., None]),
    "rearranging": lambda z, w: (
        torch.cat([z[:, 1:], w.real[:, :1]], 1).roll(1, 0) + z.sum(0) + w[[0, 0, 3, 1]]
    ),
    "in place": lambda z, w: (lambda t: (t.real.mul_(2), t[0].add_(w[1]), t)[2])(z * 1),
    "selection": lambda z, w: torch.where(z.abs() > 1, z, w.conj()) + torch.polar(w.abs(), z.real),
    "left to torch": lambda z, w: z.tanh() * w.sqrt() + z.cumprod(1) / 9,
}


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers(name, dtype):
    init, xs, w = (torch.randn(*shape, 4, 3, dtype=dtype).requires_grad_() for shape in [(), (9,), ()])

    def step(h, x):
        z = COMPLEX[name](h + x, w)
        return z / (1 + z.abs()), z

    assert_equals_loop(step, init, xs.conj(), [w], out_dim=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_first_step_may_change_the_dtype(dtype):
    layer = nn.Linear(3, 3)
    with torch.autocast("cpu", dtype):
        carry, _ = assert_equals_loop(
            lambda h, x: (layer(h + x).tanh(),) * 2,
            torch.zeros(3),
            torch.randn(20, 3),
            layer.parameters(),
            tolerance=6e-2,
        )
    assert carry.dtype == dtype


@pytest.mark.parametrize("batched", [(0, None, None), (None, 1, None), (None, None, 0), (0, 1, 0)])
def test_under_vmap(batched):
    shapes = [
        (5, 3) if batched[0] == 0 else (3,),
        (20, 5, 3) if batched[1] else (20, 3),
        (5, 3) if batched[2] == 0 else (3,),
    ]
    inputs = [leaf(*shape) for shape in shapes]

    def model(run):
        def call(init, xs, w):
            def step(state, x):
                h, delayed, count = state
                return (torch.tanh(h * w + x) + torch.randn(3), h, count + 1), (delayed, count)

            return run(step, (init, torch.zeros(3).double(), torch.tensor(0)), xs, out_dim=-1)

        torch.manual_seed(1)
        return torch.func.vmap(call, batched, randomness="different")(*inputs)

    actual, expected = model(native), model(python_loop)
    assert_same(actual, expected)
    assert_same(gradients(actual, inputs), gradients(expected, inputs))


def test_under_two_vmaps():
    xs = leaf(2, 4, 20, 3)
    found = [
        torch.vmap(
            torch.vmap(
                lambda xs, run=run: run(lambda h, x: ((h + x).sin(),) * 2, torch.zeros(3).double(), xs)
            )
        )(xs)
        for run in (native, python_loop)
    ]
    assert_same(*found)


def test_a_slope_through_another_leaf_of_the_carry_is_the_loops():
    def step(state, x):
        q, p = state
        (slope,) = torch.autograd.grad((q * p).sum(), q, create_graph=True)
        q = torch.tanh(q + x * slope)
        return (q, q.sin()), None

    arguments = step, (leaf(3), leaf(3)), leaf(100, 3)
    with pytest.warns(FallbackWarning):
        assert_same(scan(*arguments), python_loop(*arguments))


def branches(c, x, w=2):
    return torch.cond(x > 0, lambda c: c * w, lambda c: c + 1, (c,)), None


def counts_up(c, x):
    from torch._higher_order_ops.while_loop import while_loop

    return while_loop(lambda i, c: i < 2, lambda i, c: (i + 1, c * 1.01), (torch.tensor(0), c))[1] + x, None


def scans(c, x):
    from torch._higher_order_ops.scan import scan as torch_scan

    return torch_scan(lambda c, x: (c + x, c.clone()), c, x.expand(2))[0], None


@pytest.mark.parametrize("step", [branches, lambda c, x: branches(c, x, WEIGHT), counts_up, scans])
@pytest.mark.skipif(torch.__version__ < "2.16", reason="these operators fail under a dispatch mode there")
def test_torchs_own_control_flow_runs_as_the_loop(step):
    init, xs = torch.ones((), requires_grad=True), torch.linspace(-1, 1, 20)
    with pytest.warns(FallbackWarning, match="higher-order"):
        actual = scan(step, init, xs)
    expected = python_loop(step, init, xs)
    assert_same(actual, expected)
    assert_same(gradients(actual, [init, WEIGHT]), gradients(expected, [init, WEIGHT]))
    if step is branches:
        assert actual[0] == 11264


WEIGHT = torch.tensor(2.0, requires_grad=True)


def test_a_buffer_that_gradients_reach_late_runs_as_the_loop():
    init, xs = [torch.zeros(3, dtype=torch.float64)] * 3, leaf(300, 3)

    def run(scanner):
        total = torch.zeros(3, dtype=torch.float64)

        def delay(line, x):
            total.add_(line[-1])
            return [x * 2, line[0] * 2, line[1] * 2], None

        scanner(delay, init, xs)
        return total, gradients(total, [xs])

    with pytest.warns(FallbackWarning, match="needs a gradient only after the first steps"):
        assert_same(run(scan), run(python_loop))
