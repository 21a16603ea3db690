"""A module's scan as one operator of a graph that dynamo is tracing.

The step is not traced. It is recorded on made-up inputs while the graph is built, and the operator is given the
compiled step. Dynamo is made to read every attribute of the step's modules, so that it builds the graph again when one
of them changes.
"""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

from collections import deque
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import torch_private as private
from ..capture.holders import slot_names
from ..capture.reach import SCALARS, own_classes
from ..errors import Declined
from ..plain import PlainLoop
from ..problem import Problem
from ..recordings import Recordings
from ..trees import Leaves, Nesting, filled

_MADE_UP_STEPS = 4
_CONSTANTS = type, torch.dtype, Enum, FunctionType, BuiltinFunctionType, MethodType
_IDLE_FIELDS = (private.IDLE_MODULE_FIELDS - {"training"}) | private.RNN_CACHES


def _kind(shape: Any, like: Tensor) -> tuple[Any, ...]:
    return tuple([private.as_constant(size) for size in shape]), like.dtype, like.device, like.requires_grad


@private.constant_in_graph
def _class_attributes(kind: type) -> tuple[str, ...]:
    """The slots of its instances, and the data of the user's classes, which an instance may come to hide."""
    data = [
        name
        for base in own_classes(kind)
        for name, each in vars(base).items()
        if not (name.startswith(("__", "_abc_")) or callable(each) or hasattr(each, "__get__"))
    ]
    return *slot_names(kind), *data


def _survey(thing: Any, tensors: Leaves, unseen: list[str], owners: tuple[Any, ...] = ()) -> Any:
    """All that can be seen of an object, as constants. Its tensors are added to `tensors`."""

    def each_of(things: Any, inside: tuple[Any, ...] = owners) -> tuple[Any, ...]:
        return tuple([_survey(each, tensors, unseen, inside) for each in things])

    if isinstance(thing, (np.ndarray, np.generic)):
        unseen.append("an attribute of the step is NumPy's; make it a Python number or a tensor")
        return None
    if isinstance(thing, Tensor):
        tensors.append(thing)
        return _kind(thing.shape, thing), tuple([private.as_constant(each) for each in thing.stride()])
    if isinstance(thing, (bool, int, float)):
        return private.as_constant(thing)
    if isinstance(thing, Recordings):
        return None
    if isinstance(thing, (tuple, list, set, frozenset, deque)):
        return each_of(thing)
    if isinstance(thing, dict):
        return tuple(thing), each_of(thing.values())
    if isinstance(thing, partial):
        return each_of((thing.func, thing.args, thing.keywords))
    if type(thing) in SCALARS or isinstance(thing, _CONSTANTS):
        return thing
    if any(type(owner) is type(thing) and owner is thing for owner in owners):
        return None
    # From the dictionary, since dynamo may put no guard on hooks that are read as attributes.
    found = {name: each for name, each in getattr(thing, "__dict__", {}).items() if name not in _IDLE_FIELDS}
    for name in _class_attributes(type(thing)):
        found[name] = getattr(thing, name, None)
    return type(thing), tuple(found), each_of(found.values(), (*owners, thing))


def _describe(nesting: Nesting, kinds: list[Any]) -> tuple[Any, ...]:
    others = [(place, private.as_constant(each)) for place, each in nesting.others.items()]
    return nesting.outline, tuple(others), tuple(kinds)


def _made_up(described: tuple[Any, ...], generator: torch.Generator) -> Any:
    outline, others, kinds = described
    leaves: list[Any] = []
    for shape, dtype, device, requires_grad in kinds:
        # Between 0 and 1, most functions are defined. Integers become 0, which is safe to index with.
        values = 0.25 + 0.5 * torch.rand(shape, generator=generator, device="cpu")
        leaves.append(values.to(device, dtype).requires_grad_(requires_grad))
    for place, other in others:
        leaves.insert(place, other)
    return filled(outline, iter(leaves))


def _compile(step: torch.nn.Module, recordings: Recordings, surveyed: Any, trees: Any, options: Any) -> Any:
    from .. import ops  # noqa: F401 (importing it defines the operators)
    from ..capture.probe import Probe
    from ..lower.calls import rules_for
    from ..native import checked_engine
    from ..prepare import cache, prepare

    tensors: Leaves = []
    if _survey(step, tensors, []) != surveyed:
        raise Declined("the compiled function changes an attribute of the step before it calls the layer")
    generator, (rows, out_dim, checkpoint) = torch.Generator("cpu"), options
    init, xs, args = (_made_up(each, generator) for each in trees)
    lengths = None if rows is None else torch.full((rows,), _MADE_UP_STEPS)
    problem = Problem(
        step, init, xs, args, steps=_MADE_UP_STEPS, lengths=lengths, out_dim=out_dim, checkpoint=checkpoint
    )
    problem.hold_finished_rows()
    probe = Probe(PlainLoop(problem), rules_for)
    try:
        bound = prepare(probe, checked_engine(problem, "auto"))
    finally:
        probe.undo()
    if bound is None or bound.homes or probe.has_set_up:
        raise Declined("the step changes its attributes or buffers, which one operator cannot")
    if bound.start:
        raise Declined("the first step differs from the others")
    trace, default = bound.step.trace, private.default_generator(bound.step.trace.device)
    if any(call.operator is torch.ops.aten.narrow.Tensor and not call.args[3] for call in trace.calls):
        raise Declined("a window is empty at the made-up index 0, as one that looks back is")
    if any(
        private.generator_id(each) != private.generator_id(default) for each in bound.constants.generators
    ):
        raise Declined("the step draws from a generator of its own")

    places = {id(each): at for at, each in reversed(list(enumerate(tensors + problem.args)))}
    outside = [each for each in bound.captured if id(each) not in places]
    places |= {id(each): len(tensors + problem.args) + at for at, each in enumerate(outside)}
    text = bound.step.to_json()
    cache.put(text, bound.step)
    ys = [trace.type(slot) for slot in trace.outputs[len(trace.carries) :]]
    return (
        text,
        tuple(bound.constants.numbers),
        # Dynamo can guard on tensors and types only where it finds them as attributes.
        recordings.lend((outside, list(bound.constants.fresh), problem.y.outline)),
        tuple(places[id(each)] for each in bound.captured),
        tuple(trace.type(slot).dtype.is_complex for slot in trace.outputs),
        tuple(
            problem.stack_axis(at, y.shape) for at, y in enumerate(ys) for _ in range(1 + y.dtype.is_complex)
        ),
        tuple(problem.y.others),
    )


@private.constant_in_graph
def _compiled_or_reason(*arguments: Any) -> Any:
    try:
        with private.outside_tracing():
            return _compile(*arguments)
    except Declined as refusal:
        return str(refusal)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        return f"the step fails on made-up inputs ({error})"


@private.constant_in_graph
def _hides_weights(step: Any) -> bool:
    return not private.compiles_rnns() and any(isinstance(each, torch.nn.RNNBase) for each in step.modules())


@private.constant_in_graph
def _has_parametrizations(step: Any) -> bool:
    return any(map(torch.nn.utils.parametrize.is_parametrized, step.modules()))


def _planes(tensors: Leaves) -> Leaves:
    return [plane for each in tensors for plane in ((each.real, each.imag) if each.is_complex() else (each,))]


def run_as_operator(problem: Problem, recordings: Recordings) -> tuple[Any, Any] | str:
    """The scan's result, or why it cannot be an operator."""
    if not private.DYNAMO_LISTS_ATTRIBUTES:
        return "before torch 2.12, dynamo cannot watch all of a module's attributes"
    if not torch.compiler.is_dynamo_compiling():
        return "dynamo has given this call up, after a graph break"
    step, tensors = problem.user_step, []  # type: ignore[var-annotated]
    args = step.args or Nesting("args", (), ())
    if not all(type(each) in SCALARS or isinstance(each, (int, float)) for each in args.others.values()):
        return "a further argument is neither a tensor, a number nor a tuple of them"
    if _hides_weights(step.function):
        return "dynamo reads nn.LSTM, nn.GRU and nn.RNN only with torch._dynamo.config.allow_rnn = True"
    if _has_parametrizations(step.function) and private.caches_parametrizations():
        return "parametrize.cached() keeps weights where the graph cannot read them"
    trees = (
        _describe(step.carry, [_kind(leaf.shape, leaf) for leaf in problem.init]),
        _describe(step.x, [_kind((_MADE_UP_STEPS, *leaf.shape[1:]), leaf) for leaf in problem.xs]),
        _describe(args, [_kind(leaf.shape, leaf) for leaf in problem.args]),
    )
    rows = None if problem.lengths is None else private.as_constant(problem.lengths.shape[0])
    options = rows, problem.out_dim, problem.checkpoint
    unseen: list[str] = []
    surveyed = _survey(step.function, tensors, unseen)
    found = unseen[0] if unseen else _compiled_or_reason(step.function, recordings, surveyed, trees, options)
    if isinstance(found, str):
        return found
    text, numbers, loan, sources, are_complex, axes, nones = found
    outside, fresh, outline = getattr(recordings, loan)
    problem.hold_finished_rows()
    tensors += [*problem.args, *outside]
    inputs = _planes([*problem.init, *problem.xs, *[tensors[at] for at in sources]])
    options = text, list(numbers), problem.length, problem.reverse, list(axes)  # type: ignore[assignment]
    planes = iter(torch.ops.blocksparse.scan(inputs, list(fresh), torch.empty(()), *options))
    outputs = [torch.complex(next(planes), next(planes)) if flag else next(planes) for flag in are_complex]
    carry, ys = outputs[: len(problem.init)], outputs[len(problem.init) :]
    for place in nones:
        ys.insert(place, None)
    return step.carry.unflatten(carry), filled(outline, iter(ys))
