"""The nodes of a loop's graph."""

import functools
from typing import TYPE_CHECKING, Any

from torch.utils import _pytree as pytree

from .trees import leaves

if TYPE_CHECKING:
    from .loop import Loop

PREV = "prev:"


class Node:
    """A value at each step: an input, the step index, a layer's result or a previous value."""

    # Pickles find the class through `Loop`, and so outlive this file.
    __module__ = "blocksparse"
    __qualname__ = "Loop._Node"

    def __init__(
        self, loop: "Loop", kind: str, name: str, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> None:
        self._loop = loop
        self._kind = kind
        self._name = name
        self._args, self._kwargs = args, kwargs or {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def dependencies(self) -> tuple[str, ...]:
        """The names of the nodes that this one is computed from."""
        return tuple(dict.fromkeys(node.name for node in leaves((*self._args, *self._kwargs.values()))))

    def __repr__(self) -> str:
        return f"<{self._kind} {self.name!r}>"


class PrevTensorRef(Node):
    """The value that a node had one step earlier. `Loop.prev` makes the one reference that a target has."""

    __module__ = "blocksparse"

    def __init__(self, loop: "Loop", target: str, initial_keys: Any) -> None:
        super().__init__(loop, "PrevTensorRef", PREV + target)
        # The starting value's tree, with each tensor's name in `loop.initial` for a leaf.
        self._initial_keys = initial_keys

    @property
    def target(self) -> str:
        """The name of the node that this refers to, which may not be defined yet."""
        return self._name.removeprefix(PREV)

    @property
    def dependencies(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def initial(self) -> Any:
        """The value at the first step."""
        return self._initial_in(self._loop)

    @property
    def shape(self) -> Any:
        """The shape of `initial`; for a tree of tensors, a tree of shapes."""
        return pytree.tree_map(lambda tensor: tensor.shape, self.initial)

    @property
    def dtype(self) -> Any:
        """The dtype of `initial`; for a tree of tensors, a tree of dtypes."""
        return pytree.tree_map(lambda tensor: tensor.dtype, self.initial)

    def retarget(self, node: Node | str) -> None:
        """Refer to another node. Users follow, the name moves, and `initial` and its key stay."""
        nodes, target = self._loop._nodes, self._loop._target_name(node)
        if target.endswith(self._name) and not target.removesuffix(self._name).replace(PREV, ""):
            raise ValueError(f"{self._name!r} cannot refer to {target!r}, which is itself; choose a layer")
        # A reference to this one is named after it, and so on for longer delays.
        chain: list[Node] = [self]
        while PREV + chain[-1].name in nodes:
            chain.append(nodes[PREV + chain[-1].name])
        moves = {PREV * (delay + 1) + target: ref for delay, ref in enumerate(chain)}
        for name in moves:
            if name in nodes and nodes[name] not in chain:
                raise ValueError(
                    f"cannot retarget {self._name!r} to {target!r}: {name!r} is taken. Use that reference, "
                    "or retarget it first."
                )
        for name, ref in moves.items():
            ref._name = name
        self._loop._nodes = {node.name: node for node in nodes.values()}

    def _initial_in(self, loop: "Loop") -> Any:
        # Read afresh, since `.to()` and `functional_call` replace the tensors.
        keys, read = self._initial_keys, functools.partial(getattr, loop.initial)
        return read(keys) if isinstance(keys, str) else pytree.tree_map(read, keys)
