"""The recordings that a module keeps, so that a call is a few comparisons and a run."""

import itertools
from collections import deque
from collections.abc import Hashable
from inspect import getattr_static
from operator import attrgetter
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import torch_private as private
from .capture.holders import OPAQUE
from .capture.reach import SCALARS, Search, Unwatched, own_classes, shared_generators
from .capture.recording import InPlace
from .capture.state import Snapshot
from .problem import Problem
from .step import memory_orders, signature
from .trees import Leaves, Nesting

if TYPE_CHECKING:
    from .capture.probe import Probe
    from .prepare import Bound

_MOST_SETTINGS = 16
# For one setting, such as in training and in evaluation.
_MOST_STATES = 4

_loans = itertools.count()


_forward, _code = attrgetter("__class__.forward"), attrgetter("__code__")


def _layouts(tensors: Leaves) -> list[Hashable]:
    return [*map(signature, tensors), *map(torch.Tensor.stride, tensors)]


def _by_value_or_id(thing: Any) -> Hashable:
    """An entry keeps the objects of its setting alive, so their ids are not used again."""
    return repr(thing) if type(thing) in SCALARS else id(thing)


def setting_of(problem: Problem) -> Hashable:
    """All that decides what the step does, but for the objects that it is made of."""
    step = problem.user_step
    parts: list[Any] = [problem.checkpoint, problem.stops, torch.is_grad_enabled(), torch.get_default_dtype()]
    parts += private.ambient_modes(problem.init), private.caches_parametrizations()
    parts.append(torch.backends.mha.get_fastpath_enabled())
    parts += map(_by_value_or_id, problem.roots.values())
    for nesting in step.carry, step.x, step.args:
        if nesting is None or nesting.is_bare:
            parts.append(nesting is None)
        else:
            parts += nesting.key(), *map(_by_value_or_id, nesting.others.values())
    parts += map(signature, problem.init)
    for leaf in problem.xs:
        parts += leaf.shape[1:], leaf.dtype, leaf.device, leaf.requires_grad
    return *parts, *_layouts(problem.args)


def _has_methods(kind: Any) -> bool:
    return issubclass(kind, torch.nn.Module) or bool(own_classes(kind))


class _Reached(NamedTuple):
    """The objects within a step's reach that can change with no assignment to any attribute or item."""

    # A step may read the shape or the dtype of a tensor that it does not compute with.
    tensors: Leaves
    # Those whose `.grad` it may read.
    leaves: Leaves
    instances: list[Any]
    modules: list[torch.nn.Module]
    # A notebook's autoreload gives them new code.
    functions: list[FunctionType]

    @staticmethod
    def of(search: Search, tensors: Leaves) -> "_Reached":
        found: list[Any] = list(search.found.values())
        instances = [each for each in found if _has_methods(type(each))]
        return _Reached(
            tensors,
            [each for each in tensors if each.is_leaf] if "grad" in search.names else [],
            instances,
            [each for each in instances if callable(getattr_static(type(each), "forward", None))],
            [each for each in found if type(each) is FunctionType],
        )

    def read(self) -> list[Any]:
        state = [*_layouts(self.tensors), *map(type, self.instances)]
        state += *map(_forward, self.modules), *map(_code, self.functions)
        return state + [each.grad is None for each in self.leaves] if self.leaves else state


class _Entry(NamedTuple):
    # Without the tensors of the call that it came from.
    bound: "Bound"
    snapshot: Snapshot
    reached: _Reached
    reached_state: list[Any]
    # By the position of a captured tensor that is an argument: which.
    arguments: dict[int, int]
    hidden_kinds: list[Hashable]
    # Of the carries and of a slice, if the step follows their layouts.
    orders: list[list[int]]
    places: set[Hashable]
    y: Nesting | None
    roots: dict[str, Any]

    def holds(self) -> bool:
        if not self.snapshot.is_current():
            swaps, others = self.snapshot.changes()
            if others or any(swap.place.identity not in self.places for swap in swaps):
                return False
        return self.reached.read() == self.reached_state

    def bind(self, problem: Problem) -> "Bound | None":
        bound = self.bound
        hidden = [homes[0].get() for homes in bound.homes] if bound.homes else []
        if hidden:
            flags = bound.needs_grad[len(problem.init) :]
            if (
                _hidden_kinds(hidden) != self.hidden_kinds
                or any(
                    leaf.requires_grad > flag
                    for leaf, flag in zip(hidden, flags, strict=True)
                    if torch.is_grad_enabled()
                )
                or any(
                    home.get() is not leaf
                    for homes, leaf in zip(bound.homes, hidden, strict=True)
                    for home in homes
                )
            ):
                return None
        if self.orders and _orders(problem.init + hidden, problem) != self.orders:
            return None
        captured = bound.captured
        if self.arguments:
            captured = [
                problem.args[self.arguments[at]] if at in self.arguments else each
                for at, each in enumerate(captured)
            ]
        problem.known_y = self.y
        return bound.given(problem.init + hidden, captured)


def _orders(carries: Leaves, problem: Problem) -> list[list[int]]:
    return memory_orders(carries + [leaf[0] for leaf in problem.xs])


def _hidden_kinds(tensors: Leaves) -> list[Hashable]:
    return [(each.shape, each.dtype, each.device, private.is_plain(each)) for each in tensors]


class Recordings(Unwatched):
    """A copy or a pickle of it is empty.

    With `is_implicit`, the user has not asked for it, and must notice nothing. Their own code may read anything, so
    only a step that is all torch's is kept, and a short call that no engine can run gives no warning.
    """

    def __init__(self, is_implicit: bool = False) -> None:
        self.is_implicit = is_implicit
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recordings, (self.is_implicit,)

    def clear(self) -> None:
        # Each is replaced whole and never changed, so that threads need no lock.
        self._entries: dict[Hashable, tuple[_Entry, ...]] = {}
        # The last settings in which no recording could be kept.
        self.declined: deque[Hashable] = deque(maxlen=_MOST_SETTINGS)
        for name in [name for name in vars(self) if name.startswith("lent_")]:
            delattr(self, name)

    def lend(self, things: object) -> str:
        """Make something an attribute, for a compiled graph to read. The graph is built again once it is cleared."""
        name = f"lent_{next(_loans)}"
        setattr(self, name, things)
        return name

    def find(self, setting: Hashable, problem: Problem) -> "Bound | None":
        for entry in self._entries.get(setting, ()):
            if entry.holds() and (bound := entry.bind(problem)) is not None:
                return bound
        return None

    def forget(self, setting: Hashable) -> None:
        self._entries = {key: entries for key, entries in self._entries.items() if key != setting}

    def can_watch(self, probe: "Probe") -> bool:
        search = probe.snapshot.search
        return search is not None and not search.is_cut and not (self.is_implicit and search.has_user_code)

    def keep(self, setting: Hashable, bound: "Bound", probe: "Probe") -> bool:
        """False if the step depends on something that later calls could not check."""
        problem, snapshot = probe.loop.problem, probe.snapshot
        held, places = set(snapshot.tensors()), {id(tensor): at for at, tensor in enumerate(problem.args)}
        arguments = {at: places[id(each)] for at, each in enumerate(bound.captured) if id(each) in places}
        fixed = [each for at, each in enumerate(bound.captured) if at not in arguments]
        changed = [homes[0].tensor for homes in bound.homes if isinstance(homes[0], InPlace)]
        flags = zip(problem.init, bound.needs_grad, strict=False)
        if (
            not self.can_watch(probe)
            or not held.issuperset(map(id, fixed + changed))
            or not held.isdisjoint(places)
            or probe.changes_what_it_replaces
            or (torch.is_grad_enabled() and any(leaf.requires_grad > flag for leaf, flag in flags))
        ):
            return False
        # The step was seen to leave random generators and iterators alone, so what others do with them is no matter.
        holders = [
            each
            for each in snapshot.holders
            if not each.is_global and each.access is not OPAQUE and each.root not in shared_generators()
        ]
        watched, hidden = Snapshot(holders), [homes[0].get() for homes in bound.homes]
        tensors = watched.tensors() | dict(zip(map(id, fixed), fixed, strict=True))
        for each in hidden:
            tensors.pop(id(each), None)
        assert snapshot.search is not None
        reached = _Reached.of(snapshot.search, list(filter(private.is_plain, tensors.values())))
        entry = _Entry(
            bound=bound._replace(
                start=0,
                carries=[],
                captured=[
                    torch.empty(0) if at in arguments else each for at, each in enumerate(bound.captured)
                ],
                generator_states=None,
            ),
            snapshot=watched,
            reached=reached,
            reached_state=reached.read(),
            arguments=arguments,
            hidden_kinds=_hidden_kinds(hidden),
            orders=_orders(bound.carries, problem) if bound.follows_layouts else [],
            places={home.identity for homes in bound.homes for home in homes},
            y=problem.user_step.y,
            roots=problem.roots,
        )
        others = [pair for pair in self._entries.items() if pair[0] != setting][1 - _MOST_SETTINGS :]
        self._entries = dict([*others, (setting, (entry, *self._entries.get(setting, ()))[:_MOST_STATES])])
        return True
