"""The engine's own interface: operations, call-outs, stops, arrays and the test for linearity."""

import pickle
import threading

import numpy as np
import pytest
import torch

from blocksparse._native import runtime
from blocksparse._native.scan import Op, Plan, Taps, linear_groups
from blocksparse._scan.lower.assemble import concatenate, take
from blocksparse._scan.lower.graph import Graph
from blocksparse._scan.lower.value import Value, call_out, running, where
from blocksparse._scan.run.wiring import Ports, Tap

from .programs import Program


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def decay(h, x):
    return {"carries": [h * 0.5 + x], "stacks": [h * 0.5 + x]}


def test_an_operation_is_checked_when_it_is_made():
    with pytest.raises(ValueError, match="unknown variant `plus`"):
        Op.map("plus")
    with pytest.raises(ValueError, match="takes 2 operands, not 1"):
        Value.literal(Graph("f32"), "f32", 1).map("max")
    fold = Op.fold("max", onto=True)
    assert (fold.name, fold.function, fold.onto, fold.arity) == ("fold", "max", True, 1)
    assert {fold: 1}[pickle.loads(pickle.dumps(fold))] == 1
    assert fold != Op.fold("max")


def test_a_graph_survives_pickle_and_json():
    graph = Program(decay, [normal(3)], [normal(5, 3)]).graph
    call_out(graph, 2, [Value.of(graph, 0)], "i64", [2])
    for copy in pickle.loads(pickle.dumps(graph)), Graph.loads(graph.dumps()):
        assert copy.nodes == graph.nodes
        assert copy.add(graph.nodes[-1]) == len(graph.nodes) - 1


def test_a_malformed_program_and_one_past_a_limit_raise_different_errors():
    graph, ports = Graph("f32"), {"carries": [], "slices": [], "constants": [], "sums": []}
    with pytest.raises(RuntimeError, match="internal error"):
        Plan(graph.to_json(stacks=[graph.add_input("f32", [2])], **ports))
    with pytest.raises(OverflowError, match="past the limit"):
        Plan(graph.to_json(stacks=[graph.add_input("f32", [2**20, 2**20])], **ports))


def test_call_outs_run_in_order_on_the_calling_thread():
    def step(h, x, w):
        once = call_out(h.graph, 0, [w], "f64", w.shape)
        call_out(h.graph, 3, [h], "f64", [1])
        order = call_out(h.graph, 1, [x, h.to("i64")], "i64", x.shape)
        h = (h @ once).map("tanh") + take(x, 1, order)
        return {"carries": [h], "stacks": [call_out(h.graph, 2, [h], "f32", h.shape[::-1])]}

    calls, thread = [], threading.get_ident()

    def answer(index, arrays):
        calls.append((index, threading.get_ident()))
        return [np.cos, np.argsort, lambda h: h.astype(np.float32).T][index](arrays[0])

    h, xs, w = normal(64, 32), normal(50, 64, 32), normal(32, 32) * 20
    program = Program(step, [h], [xs], [w])
    assert program.run(call_out=answer) == 50
    assert calls == [(index, thread) for index in [0] + [1, 2] * 50]
    for x, y in zip(xs, program.stacks[0], strict=True):
        np.testing.assert_allclose(y.T, np.tanh(h @ np.cos(w)) + np.sort(x), atol=1e-4)
        h = y.T.astype(np.float64)
    assert program.plan.kernels()["call_out"] == 3
    assert "argsort, left to torch" in program.plan.describe(1, ["cos", "argsort", "t"])


def test_a_failing_call_out_ends_the_run():
    program = Program(lambda h: {"carries": [call_out(h.graph, 0, [h], "f64", [3])]}, [normal(3)])
    error = KeyError("mine")

    def fail(index, arrays):
        raise error

    with pytest.raises(KeyError) as raised:
        program.run(4, call_out=fail)
    assert raised.value is error
    with pytest.raises(ValueError, match=r"\[2\] is given for F64 \[3\]"):
        program.run(4, call_out=lambda index, arrays: arrays[0][:2])
    with pytest.raises(ValueError, match="call_out is missing"):
        program.run(4)


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize("last", [0, 1, 77, 599, None])
def test_a_run_stops_where_all_rows_first_stop_together(rows, last):
    def step(h, x, flag, index, table):
        h = h * 0.5 + x + take(table, 1, index)
        return {"carries": [h], "stacks": [h], "sums": [x * x, h.fold("sum", [0]) * 2], "goes_on": flag}

    # Each row stops and starts again, and after the end the indices are out of range.
    flags = (normal(600, rows) > 0).astype(np.int64)
    flags[np.arange(600), np.arange(600) // 40 % rows] = 1
    count = 600 if last is None else last + 1
    flags[count - 1] *= last is None
    h, xs, indices, table = (
        normal(rows, 16),
        normal(600, rows, 16),
        np.zeros((600, rows, 1), np.int64),
        normal(rows, 2),
    )
    indices[count:] = 9
    program, snapshots = Program(step, [h], [xs, flags, indices], [table]), np.full((6, rows, 16), -7.0)
    assert program.run(segments=(100, 100), snapshots=[snapshots]) == count
    hs = [h]
    for x in xs[:count]:
        hs.append(hs[-1] * 0.5 + x + table[:, :1])
    np.testing.assert_allclose(program.finals[0], hs[-1])
    np.testing.assert_allclose(program.stacks[0][:count], hs[1:])
    np.testing.assert_allclose(snapshots[: len(hs[:-1:100])], hs[:-1:100])
    assert (program.stacks[0][count:] == -7).all()
    assert (snapshots[len(hs[:-1:100]) :] == -7).all()
    np.testing.assert_allclose(program.sums[0], (xs[:count] ** 2).sum(0))
    np.testing.assert_allclose(program.sums[1][0], 2 * np.sum(hs[1:], (0, 1)))


def test_a_stop_ends_the_second_pass_too():
    def step(h, x, flag):
        return {"carries": [h + x], "stacks": [(h + x).fold("max", [0, 1])], "goes_on": flag}

    xs, flags = normal(300, 24, 16), np.ones((300, 24), np.int64)
    flags[200:] = 0
    program = Program(step, [0 * xs[0]], [xs, flags])
    assert "second pass" in program.plan.describe()
    assert program.run() == 201
    np.testing.assert_allclose(program.stacks[0][:201].ravel(), xs.cumsum(0).max((1, 2))[:201])
    assert (program.stacks[0][201:] == -7).all()


def test_a_stop_costs_nothing_for_the_steps_that_are_left():
    program = Program(lambda h: {"carries": [(h - 1).map("max", 0)], "goes_on": h > 1}, [np.arange(4000.0)])
    assert program.run(2**40) == 3999
    assert not program.finals[0].any()


def test_capsules_serve_as_arrays():
    h, xs = normal(3), normal(3, 9).T
    program = Program(decay, [h], [xs])
    program.run()
    final, stack, capsule = torch.empty(3).double(), torch.empty(9, 3).double(), torch.utils.dlpack.to_dlpack
    expected, outputs = program.stacks[0], {"finals": [capsule(final)], "stacks": [capsule(stack)]}
    for _ in range(2):
        program.run(slices=[[capsule(torch.from_numpy(xs))]], **outputs)
        np.testing.assert_array_equal(stack.numpy(), expected)
    with pytest.raises(ValueError, match="overlaps"):
        program.run(finals=[h])
    with pytest.raises(TypeError, match="float32, float64 and int64"):
        program.run(carries=[capsule(final.half())])


@pytest.mark.parametrize(
    ("name", "tap"),
    [
        ("carries", Tap(2)),
        ("carries", Tap(0, part=3)),
        ("carries", Tap(0, axes=(1,))),
        ("slices", [Tap(1, axes=(0, 0))]),
        ("slices", [Tap(1, trim=(5, 5))]),
        ("stacks", Tap(0)),
        ("stacks", Tap(1, part=1)),
    ],
)
def test_a_view_that_the_arrays_do_not_have_is_refused(name, tap):
    inputs, outputs = [normal(3), normal(9, 3)], [np.empty(3), np.empty((9, 3))]
    plan = Program(lambda h, x: {"carries": [h + x], "stacks": [h]}, inputs[:1], inputs[1:]).plan
    taps = Ports([Tap(0)], [[Tap(1)]], [], [Tap(0)], [Tap(1)], [], [])
    assert plan.run(9, inputs, outputs, Taps(*taps)) == 9
    with pytest.raises(ValueError, match="port"):
        plan.run(9, inputs, outputs, Taps(*taps._replace(**{name: [tap]})))


def test_a_step_is_compiled_where_there_is_a_compiler():
    plan = Program(
        lambda h, w: {"carries": [(h @ w).map("tanh")]}, [normal(8, 64)], [], [normal(64, 64)]
    ).plan
    counts = plan.kernels()
    assert (counts["product"], counts["compiled"] + counts["interpreted"]) == (1, 1)
    assert counts["compiled"] == 1 or len(runtime.instruction_sets()) == 1
    assert ("interpreted" in plan.describe()) == bool(counts["interpreted"])
    assert 1e-7 < plan.step_seconds() < 1e-4


@pytest.mark.parametrize(("rows", "width", "is_in_lanes"), [(32, 4, True), (16, 32, False), (12, 24, False)])
def test_only_narrow_rows_lie_across_the_lanes(set_threads, rows, width, is_in_lanes):
    set_threads(1)
    shapes = (rows, width), (9, rows, width), (width, width)
    h, xs, w = (normal(*shape).astype(np.float32) / 4 for shape in shapes)
    program = Program(lambda h, x, w: {"carries": [(h @ w.transposed + x).map("tanh")]}, [h], [xs], [w])
    program.run()
    for x in xs:
        h = np.tanh(h @ w.T + x)
    np.testing.assert_allclose(program.finals[0], h, atol=1e-4)
    assert ("across the vector lanes" in program.plan.describe()) == is_in_lanes


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("threads", "width"), [(2, 700), (2, 513), (3, 700), (5, 641), (16, 700)])
def test_threads_share_a_wide_product(set_threads, rows, threads, width):
    def step(h, x, w):
        h = (h @ w.transposed).map("tanh") + x
        return {"carries": [h], "sums": [h.transposed @ x]}

    set_threads(threads)
    h, xs, w = normal(rows, width), normal(9, rows, width), normal(width, width) / 30
    program, total = Program(step, [h], [xs], [w]), 0
    program.run()
    for x in xs:
        h = np.tanh(h @ w.T) + x
        total = total + h.T @ x
    np.testing.assert_allclose(program.finals[0], h, atol=1e-12)
    np.testing.assert_allclose(program.sums[0], total, atol=1e-11)
    assert "threads share" in program.plan.describe()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shapes", [[(6, 1, 40)], [(1, 6, 40), (6, 40, 1)], [(6, 40), (6, 40, 1)], [(240,)]])
def test_a_sum_may_have_another_shape_than_its_terms(set_threads, threads, shapes):
    def step(h, x):
        squares = h * h
        return {"carries": [h * 0.5 + x], "sums": [squares.reshape(shape) for shape in shapes]}

    set_threads(threads)
    h, xs = normal(6, 40), normal(600, 6, 40)
    program, total = Program(step, [h], [xs]), 0
    program.run()
    for x in xs:
        h, total = h * 0.5 + x, total + h * h
    for got, shape in zip(program.sums, shapes, strict=True):
        np.testing.assert_allclose(got, total.reshape(shape), rtol=1e-12, strict=True)
    if shapes == [(6, 1, 40)]:
        assert "after the loop, once" not in program.plan.describe()


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("batch", [1, 2])
def test_threads_share_a_tall_product(set_threads, threads, batch):
    def step(h, x, w):
        # Turning the state over leaves it no independent rows.
        h = (h.flip(0).flip(1) @ w).map("tanh") + x
        return {"carries": [h], "sums": [h.transposed @ x]}

    set_threads(threads)
    h, xs, w = normal(batch, 151, 203), normal(3, batch, 151, 203), normal(batch, 203, 203) / 15
    program, total = Program(step, [h], [xs], [w]), 0
    program.run()
    for x in xs:
        h = np.tanh(h[::-1, ::-1] @ w) + x
        total = total + h.swapaxes(1, 2) @ x
    np.testing.assert_allclose(program.finals[0], h, atol=1e-12)
    np.testing.assert_allclose(program.sums[0], total, atol=1e-11)
    assert "threads share" in program.plan.describe()


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(
    "laid_out",
    [
        lambda w: w,
        np.asfortranarray,
        lambda w: w.repeat(2, 1)[:, ::2],
        lambda w: np.broadcast_to(w[0], w.shape),
    ],
)
def test_threads_share_large_constants_and_sums(set_threads, threads, laid_out):
    def step(h, x, w):
        return {"carries": [h @ w], "sums": [h.transposed @ x]}

    set_threads(threads)
    h, xs, w = normal(100, 431), normal(2, 100, 431), laid_out(normal(431, 431) / 20)
    program = Program(step, [h], [xs], [w])
    program.run()
    np.testing.assert_allclose(program.finals[0], h @ w @ w, atol=1e-11)
    np.testing.assert_allclose(program.sums[0], h.T @ xs[0] + (h @ w).T @ xs[1], atol=1e-11)


def _rotated(h, x):
    re, im = h.narrow(1, 0, 1), h.narrow(1, 1, 1)
    return concatenate([re * x.narrow(1, 0, 1) - im, re + im * 0.5], 1)


@pytest.mark.parametrize(
    ("step", "groups"),
    [
        (lambda h, x: h * x.map("exp") + x, [0, 1, 2, 3, 4, 5]),
        (lambda h, x: where(x > 0, h / x, -h).to("f32").to("f64"), [0, 1, 2, 3, 4, 5]),
        (lambda h, x: x, [0, 1, 2, 3, 4, 5]),
        (_rotated, [0, 0, 1, 1, 2, 2]),
        (lambda h, x: x @ x.transposed @ h, [0, 1, 0, 1, 0, 1]),
        (lambda h, x: running(h, "sum", 1), [0, 0, 1, 1, 2, 2]),
        (lambda h, x: h.flip(0), [0, 1, 2, 3, 0, 1]),
        (lambda h, x: h * h, None),
        (lambda h, x: x / h, None),
        (lambda h, x: where(h > 0, h, x), None),
        (lambda h, x: h.map("round_half"), None),
        (lambda h, x: h.to("i64").to("f64"), None),
    ],
)
def test_linear_carries_are_found_with_their_groups(step, groups):
    program = Program(
        lambda h, x: {"carries": [step(h, x)], "stacks": [(h * h).fold("sum", [0, 1])]},
        [normal(3, 2)],
        [normal(4, 3, 2)],
    )
    found = linear_groups(program.text)
    assert (found if found is None else found.tolist()) == groups
