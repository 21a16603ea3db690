"""`Loop`: building the graph, and the call that runs it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._scan.explanation import Explanation, explain_problem
from .._scan.problem import Problem
from .._scan.recordings import Recordings
from .._scan.route import enter, solve
from .arguments import check_tensors, read_extent, starting_values
from .nodes import PREV, Node, PrevTensorRef
from .program import Program
from .run import last_frames, pose

Nodes = Node | str | Iterable[Node | str]


class Output(NamedTuple):
    """What a loop returns."""

    stacked: dict[str, Any]
    """By name, `[T, B, ...]` with zeros after each row's end."""
    last: dict[str, Any]
    """By name, `[B, ...]`: each row's value at its own last step."""
    lengths: Tensor
    """int64 `[B]`: the steps that count for each row."""


Output.__module__, Output.__qualname__ = "blocksparse", "Loop._Output"


class Loop(nn.Module):
    """A recurrence written as named layers, which may use any node's value from the previous step.

        loop = Loop()
        x = loop.input("x")
        h = loop.layer("h", cell, x, loop.prev("h", initial=h0))
        out = loop({"x": xs}, stack=[h])

    It registers the modules given to it under their layers' names, and runs on `scan`.
    """

    __module__ = "blocksparse"

    _Node, _Output = Node, Output

    def __init__(self) -> None:
        super().__init__()
        # In order of definition, so that a layer follows the layers that it uses.
        self._nodes: dict[str, Node] = {"step": Node(self, "step", "step")}
        # By layer: its function, or the attribute that holds its module.
        self._functions: dict[str, Callable[..., Any] | str] = {}
        self._end: tuple[Node, bool] | None = None
        self.initial = nn.Module()
        self._recordings = Recordings(is_implicit=True)

    @property
    def step(self) -> Node:
        """The node that holds the step index, an int64 tensor without axes."""
        return self._nodes["step"]

    def input(self, name: str) -> Node:
        """The node that holds each step's slice of `inputs[name]`."""
        if not (isinstance(name, str) and name in self._nodes and self._nodes[name]._kind == "input"):
            self._check_new_name(name)
            self._nodes[name] = Node(self, "input", name)
        return self._nodes[name]

    def layer(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """The node of `function(*args, **kwargs)`. An argument is a node, a name or a tuple of them."""
        self._check_new_name(name)
        if not callable(function):
            raise TypeError(f"layer {name!r} needs a module or a function, got {function!r:.80}")
        args, kwargs = pytree.tree_map(lambda node: self._find(node, f"layer {name!r}"), (args, kwargs))
        if isinstance(function, nn.Module):
            self._functions[name] = key = _free_attribute(self, name)
            self.add_module(key, function)
        else:
            self._functions[name] = function
        self._nodes[name] = Node(self, "layer", name, args, kwargs)
        return self._nodes[name]

    def prev(self, target: Node | str, initial: Any = None) -> PrevTensorRef:
        """The one reference to the previous step's value of `target`, which may be defined later.

        `initial`, needed the first time, is its value at the first step: a tensor or a tree of them.
        """
        name = self._target_name(target)
        ref = self._nodes.get(PREV + name)
        if isinstance(ref, PrevTensorRef):
            if initial is not None and not _is_same(initial, ref.initial):
                raise ValueError(
                    f"{ref.name!r} already has another initial value; leave initial out here, or override it "
                    f"for one call with initial={{{name!r}: ...}}"
                )
            return ref
        if initial is None:
            raise ValueError(f"the first prev({name!r}) needs initial=, its value at the first step")
        check_tensors(f"initial of {PREV + name!r}", initial)
        tensors, spec = pytree.tree_flatten(initial)
        keys = []
        for index, tensor in enumerate(tensors):
            key = name.replace(":", "_") + ("" if spec.is_leaf() else f"_{index}")
            keys.append(_free_attribute(self.initial, key))
            if isinstance(tensor, nn.Parameter):
                self.initial.register_parameter(keys[-1], tensor)
            else:
                self.initial.register_buffer(keys[-1], tensor)
        self._nodes[PREV + name] = ref = PrevTensorRef(self, name, pytree.tree_unflatten(keys, spec))
        return ref

    def end(self, node: Node | str, *, include_eos: bool) -> None:
        """End each row for good once `node`, a boolean `[B]`, is true; `include_eos` counts that step."""
        found = self._find(node, "end")
        if not isinstance(include_eos, bool):
            raise TypeError(f"include_eos must be True or False, got {include_eos!r}")
        if self._end is not None:
            raise ValueError(
                f"this loop already ends on {self._end[0].name!r}; to end on {found.name!r} too, "
                "join both with | in one layer"
            )
        self._end = found, include_eos

    def forward(
        self,
        inputs: Mapping[Any, Any] | None = None,
        *,
        stack: Nodes = (),
        last: Nodes = (),
        lengths: Tensor | Iterable[int] | None = None,
        max_seq_len: int | None = None,
        initial: Mapping[Any, Any] | None = None,
        backend: str = "auto",
    ) -> Output:
        """Run the nodes that `stack`, `last` and the end need, over `inputs` of shape `[T, B, ...]`.

        Each row runs for the shortest of T, its entry in `lengths`, its end and `max_seq_len`.
        `initial` overrides starting values by name, so an earlier call's `last` continues a stream.
        """

        def run(chosen: str) -> Output:
            problem, read = self._pose(inputs, stack, last, lengths, max_seq_len, initial)
            return read(*solve(problem, chosen, self._recordings), chosen == "traced")

        return enter(run, backend)

    def explain(
        self,
        inputs: Mapping[Any, Any] | None = None,
        *,
        stack: Nodes = (),
        last: Nodes = (),
        lengths: Tensor | Iterable[int] | None = None,
        max_seq_len: int | None = None,
        initial: Mapping[Any, Any] | None = None,
        backend: str = "auto",
    ) -> Explanation:
        """How a call with these arguments would run, as `blocksparse.explain` says it of a scan."""
        problem, _ = self._pose(inputs, stack, last, lengths, max_seq_len, initial)
        return explain_problem(problem, backend, self._recordings)

    def _pose(
        self, inputs: Any, stack: Nodes, last: Nodes, lengths: Any, max_seq_len: int | None, initial: Any
    ) -> tuple[Problem, Callable[[Any, Any, bool], Output]]:
        stacked, finals = self._find_all(stack, "stack"), self._find_all(last, "last")
        # A node that has a reference leaves its last value in the carry; the others are read off a stack.
        holders = {node: self._nodes.get(PREV + node.name) for node in finals}
        emitted = list(dict.fromkeys(stacked + [node for node in finals if holders[node] is None]))
        starts = starting_values(self._nodes, self._by_node(initial, "initial"), finals)

        def start_of(node: Node) -> Any:
            if isinstance(node, PrevTensorRef) and node not in starts:
                return node._initial_in(self)
            return starts.get(node)

        held_refs = filter(None, holders.values())
        program = Program(self._nodes, self._function, emitted, held_refs, self._end, start_of)
        given = self._by_node(inputs, "inputs")
        extent = read_extent(given, program.inputs, program.init, lengths, max_seq_len)
        # A name has no dot, so this tells one program of the loop from another.
        names = "..".join(".".join(node.name for node in group) for group in (emitted, program.refs))
        problem, finish = pose(program, given, extent, {"loop": self, "outputs": names, "rows": extent[1]})

        def read(carry: Any, ys: Any, is_traced: bool) -> Output:
            states, stacks, counts = finish(carry, ys, is_traced)
            frames, held = (
                dict(zip(emitted, stacks, strict=True)),
                dict(zip(program.refs, states, strict=True)),
            )
            lasts = {}
            for node, holder in holders.items():
                if isinstance(holder, PrevTensorRef):
                    lasts[node.name] = held[holder]
                else:
                    lasts[node.name] = last_frames(frames[node], counts, start_of(node))
            return Output({node.name: frames[node] for node in stacked}, lasts, counts)

        return problem, read

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_recordings"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_recordings": Recordings(is_implicit=True)})

    def extra_repr(self) -> str:
        lines = []
        for name, node in self._nodes.items():
            if isinstance(node, PrevTensorRef):
                shapes = ", ".join(str(tuple(leaf.shape)) for leaf in pytree.tree_leaves(node.initial))
                undefined = "" if node.target in self._nodes else ", undefined"
                lines.append(f"{name} = prev({node.target}{undefined}), initial {shapes}")
            elif node._kind == "layer":
                function = self._function(node)
                label = getattr(function, "__name__", type(function).__name__)
                lines.append(f"{name} = {label}({', '.join(node.dependencies)})")
            elif node._kind == "input":
                lines.append(f"{name} = input")
        if self._end is not None:
            lines.append(f"end on {self._end[0].name}, include_eos={self._end[1]}")
        return "\n".join(lines)

    def _function(self, layer: Node) -> Any:
        function = self._functions[layer.name]
        return getattr(self, function) if isinstance(function, str) else function

    def _check_new_name(self, name: str) -> None:
        _check_name(name)
        if name.startswith(PREV):
            raise ValueError(
                f"name {name!r} starts with {PREV!r}, which is kept for references; choose another"
            )
        if name in self._nodes:
            raise ValueError(f"name {name!r} is taken by {self._nodes[name]!r}; choose another")

    def _target_name(self, target: Node | str) -> str:
        if isinstance(target, str):
            _check_name(target)
            return target
        return self._find(target, "prev").name

    def _find(self, node: Node | str, user: str) -> Node:
        if isinstance(node, Node):
            if self._nodes.get(node.name) is not node:
                raise ValueError(
                    f"{user} was given {node!r} of another loop; pass a node of this one, or a name"
                )
            return node
        if not isinstance(node, str):
            raise TypeError(
                f"{user} takes nodes or their names, got {type(node).__name__}; a layer's function can "
                "capture a constant"
            )
        if node not in self._nodes:
            raise ValueError(
                f"{user} names {node!r}, which is not defined; the nodes are {list(self._nodes)}"
            )
        return self._nodes[node]

    def _find_all(self, nodes: Nodes, argument: str) -> list[Node]:
        return [self._find(node, argument) for node in ([nodes] if isinstance(nodes, Node | str) else nodes)]

    def _by_node(self, values: Mapping[Any, Any] | None, argument: str) -> dict[Node, Any]:
        if values is None:
            return {}
        if not isinstance(values, Mapping):
            raise TypeError(f"{argument} must be a dict from name to tensor, got {type(values).__name__}")
        found = {self._find(key, argument): value for key, value in values.items()}
        if len(found) < len(values):
            raise ValueError(
                f"{argument} gives a node both by name and by object, in {list(values)}; keep one"
            )
        for node, value in found.items():
            check_tensors(f"{argument}[{node.name!r}]", value)
        return found


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a node's name must be a string, got {name!r:.80}")
    if not name or "." in name:
        raise ValueError(
            f"name {name!r} is empty or holds a dot, which state_dict keys cannot; choose another"
        )


def _free_attribute(module: nn.Module, name: str) -> str:
    while hasattr(module, name):
        name += "_"
    return name


def _is_same(given: Any, held: Any) -> bool:
    """Whether two starting values are interchangeable: the same tensors, or equal constants."""
    (ones, spec), (others, held_spec) = pytree.tree_flatten(given), pytree.tree_flatten(held)
    return spec == held_spec and all(
        one is other
        or (
            type(one) is type(other) is Tensor
            and not (one.requires_grad or other.requires_grad or one.is_meta)
            and (one.dtype, one.device) == (other.dtype, other.device)
            and torch.equal(one, other)
        )
        for one, other in zip(ones, others, strict=True)
    )
