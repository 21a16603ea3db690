"""Records a step's backward: each of its autograd nodes is called on placeholders, to be wired up later at will.

Using torch's own derivatives is what keeps `detach`, `no_grad` and custom Functions right.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private as private
from ..errors import Declined
from .autograd_graph import call_node, edges_from, may_take_none, zero_gradient
from .effects import StepRecorder
from .functions import FunctionWatcher
from .trace import NodeCall, Slot


class Backward(NamedTuple):
    # For each output, where its gradient goes.
    seeds: tuple[Slot | None, ...] = ()
    node_calls: tuple[NodeCall, ...] = ()


def _call(node: Any, placeholders: list[Tensor | None]) -> list[Tensor | None]:
    try:
        return call_node(node, placeholders)
    except (Declined, MemoryError):
        raise
    except Exception as error:
        raise Declined(f"{node.name()} fails: {error}") from error


def _check_gradient(node: Any, gradient: Tensor, like: Tensor) -> None:
    """Autograd's own check, which it makes only when the backward is run."""
    extents = zip(like.shape[::-1], gradient.shape[::-1], strict=False)
    fits = like.ndim <= gradient.ndim and all(wanted in (1, given) for wanted, given in extents)
    if not fits or not (gradient.is_floating_point() or gradient.is_complex() == like.is_complex()):
        raise Declined(
            f"{node.name()} gives a {gradient.dtype} gradient of shape {tuple(gradient.shape)} "
            f"for a {like.dtype} tensor of shape {tuple(like.shape)}"
        )


def record_backward(
    recorder: StepRecorder,
    nodes: list[Any],
    inputs: Mapping[Hashable, Slot],
    outputs: list[Hashable],
    first_node: int,
) -> Backward:
    """`inputs` and `outputs` are edges. Autograd numbered the step's own nodes from `first_node` on."""
    recorder.is_strict, recorder.allows_effects = True, False
    recorder.protect_all()
    if any(map(may_take_none, nodes)):
        raise Declined("an autograd Function with several outputs uses set_materialize_grads")
    # An operator would read such an item, which lowering refuses. A Function may only give it a gradient.
    if (
        recorder.indexed.have_moved()
        and any(map(private.custom_function, nodes))
        and any(node.name().startswith("AsStridedBackward") for node in nodes)
    ):
        raise Declined(
            "an autograd Function may get an item that was indexed by a tensor, after a write to its tensor"
        )
    # A leaf that the step made, as it does for `autograd.grad`, takes a gradient that nobody can ask for.
    own_leaves = {id(tensor) for tensor in recorder.tensors} - {
        id(recorder.tensor(s)) for s in recorder.captured
    }
    destinations: dict[Hashable, Slot | None] = {None: None, **dict.fromkeys(own_leaves), **inputs}
    edges = [edges_from(node) for node in nodes]
    for edge in [*outputs, *(edge for own in edges for edge in own)]:
        if edge in destinations:
            continue
        if not isinstance(edge, tuple) or private.node_number(edge[0]) < first_node:
            raise Declined(
                "a gradient flows past the step's own operations, as when it writes to a view from outside"
            )
        placeholder = zero_gradient(private.node_inputs(edge[0])[edge[1]], recorder.device)
        assert placeholder is not None
        destinations[edge] = recorder.add(placeholder)

    node_calls = []
    with torch.no_grad(), private.without_autocast(), recorder, FunctionWatcher(recorder, {}):
        for node, own in zip(nodes, edges, strict=True):
            ends = [(node, index) for index in range(len(private.node_inputs(node)))]
            slots = [None if edge in inputs else destinations.get(edge) for edge in ends]
            start = len(recorder.calls)
            recorder.pending_index = recorder.indexed.index_of_node.get(node)
            returned = _call(node, [None if slot is None else recorder.tensor(slot) for slot in slots])
            gradients = tuple(
                (recorder.slot(gradient), destination)
                for gradient, edge in zip(returned, own, strict=True)
                if gradient is not None and (destination := destinations[edge]) is not None
            )
            for gradient, destination in gradients:
                _check_gradient(node, recorder.tensor(gradient), recorder.tensor(destination))
            node_calls.append(
                NodeCall(tuple(filter(None, slots)), range(start, len(recorder.calls)), gradients)
            )
    return Backward(tuple(destinations[edge] for edge in outputs), tuple(node_calls))
