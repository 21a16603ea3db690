"""The nodes that one call needs, as a function of one step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from .._scan.torch_private import is_autocast
from .nodes import Node, PrevTensorRef
from .trees import leaves

Values = tuple[Any, ...]


class Program:
    """Computes `emitted`, the targets of its references and the end from the references and `sources`."""

    def __init__(
        self,
        nodes: Mapping[str, Node],
        function_of: Callable[[Node], Callable[..., Any]],
        emitted: Sequence[Node],
        also_needed: Iterable[Node],
        end: tuple[Node, bool] | None,
        start_of: Callable[[PrevTensorRef], Any],
    ) -> None:
        self.emitted = emitted
        self.end = None if end is None else end[0]
        self.include_eos = end is None or end[1]
        needed = _reachable(nodes, [*emitted, *also_needed, *([self.end] if self.end else [])])
        self.refs = [node for node in needed if isinstance(node, PrevTensorRef)]
        self.init = tuple(map(start_of, self.refs))
        # Under autocast the first step may change a dtype, and scan holds the others to that.
        self.keeps_dtypes = not is_autocast([leaf for leaf in leaves(self.init) if isinstance(leaf, Tensor)])
        self._kinds = _kinds(self.keeps_dtypes, self.init)
        self.inputs = [node for node in needed if node._kind == "input"]
        # The step index, if it is needed, comes last.
        self.uses_step = nodes["step"] in needed
        self._sources = self.inputs + [nodes["step"]] * self.uses_step
        self._targets = [nodes[ref.target] for ref in self.refs]
        self._layers = [(node, function_of(node)) for node in needed if node._kind == "layer"]

    def outline(self) -> list[Any]:
        """All that a call depends on, with each node as its name."""
        groups = self._sources, self.refs, self._targets, self.emitted, [self.end] if self.end else []
        layers = [
            (node.name, function, _names(node._args), _names(node._kwargs)) for node, function in self._layers
        ]
        return [*map(_names, groups), self.include_eos, self.uses_step, layers]

    def __call__(self, states: Values, sources: Values) -> tuple[Values, Values, Any]:
        """The next states, the emitted values and the end's value."""
        values: dict[Node, Any] = dict(zip(self._sources, sources, strict=True))
        values.update(zip(self.refs, states, strict=True))

        read = partial(_read, values)
        for node, function in self._layers:
            try:
                keywords = {key: read(argument) for key, argument in node._kwargs.items()}
                values[node] = function(*map(read, node._args), **keywords)
            except Exception as error:
                error.add_note(f"in the loop's layer {node.name!r}")
                raise
        new_states = tuple([values[target] for target in self._targets])
        for ref, old, kinds, new in zip(self.refs, states, self._kinds, new_states, strict=True):
            if _kinds(self.keeps_dtypes, new) != kinds:
                raise ValueError(
                    f"{ref.target!r} is {_describe(new)}, but the initial value of {ref.name!r} is "
                    f"{_describe(old)}; give initial the target's nesting, shape, dtype and device"
                )
        for node in self.emitted:
            if not _holds_tensors(values[node]):
                raise TypeError(
                    f"{node.name!r} is an output, so it must hold tensors, not {_describe(values[node])}"
                )
        return new_states, tuple([values[node] for node in self.emitted]), self.end and values[self.end]


def _read(values: dict[Node, Any], argument: Any) -> Any:
    """A closure that called itself would keep each step's values until the garbage collector ran."""
    return (
        values[argument] if isinstance(argument, Node) else pytree.tree_map(partial(_read, values), argument)
    )


def _names(nodes: Any) -> Any:
    kind = type(nodes)
    if kind is tuple or kind is list:
        return kind(map(_names, nodes))
    if kind is dict:
        return dict(zip(nodes, map(_names, nodes.values()), strict=True))
    return nodes.name if isinstance(nodes, Node) else pytree.tree_map(_names, nodes)


def _reachable(nodes: Mapping[str, Node], roots: list[Node]) -> list[Node]:
    """The roots and all that they depend on, through references too, in order of definition."""
    seen, waiting = set(roots), list(roots)
    while waiting:
        node = waiting.pop()
        for name in node.dependencies:
            if name not in nodes:
                raise ValueError(
                    f"{node.name!r} refers to {name!r}, which is not defined; add that layer, or retarget"
                )
            if nodes[name] not in seen:
                seen.add(nodes[name])
                waiting.append(nodes[name])
    return [node for node in nodes.values() if node in seen]


def _holds_tensors(tree: Any) -> bool:
    return isinstance(tree, Tensor) or all(isinstance(leaf, Tensor | None) for leaf in leaves(tree))


def _kinds(with_dtypes: bool, tree: Any) -> Any:
    """The tree with what must not change between steps for each leaf."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype if with_dtypes else None, tree.device
    of_part = partial(_kinds, with_dtypes)
    if type(tree) is tuple:
        return tuple(map(of_part, tree))
    return type(tree) if pytree.tree_is_leaf(tree) else pytree.tree_map(of_part, tree)


def _describe(tree: Any) -> str:
    def describe(leaf: Any) -> str:
        if not isinstance(leaf, Tensor):
            return type(leaf).__name__
        return f"{leaf.dtype} {list(leaf.shape)}{'' if leaf.is_cpu else f' on {leaf.device}'}"

    return str(pytree.tree_map(describe, tree)).replace("'", "")
