"""A compiled step stands alone, is checked before it is used, and is chosen only where it pays."""

import ast
import graphlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import blocksparse
from blocksparse import FallbackWarning, UnsupportedError, explain, scan
from blocksparse._scan import prepare
from blocksparse._scan.backends.cpu import CPU
from blocksparse._scan.capture.probe import Probe
from blocksparse._scan.compiled import CompiledStep
from blocksparse._scan.errors import Defect
from blocksparse._scan.lower.calls import rules_for
from blocksparse._scan.lower.ops import load_all, pointwise
from blocksparse._scan.lower.table import TABLE
from blocksparse._scan.plain import PlainLoop
from blocksparse._scan.problem import Problem

from .compare import assert_equals_loop, assert_same, gradients, leaf, native, python_loop

SAVED = Path(__file__).parent.parent / "saved/scan/step_v1.json"
IN_A_FRESH_PROCESS = """
import sys, torch, blocksparse._scan.ops
text, inputs, numbers = torch.load(sys.argv[1])
torch.manual_seed(1)
ys = torch.ops.blocksparse.scan(inputs, [], torch.empty(()), text, numbers, len(inputs[1]), False, [0])[1]
torch.save([ys, torch.autograd.grad(ys.square().sum(), inputs)], sys.argv[1])
"""


def stored_step(weight):
    def step(h, x):
        h = torch.tanh(F.dropout(h @ weight, 0.25) * 0.5 + x.logcumsumexp(0))
        return h, h

    return step


def compile_step(step, init, xs):
    return prepare.prepare(Probe(PlainLoop(Problem(step, init, xs)), rules_for), CPU)


@pytest.mark.parametrize("is_saved", [False, True])
def test_it_runs_in_a_process_that_has_no_step_function(tmp_path, is_saved):
    inputs = [leaf(3), leaf(20, 3), leaf(3, 3)]
    bound = compile_step(stored_step(inputs[2]), *inputs[:2])
    text = SAVED.read_text() if is_saved else bound.step.to_json()
    torch.save([text, inputs, list(bound.constants.numbers)], file := tmp_path / "call.pt")
    subprocess.run([sys.executable, "-c", IN_A_FRESH_PROCESS, file], check=True)
    torch.manual_seed(1)
    _, ys = python_loop(stored_step(inputs[2]), *inputs[:2])
    assert_same(torch.load(file), [ys, torch.autograd.grad(ys.square().sum(), inputs)])


def test_its_pickle_gives_the_same_programs():
    step = compile_step(stored_step(leaf(3, 3)), leaf(3), leaf(20, 3)).step
    assert pickle.loads(pickle.dumps(step)).forward.text == step.forward.text
    with pytest.raises(ValueError, match="version 9"):
        CompiledStep.from_json(step.to_json().replace('"version":1', '"version":9'))


@pytest.fixture
def wrong_formula():
    """Replaces the formula of an operator."""
    load_all()
    kept = dict(TABLE)

    def forget():
        prepare.cache.clear()

    yield lambda name, formula: (pointwise.pointwise(name, formula), forget())
    TABLE.update(kept)
    forget()


def sine(h, x):
    return (torch.sin(h + x) * 1e-4,) * 2


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        (torch.float32, torch.nan),
        (torch.bfloat16, 1.12),
        (torch.float32, 1.04),
        (torch.float32, 1.002),
        (torch.float64, 1.000001),
    ],
)
def test_a_program_that_is_off_is_declined(wrong_formula, dtype, factor):
    wrong_formula("sin", lambda x: x.map("sin") * factor)
    with pytest.raises(UnsupportedError, match="does not give what torch gave"):
        native(sine, leaf(50, dtype=dtype), leaf(20, 50, dtype=dtype))


def test_a_wrong_backward_is_left_to_torch(wrong_formula):
    wrong_formula("cos", lambda x: x.map("cos") * 1.01)
    init, xs = leaf(5), leaf(300, 5)
    with pytest.warns(FallbackWarning, match="backward"):
        assert_same(*(gradients(run(sine, init, xs), [init, xs]) for run in (scan, python_loop)))
    with pytest.raises(UnsupportedError, match="backward"):
        gradients(native(sine, init, xs), [xs])


def test_a_result_that_is_all_rounding_is_no_reason_to_decline():
    xs = torch.randn(20, 50)
    assert native(lambda h, x: (h, x.sin() ** 2 + x.cos() ** 2 - 1), xs[0], xs)[1].abs().max() < 1e-6


def test_a_bug_in_lowering_is_an_error_here_and_the_loop_for_users(wrong_formula, monkeypatch):
    wrong_formula("sin", lambda x: x.map("sine"))
    with pytest.raises(Defect):
        scan(sine, leaf(5), leaf(300, 5))
    monkeypatch.delenv("BLOCKSPARSE_STRICT")
    with pytest.warns(FallbackWarning, match="internal error"):
        assert_equals_loop(sine, leaf(5), leaf(300, 5), backend="auto")


def test_a_bug_in_planning_the_backward_is_treated_as_one_in_lowering(monkeypatch):
    def step(h, x):
        return (h * x).cos().cos(), h

    monkeypatch.setattr("blocksparse._scan.compiled.plan_memory", None)
    with pytest.raises(Defect):
        scan(step, leaf(7), leaf(300, 7))
    monkeypatch.delenv("BLOCKSPARSE_STRICT")
    with pytest.warns(FallbackWarning, match="internal error"):
        scan(step, leaf(7), leaf(300, 7))


def test_the_benchmark_steps_are_compiled(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benches")
    import scan_workloads

    for make in [*scan_workloads.WIDE.values(), scan_workloads.pendulum]:
        workload = make()
        weights = [each.requires_grad_() for each in workload.weights]
        plan = explain(workload.make_step(torch, *weights), workload.init, workload.xs)
        assert plan.backend == "native"
        assert plan.kernels["compiled"] and not plan.kernels.get("interpreted") and not plan.left_to_torch


@torch.no_grad()
def test_auto_counts_the_copy_of_a_table_only_where_there_is_one():
    rows, columns = nn.Embedding(20_000, 64), torch.randn(64, 20_000)

    def chosen(look_up, length):
        tokens = torch.randint(20_000, (length, 4))
        return explain(lambda h, x: ((h + look_up(x)).tanh(), h), torch.zeros(4, 64), tokens).backend

    assert chosen(rows, 64) == "native"
    assert [chosen(lambda x: columns[:, x].T, length) for length in (32, 1000)] == ["torch", "native"]


def test_auto_counts_the_objects_that_each_recording_would_search():
    def chosen(count):
        settings = [{"rate": 0.5} for _ in range(count)]
        return explain(
            lambda h, x: (h * settings[0]["rate"] + x, h), torch.zeros(4), torch.ones(200, 4)
        ).backend

    assert (chosen(1), chosen(1000)) == ("native", "torch")


def test_auto_takes_the_loop_where_that_is_faster():
    cell, gates = nn.GRUCell(32, 64), nn.Conv2d(64, 64, 3, padding=1)

    def gru(length):
        return explain(lambda h, x: (cell(x, h),) * 2, torch.zeros(4, 64), torch.zeros(length, 4, 32))

    assert [(gru(length).native, gru(length).backend) for length in (8, 200)] == [
        (True, "torch"),
        (True, "native"),
    ]
    images = torch.zeros(100, 8, 64, 16, 16)
    heavy = explain(lambda h, x: (gates(h + x), None), images[0], images)
    assert (heavy.backend, heavy.left_to_torch[0]) == ("torch", "aten.convolution.default")
    assert "large operators" in str(heavy)


def test_no_module_of_scan_imports_itself_by_way_of_others():
    root, imports = Path(blocksparse.__file__).parent, {}
    for path in root.glob("_scan/**/*.py"):
        imports[path] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                files = [base / each.name for each in node.names] + [base]
                imports[path] |= {
                    each.with_suffix(".py") for each in files if each.with_suffix(".py").exists()
                }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) >= len(imports)
