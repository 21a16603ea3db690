"""Runs a bound step in place of the rest of a plain loop, and leaves behind what the loop would."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from .._backend import UnsupportedError
from . import torch_private as private
from .capture.effects import set_states, states_of
from .capture.probe import Probe
from .capture.recording import InPlace, put
from .errors import Declined
from .lower.calls import rules_for
from .plain import PlainLoop
from .prepare import Bound
from .problem import Problem
from .run.passes import Passes
from .run.second_order import InPlainTorch, Rerun
from .run.stretches import run_stretches
from .sequences import concatenated
from .step import FlatStep
from .trees import Leaves


def _own_step(problem: Problem, bound: Bound) -> tuple[Rerun, Leaves]:
    """The user's step as a function of all carries, provided that it still does what it did."""
    count, trace = len(problem.init), bound.step.trace

    def refuse(cause: str) -> UnsupportedError:
        return UnsupportedError(
            f'scan cannot take this backward in plain torch: {cause}. Pass backend="torch".'
        )

    if any(isinstance(homes[0], InPlace) for homes in bound.homes):
        raise refuse("the step changes a tensor in place")

    def step(carries: Leaves, x: Leaves, run: FlatStep = problem.step) -> Leaves:
        now = [homes[0].get() for homes in bound.homes]
        try:
            _put(bound, carries[count:])
            carry, y = run(carries[:count], x, problem.args)
            return carry + [homes[0].get() for homes in bound.homes] + y
        finally:
            _put(bound, now)

    def compare(carry: Leaves, x: Sequence[Tensor], args: Leaves) -> tuple[Leaves, Leaves]:
        again = Probe(PlainLoop(problem), rules_for).watch(problem.step, (carry, list(x), args))
        if any(again.results_need_grad()):
            again.record_backward()
        if tuple(again.recorder.calls) != trace.calls or list(map(id, again.captured())) != list(
            map(id, bound.captured)
        ):
            raise refuse("it runs other operations now than in the forward pass, or on other weights")
        if repr(again.recorder.numbers) != repr(list(bound.constants.numbers)):
            raise refuse("it uses different Python numbers now than in the forward pass")
        return again.new_carry, again.y

    pairs = zip(bound.carries, bound.needs_grad, strict=True)
    samples = [leaf.detach().clone().requires_grad_(flag).clone() for leaf, flag in pairs]
    step(samples, [leaf[problem.time_of(bound.start)] for leaf in problem.xs], compare)
    return step, bound.captured


def _put(bound: Bound, values: Leaves) -> None:
    for homes, value in zip(bound.homes, values, strict=True):
        put(homes, value)


def _check_inputs_stay(bound: Bound, problem: Problem) -> None:
    changed = [homes[0].tensor for homes in bound.homes if isinstance(homes[0], InPlace)]
    read = [*problem.xs, *(each for each in problem.args if any(each is other for other in bound.captured))]
    if any(private.share_memory(each, other) for each in changed for other in read):
        raise Declined("the step changes a tensor that shares its memory with xs or an argument")


def run_bound(bound: Bound, loop: PlainLoop, backend: str) -> tuple[Leaves, Leaves]:
    """If it raises, all is as it was, and `loop` can go on."""
    problem, step, start = loop.problem, bound.step, bound.start
    count, trace, generators = len(problem.init), step.trace, bound.constants.generators
    if bound.homes:
        _check_inputs_stay(bound, problem)
    ys = trace.outputs[len(trace.carries) :]
    axes = (0,) * len(ys)
    if problem.out_dim:
        axes = tuple([problem.stack_axis(index, trace.type(slot).shape) for index, slot in enumerate(ys)])
    passes = Passes(step, bound.engine, bound.constants, problem.length - start, problem.reverse, axes)
    in_torch = partial(
        InPlainTorch, backend, partial(_own_step, problem, bound) if trace.has_own_derivatives else None
    )
    now = states_of(generators) if generators else []
    try:
        if bound.generator_states:
            set_states(generators, bound.generator_states)
        carries, stacks = run_stretches(passes, bound.carries, loop.xs_from[start], bound.captured, in_torch)
    except BaseException as error:
        set_states(generators, now)
        if isinstance(error, Declined):
            error.located(bound.lines)
        raise
    if bound.homes:
        _put(bound, carries[count:])
    if start:
        pairs = zip(loop.stacked(start), stacks, strict=True)
        stacks = [concatenated(pair[:: -1 if problem.reverse else 1], problem.out_dim) for pair in pairs]
    return carries[:count], stacks
