"""What `scan` promises, on both back ends."""

import math
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from blocksparse import FallbackWarning, ScanError, explain, scan

from .compare import assert_equals_loop, assert_same, gradients, leaf, python_loop


@pytest.fixture(params=["native", "torch"])
def backend(request):
    return request.param


def running_sum(total, x):
    total = total + x
    return total, total


def test_integers_join_a_float_carry(backend):
    carry, ys = scan(running_sum, torch.zeros(1), torch.arange(5), backend=backend)
    assert carry.tolist() == [10]
    assert ys.tolist() == [[0], [1], [3], [6], [10]]
    assert_equals_loop(running_sum, torch.zeros(1), torch.arange(500), backend=backend)


@pytest.mark.parametrize("dim", [1, -1])
def test_dim_reverse_and_out_dim(backend, dim):
    xs = torch.tensor([[1.0, 2, 3], [10, 20, 30]])
    carry, ys = scan(running_sum, torch.zeros(2), xs, dim=dim, reverse=True, out_dim=1, backend=backend)
    assert (carry.tolist(), ys.tolist()) == ([6, 60], [[6, 5, 3], [60, 50, 30]])
    assert ys.is_contiguous()
    assert torch.equal(scan(running_sum, torch.zeros(2), xs, dim=dim, reverse=True, backend=backend)[1], ys.T)
    assert_equals_loop(running_sum, leaf(2), leaf(2, 600), dim=dim, reverse=True, out_dim=1, backend=backend)


def test_a_captured_tensor_gets_its_gradient_though_init_needs_none(backend):
    a = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    _, ys = scan(lambda c, x: (a * c + x,) * 2, a.new_zeros(()), a.new_tensor([1, 2, 3]), backend=backend)
    assert ys.tolist() == [1, 2.5, 4.25]
    assert torch.autograd.grad(ys.sum(), a)[0] == 4
    assert_equals_loop(
        lambda c, x: (a * c + x,) * 2, a.new_zeros(()), leaf(300).detach(), [a], backend=backend
    )


def test_a_zero_coefficient(backend):
    def step(c, x):
        return (x[0] * c + x[1],) * 2

    a, b = torch.tensor([2.0, 0, 3], requires_grad=True), torch.ones(3, requires_grad=True)
    _, ys = scan(step, torch.zeros(()), (a, b), backend=backend)
    assert ys.tolist() == [1, 1, 4]
    assert [each.tolist() for each in torch.autograd.grad(ys.sum(), (a, b))] == [[0, 4, 1], [1, 4, 1]]
    assert_equals_loop(step, torch.zeros(()), (a.repeat(100), b.repeat(100)), backend=backend)


@pytest.mark.parametrize("steps", [3, 300])
def test_dictionaries_are_matched_by_key(backend, steps):
    def step(carry, _):
        return {"b": carry["b"] + 1, "a": carry["a"] + 10}, None

    carry, ys = scan(step, {"a": torch.zeros(()), "b": torch.zeros(())}, steps=steps, backend=backend)
    assert (carry["a"], carry["b"], ys) == (10 * steps, steps, None)


def test_zero_steps(backend):
    init = torch.tensor([1.0, 2, 3], requires_grad=True)
    carry, ys = scan(running_sum, init, torch.zeros(0, 3), backend=backend)
    assert ys.shape == (0, 3)
    assert torch.equal(carry, init)
    assert carry.data_ptr() != init.data_ptr()
    assert torch.autograd.grad(carry.sum() + ys.sum(), init)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("padding", [0, 100])
@pytest.mark.parametrize(("reverse", "second_row"), [(False, [4, 9, 0]), (True, [9, 5, 0])])
def test_lengths(backend, reverse, second_row, padding):
    xs = torch.tensor(
        [[1, 2, 3] + [math.nan] * padding, [4, 5] + [math.nan] * (1 + padding)], requires_grad=True
    )
    carry, ys = scan(
        running_sum, torch.zeros(2), xs, dim=1, lengths=torch.tensor([3, 2]), reverse=reverse, backend=backend
    )
    assert carry.tolist() == [6, 9]
    assert ys[:, 1].tolist() == second_row + [0] * padding
    assert not torch.autograd.grad(ys.sum() + carry.sum(), xs)[0][xs.isnan()].any()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [[40, 0, 17, 1, 39], [0, 0, 0, 0, 0], [3, 3, 2, 0, 1]])
def test_lengths_equal_one_loop_for_each_row(backend, reverse, lengths):
    weight, init, xs = leaf(3), leaf(5, 3), (leaf(40, 5, 3).abs() + 0.1).detach()
    xs[torch.arange(40)[:, None] >= torch.tensor(lengths)] = math.nan
    xs.requires_grad_()

    def step(h, x):
        h = torch.tanh(h + weight * torch.log(x))
        return h, h * 2

    rows = [
        python_loop(step, init[row], xs[:length, row], reverse=reverse) if length else (init[row], init[:0])
        for row, length in enumerate(lengths)
    ]
    expected = (
        torch.stack([carry for carry, _ in rows]),
        torch.nn.utils.rnn.pad_sequence([ys for _, ys in rows] + [xs[:, 0] * 0])[:, :5],
    )
    actual = scan(step, init, xs, lengths=torch.tensor(lengths), reverse=reverse, backend=backend)
    assert_same(actual, expected)
    assert_same(gradients(actual, [weight, init, xs]), gradients(expected, [weight, init, xs]))


def test_any_pytree_and_none(backend):
    State = namedtuple("State", "level count")

    def step(state, x):
        level = state.level * 0.5 + x["u"][0] * x["gate"]
        return State(level, state.count + x["gate"]), {"same": state.level, "input": [x["u"][0], None]}

    init = State(leaf(3), torch.zeros(3, dtype=torch.int32))
    carry, ys = assert_equals_loop(
        step, init, {"u": [leaf(30, 3)], "gate": torch.rand(30, 3) > 0.5}, backend=backend
    )
    assert isinstance(carry, State)
    assert ys["input"][1] is None


def test_many_small_leaves_that_shift(backend):
    taps = leaf(20)

    def step(line, x):
        return [x, *line[:-1]], sum(tap * held for tap, held in zip(taps, line, strict=True))

    for used in (None, [19], [20]):
        assert_equals_loop(step, [leaf() for _ in range(20)], leaf(50), [taps], used=used, backend=backend)


def test_without_inputs(backend):
    init = torch.ones(2)
    assert scan(running_sum, init, [], backend=backend) == (init, [])
    assert scan(lambda c, x: (c * 2, x), init, (), steps=10, backend=backend)[0].tolist() == [1024, 1024]
    assert scan(lambda c, _: (c, c), init, steps=0, out_dim=1, backend=backend)[1].shape == (2, 0)


def test_empty_leaves(backend):
    weight = leaf(3, 3)
    assert_equals_loop(
        lambda h, x: (torch.tanh(h @ weight + x),) * 2, leaf(0, 3), leaf(20, 0, 3), [weight], backend=backend
    )


def test_cotangents_may_have_any_strides(backend):
    init, xs = leaf(4, 6), leaf(30, 4, 6)
    for loss in (lambda ys: ys.sum(), lambda ys: (ys.permute(2, 0, 1)[::2] * xs[..., 0].detach()).sum()):
        results = scan(running_sum, init, xs, backend=backend), python_loop(running_sum, init, xs)
        assert_same(*(torch.autograd.grad(loss(ys), (init, xs)) for _, ys in results))


def test_gradcheck_to_second_order(backend):
    def run(weight, init, xs):
        return scan(
            lambda h, x: (torch.tanh(h @ weight + x), h.detach() * x.sin()),
            init,
            xs,
            reverse=True,
            backend=backend,
        )[0]

    inputs = leaf(2, 2), leaf(1, 2), leaf(4, 1, 2)
    assert torch.autograd.gradcheck(run, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs)


@pytest.mark.parametrize("every", [1, 7, 50, 10**9])
@pytest.mark.parametrize("reverse", [False, True])
def test_checkpoint_changes_no_result(backend, every, reverse):
    cell = torch.nn.LSTMCell(3, 4).double()

    def step(state, x):
        state = cell(x, state)
        return state, state[0] * 2

    assert_equals_loop(
        step,
        (leaf(2, 4), leaf(2, 4)),
        leaf(50, 2, 3),
        cell.parameters(),
        checkpoint=every,
        reverse=reverse,
        backend=backend,
    )


def test_checkpoint_recomputes_the_step_as_it_was(backend):
    rate, weight, xs = 0.5, leaf(3), leaf(40, 3)

    def step(h, x):
        return (torch.tanh(rate * h * weight + x),) * 2

    inputs = [weight, xs]
    expected = gradients(python_loop(step, xs[0], xs), inputs)
    actual = scan(step, xs[0], xs, checkpoint=8, backend=backend)
    rate, weight = 0.9, leaf(3)
    assert_same(gradients(actual, inputs), expected)


def test_checkpoint_in_torch_repeats_random_numbers_and_calls_the_step_once():
    calls, xs = [], leaf(20, 50)

    def step(h, x):
        calls.append(float(x.detach()[0]))
        return (torch.nn.functional.dropout(h + x, 0.5).tanh() * torch.rand(50),) * 2

    torch.manual_seed(1)
    expected = gradients(python_loop(step, xs[0], xs), [xs])
    torch.manual_seed(1)
    assert_same(gradients(scan(step, xs[0], xs, checkpoint=6, backend="torch"), [xs]), expected)
    assert len(calls) == 40


def test_results_and_init_may_be_changed_before_backward(backend):
    weight, xs = leaf(3), leaf(30, 3)
    found = []
    for run in (python_loop, lambda *args: scan(*args, backend=backend)):
        state = torch.ones(3, dtype=torch.float64)
        carry, ys = run(lambda h, x: (torch.tanh((h + x) * weight),) * 2, state, xs)
        state.copy_(carry.detach())
        found.append(torch.autograd.grad(ys.mul_(3).relu_().sum(), (weight, xs)))
    assert_same(*found)


def test_a_weight_changed_before_backward_is_an_error(backend):
    weight = leaf(3)
    _, ys = scan(lambda h, x: (h * weight + x,) * 2, leaf(3), leaf(30, 3), checkpoint=4, backend=backend)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ys.sum().backward()


def modifies(argument):
    def step(carry, x):
        (carry, x)[argument].add_(1)
        return carry, x

    return step


ZEROS, ONES = torch.zeros(2), torch.ones(20, 2)
BAD_CALLS = [
    ((3, ZEROS, ONES), {}, "combine_fn must be callable"),
    ((running_sum, ZEROS, ONES), {"dim": 0.0}, "dim must be an int"),
    ((running_sum, ZEROS, ONES), {"dim": True}, "dim must be an int"),
    ((running_sum, ZEROS, ONES), {"reverse": 1}, "reverse must be a bool"),
    ((running_sum, {"h": [ZEROS, "1"]}, ONES), {}, r"init\['h'\]\[1\] must be a tensor"),
    ((running_sum, ZEROS, (ONES, 1)), {}, r"xs\[1\] must be a tensor"),
    ((running_sum, [], ONES), {}, "init must hold at least one tensor"),
    ((running_sum, ZEROS), {}, "pass xs, or steps"),
    ((running_sum, ZEROS), {"steps": -1}, "steps must be at least 0"),
    ((running_sum, ZEROS, ONES), {"steps": 3}, "steps=3 but xs has length 20"),
    ((running_sum, ZEROS, ONES), {"checkpoint": 0}, "checkpoint must be at least 1"),
    ((running_sum, ZEROS, {"a": ONES, "b": ONES[1:]}), {}, r"xs\['a'\] has 20 and xs\['b'\] has 19"),
    ((lambda c, x: c + x, ZEROS, ONES), {}, "must return a pair"),
    ((lambda c, x: (c, x, x), ZEROS, ONES), {}, "tuple of 3 items"),
    ((lambda c, x: ((c, c), x), ZEROS, ONES), {}, "carry must be a tensor"),
    ((lambda c, x: ({"b": x}, x), {"a": ZEROS}, ONES), {}, "nesting of carry"),
    ((lambda c, x: (c[:1], x), ZEROS, ONES), {}, "shape of carry"),
    ((lambda c, x: ([c[0].double()], x), [ZEROS], ONES), {}, r"dtype of carry\[0\]"),
    ((lambda c, x: (c.to("meta"), x), ZEROS, ONES), {}, "device of carry"),
    ((lambda c, x: (c, (x, "1")), ZEROS, ONES), {}, r"y\[1\] must be a tensor"),
    ((modifies(0), ZEROS, ONES), {}, "modified its argument carry"),
    ((modifies(1), ZEROS, ONES), {}, "modified its argument xs"),
    ((running_sum, ZEROS, ONES), {"lengths": torch.tensor([21, 1])}, r"0\.\.20, but holds 21"),
    ((running_sum, ZEROS, ONES), {"lengths": torch.tensor([-1, 1])}, "holds -1"),
    ((running_sum, ZEROS, ONES), {"lengths": torch.ones(2)}, "integer tensor"),
    ((running_sum, ZEROS, ONES), {"lengths": torch.tensor([1, 1, 1])}, "lengths has 3 rows"),
    ((lambda c, x: (c, x.sum()), ZEROS, ONES), {"lengths": torch.tensor([1, 1])}, "axis 0 of y"),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("args", "options", "message"), BAD_CALLS, ids=[row[2] for row in BAD_CALLS])
def test_a_bad_call_is_named_and_changes_nothing(backend, mode, args, options, message):
    with mode(), pytest.raises(ScanError, match=message):
        scan(*args, **options, backend=backend)
    assert not ZEROS.any()
    assert (ONES == 1).all()


def test_an_output_that_changes_is_an_error(backend):
    shapes = iter(range(1, 100))
    with pytest.raises(ScanError, match="shape of y"):
        scan(lambda c, x: (c, torch.zeros(next(shapes))), ZEROS, ONES, backend=backend)


@pytest.mark.parametrize("options", [{"dim": 2}, {"dim": -3}, {"out_dim": 2}])
def test_an_axis_out_of_range(backend, options):
    with pytest.raises(IndexError, match="out of range"):
        scan(running_sum, ZEROS, ONES, **options, backend=backend)


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="backend='jax'"):
        scan(running_sum, ZEROS, ONES, backend="jax")


def test_explain_shows_the_stages():
    w_in, w_hidden = leaf(32, 32), leaf(32, 32)
    plan = explain(
        lambda h, x: (torch.tanh(x @ w_in + h @ w_hidden.exp()),) * 2, leaf(8, 32), leaf(100, 8, 32)
    )
    assert plan.native
    assert plan.reason is None
    forward, backward = str(plan).split("backward")
    assert (
        forward.index("exp")
        < forward.index("matrix product")
        < forward.index("inside the loop")
        < forward.index("tanh")
    )
    assert "matrix product" in backward.split("after the loop")[1]


def test_explain_names_the_operation_and_its_line():
    plan = explain(lambda h, x: (h + x.nonzero().sum(), h), ZEROS, ONES)
    assert not plan.native
    assert all(part in plan.reason for part in ("aten.nonzero", "test_contract.py", "x.nonzero().sum()"))


def with_running_statistics():
    mean, variance = torch.zeros(3), torch.ones(3)
    return lambda h: torch.nn.functional.batch_norm(h, mean, variance, training=True), mean


def with_fused_lstm():
    lstm = torch.nn.LSTM(3, 3)
    return lambda h: lstm(h[None])[0][0], ZEROS


@pytest.mark.parametrize(
    "make",
    [with_running_statistics, with_fused_lstm, lambda: (lambda h: torch.rrelu(h, training=True), ZEROS)],
)
def test_checkpoint_in_torch_with_operators_that_keep_hidden_state(make):
    xs, found = torch.randn(12, 4, 3, requires_grad=True), []
    for every in (None, 4):
        torch.manual_seed(1)
        function, state = make()
        result = scan(
            lambda h, x, f=function: (f(h + x).tanh(), h), xs[0], xs, checkpoint=every, backend="torch"
        )
        found.append([gradients(result, [xs]), state])
    assert_same(*found)


def test_inputs_made_under_inference_mode(backend):
    with torch.inference_mode():
        xs = torch.randn(20, 3, dtype=torch.float64)
    weight = leaf(3)
    assert_equals_loop(lambda h, x: ((h * weight + x).tanh(), h), leaf(3), xs, [weight], backend=backend)


def test_a_delay_line_with_a_moving_position(backend):
    feedback = leaf(1)

    def step(state, x):
        line, position = state
        y = x + feedback * line[:, position]
        line = line.clone()
        line[:, position] = y
        return (line, (position + 1) % 7), y

    assert_equals_loop(step, (leaf(3, 7), torch.tensor(0)), leaf(40, 3), [feedback], backend=backend)


@pytest.mark.parametrize("options", [{}, {"reverse": True, "out_dim": 1}])
@pytest.mark.parametrize("length", [1, 2, 20])
@pytest.mark.parametrize("init", [None, 0.0, 1, torch.zeros(0)])
def test_a_carry_that_is_not_made_yet(backend, init, length, options):
    weight, seen = leaf(3), type(init)

    def step(state, x):
        if isinstance(state, tuple):
            return (torch.tanh(state[0] * weight + x), state[0]), state[1]
        assert type(state) is seen
        return (x, x * 2), x

    assert_equals_loop(step, init, leaf(length, 3), [weight], backend=backend, **options)


@pytest.mark.parametrize("reverse", [False, True])
def test_each_row_makes_its_carry_at_its_own_first_step(backend, reverse):
    lengths, xs = [20, 0, 7, 1], leaf(20, 4, 3)

    def step(state, x):
        best = x if state["best"] is None else torch.maximum(state["best"] * 0.9, x)
        return {"best": best, "total": state["total"] + x}, best

    init = {"best": None, "total": 5.0}
    carry, ys = scan(step, init, xs, lengths=torch.tensor(lengths), reverse=reverse, backend=backend)
    for row, length in enumerate(lengths):
        zeros = torch.zeros(3, dtype=torch.float64)
        last, own = {"best": zeros, "total": zeros + 5}, zeros[None][:0]
        if length:
            last, own = python_loop(step, init, xs[:length, row], reverse=reverse)
        assert_same([carry["best"][row], carry["total"][row], ys[:length, row]], [*last.values(), own])
        assert not ys[length:, row].any()


@pytest.mark.parametrize("out_dim", [0, 1, 2, -1])
@pytest.mark.parametrize("width", [3, 2000])
def test_rows_that_run_backwards_from_a_number_have_the_loops_gradients(out_dim, width):
    lengths, xs = torch.tensor([20, 0, 7, 1], dtype=torch.int32), leaf(20, 4, 2, width)

    def step(h, x):
        return (torch.sin(h + x),) * 2

    rows = []
    for row, length in enumerate(lengths.tolist()):
        own = [python_loop(step, 0.5, xs[:length, row], reverse=True)[1]] if length else []
        rows.append(torch.cat([*own, xs.new_zeros(20 - length, 2, width)]))
    expected = torch.stack(rows, 1).movedim(0, out_dim)
    _, ys = scan(step, 0.5, xs, lengths=lengths, reverse=True, out_dim=out_dim, backend="native")
    assert_same([ys, gradients(ys, [xs])], [expected, gradients(expected, [xs])])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64])
def test_rows_that_run_backwards_from_none_may_give_unsigned_outputs(dtype):
    xs, lengths = torch.arange(1, 7).view(3, 2) * 40_000, torch.tensor([3, 1])
    try:
        torch.where(xs > 0, xs.to(dtype), xs.to(dtype))
    except NotImplementedError:
        pytest.skip("this torch has no `where` for the dtype, which any scan with lengths needs")
    _, ys = scan(lambda _, x: (x, x.to(dtype)), None, xs, lengths=lengths, reverse=True)
    assert ys.tolist() == (xs * torch.tensor([[1, 1], [1, 0], [1, 0]])).to(dtype).tolist()


def test_none_and_numbers_that_stay(backend):
    def step(state, x):
        assert x["absent"] is None
        return (state[0] * state[2] + x["u"], state[1], state[2]), (state[0], 1, 2.5)

    carry, ys = scan(step, (0.0, None, 0.5), {"u": torch.ones(30), "absent": None}, backend=backend)
    assert carry == (2, None, 0.5)
    assert (ys[1].dtype, ys[1].tolist(), ys[2].tolist()) == (torch.int64, [1] * 30, [2.5] * 30)
    assert scan(lambda _, x: (None, x * 2), None, ONES, backend=backend)[1].sum() == 80
    assert scan(lambda c, x: (x, x), None, ONES[:0], backend=backend)[0] is None


def test_a_number_that_changes_is_python_state():
    with pytest.warns(FallbackWarning, match="numbers in carry"):
        carry, _ = scan(lambda c, x: ((c[0] + x * (c[1] < 50), c[1] + 1), None), (0.0, 0), torch.ones(100))
    assert carry == (50, 100)


def test_only_the_first_step_may_make_a_carry(backend):
    with pytest.raises(ScanError, match=r"carry\[0\] went from None to a Tensor"):
        scan(lambda c, x: ((c[1], x), None), (None, None), ONES, backend=backend)
    with pytest.raises(ScanError, match=r"shape of carry\[1\]"):
        scan(lambda c, x: ((x, c[1][:1]), None), (None, ZEROS), ONES, backend=backend)


@dataclass(frozen=True)
class State:
    level: torch.Tensor
    parts: dict

    def __post_init__(self):
        object.__setattr__(self, "level", self.level * 0.5)


def test_dataclasses_need_no_registering(backend):
    def step(state, x):
        return State(state.level + x.level, {"last": state.level}), state

    init, xs = State(leaf(3), {"last": leaf(3)}), State(leaf(20, 3), {})
    carry, ys = scan(step, init, xs, backend=backend)
    for time in range(20):
        assert_same([ys.level[time], ys.parts["last"][time]], [init.level, init.parts["last"]])
        init, _ = step(init, State(2 * xs.level[time], {}))
    assert_same(carry.level, init.level)


@pytest.mark.parametrize("start", [0, 0.0])
@pytest.mark.parametrize("lengths", [None, torch.tensor([4, 2])])
def test_a_carry_that_starts_as_a_number_may_be_the_first_output(start, lengths):
    _, (sums, ones) = scan(lambda c, x: (c + x, (c, 1)), start, torch.ones(4, 2, 3), lengths=lengths)
    runs = torch.arange(4)[:, None] < (4 if lengths is None else lengths)
    assert torch.equal(sums, (torch.arange(4.0)[:, None] * runs)[..., None].expand(4, 2, 3))
    assert torch.equal(ones, runs.long().squeeze(1))


def test_lengths_may_be_mapped_over():
    lengths = torch.tensor([[1, 2], [9, 0]])
    count = torch.vmap(
        lambda n: scan(lambda h, x: (h + x, None), torch.zeros(2), torch.ones(9, 2), lengths=n)[0]
    )
    assert torch.equal(count(lengths), lengths.float())


def test_inference_tensors_outside_inference_mode():
    with torch.inference_mode():
        xs = torch.randn(5, 3)
    for step in (lambda h, x: (x, h + x)), (lambda h, x: (h + x, h)):
        assert_same(scan(step, xs[0], xs, backend="torch"), python_loop(step, xs[0], xs))
