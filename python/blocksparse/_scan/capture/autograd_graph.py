"""Walks the autograd graph between some outputs and some inputs, and calls its nodes one by one.

`torch.autograd.grad` would not give this *local* derivative: it walks on behind the inputs, so that one which
depends on another is counted twice, and it fires the user's hooks.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import torch_private as private

# An autograd node, and which of its inputs.
Edge = tuple[Any, int]
Result = TypeVar("Result")


def _identity(edge: Edge) -> Hashable:
    leaf = getattr(edge[0], "variable", None) if private.custom_function(edge[0]) is None else None
    return edge if leaf is None else id(leaf)


def edge_of(tensor: Tensor) -> Hashable:
    """Where a tensor's gradient goes: an `Edge`, or the id of a leaf."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def edges_from(node: Any) -> list[Hashable]:
    """Where the gradients that `call_node` returns go."""
    return [_identity(edge) for edge in node.next_functions if edge[0] is not None]


def nodes_between(outputs: Iterable[Hashable], inputs: Any) -> list[Any]:
    """The nodes from the edges `outputs` back to the edges `inputs`, each after all that feed it."""

    def inner(edges: Iterable[Any]) -> list[Any]:
        return [edge[0] for edge in edges if isinstance(edge, tuple) and edge not in inputs]

    roots = list(dict.fromkeys(inner(outputs)))
    following: dict[Any, list[Any]] = {}
    unvisited = list(roots)
    while unvisited:
        node = unvisited.pop()
        if node not in following:
            following[node] = inner(edges_from(node))
            unvisited += following[node]
    waiting = Counter(node for nodes in following.values() for node in nodes)
    order = [node for node in roots if not waiting[node]]
    for node in order:
        for later in following[node]:
            waiting[later] -= 1
            if not waiting[later]:
                order.append(later)
    return order


def outside_backward(work: Callable[[], Result]) -> Result:
    """Run something that calls nodes. During `torch.autograd.grad`, a node skips every gradient that that call has
    not asked for; so the work is moved into a nested `backward`, which asks for all."""
    if not private.in_backward():
        return work()
    results, grad_enabled = [], torch.is_grad_enabled()
    trigger = torch.zeros((), device="cpu", requires_grad=True)
    trigger.register_hook(lambda _: results.append(torch.set_grad_enabled(grad_enabled)(work)()))
    trigger.backward()
    return results[0]


def zero_gradient(metadata: Any, device: torch.device) -> Tensor | None:
    try:
        return torch.zeros(metadata.shape, dtype=metadata.dtype, device=device)
    except RuntimeError:
        return None


def may_take_none(node: Any) -> bool:
    """Whether a Function may want `None` for a missing gradient. Its context does not tell, so its code must."""
    function = private.custom_function(node)
    if function is None or len(private.node_inputs(node)) < 2:
        return False
    codes = [
        getattr(inspect.unwrap(getattr(function, name)), "__code__", None)
        for name in ("forward", "setup_context")
    ]
    return any(code is not None and "set_materialize_grads" in code.co_names for code in codes)


def call_node(node: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One gradient for each of `edges_from(node)`, not yet summed to its shape or cast to its dtype."""
    if private.custom_function(node) is None:
        returned, wanted = node(*gradients), [edge[0] is not None for edge in node.next_functions]
    else:
        device = next((each.device for each in gradients if each is not None), torch.device("cpu"))
        zeros = (zero_gradient(each, device) for each in private.node_inputs(node))
        given = [
            zero if gradient is None else gradient for gradient, zero in zip(gradients, zeros, strict=True)
        ]
        returned, wanted = node.apply(*given), node.needs_input_grad
    returned = returned if isinstance(returned, tuple) else (returned,)
    if len(returned) < len(wanted) or any(each is not None for each in returned[len(wanted) :]):
        raise RuntimeError(f"{node.name()} returned {len(returned)} gradients for {len(wanted)} inputs")
    gradients = [gradient for gradient, is_wanted in zip(returned, wanted, strict=False) if is_wanted]
    if not all(each is None or isinstance(each, Tensor) for each in gradients):
        raise TypeError(f"{node.name()} returned a gradient that is no tensor")
    # A node has an edge for each input that is a tensor.
    unwanted = sum(each is not None for each in returned) - sum(each is not None for each in gradients)
    if unwanted > len(node.next_functions) - len(gradients):
        raise RuntimeError(f"{node.name()} returned a gradient for an input that is no tensor")
    return gradients


def local_gradients(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradient of each of `inputs`, holding the others fixed. It is differentiable in grad mode."""
    examples = {edge_of(tensor): tensor for tensor in inputs if tensor.requires_grad}
    totals: dict[Any, Tensor] = {}

    def add(edge: Any, gradient: Tensor | None) -> None:
        if gradient is not None and (edge in examples or isinstance(edge, tuple)):
            like = examples[edge] if edge in examples else private.node_inputs(edge[0])[edge[1]]
            gradient = gradient.sum_to_size(like.shape).to(like.dtype)
            totals[edge] = totals[edge] + gradient if edge in totals else gradient

    for output, cotangent in zip(outputs, cotangents, strict=True):
        add(edge_of(output), cotangent if output.requires_grad else None)
    for node in nodes_between(list(totals), examples):
        gradients = [totals.pop((node, index), None) for index in range(len(private.node_inputs(node)))]
        if any(gradient is not None for gradient in gradients):
            for edge, gradient in zip(edges_from(node), call_node(node, gradients), strict=True):
                add(edge, gradient)
    return [totals.pop(edge_of(tensor), None) if tensor.requires_grad else None for tensor in inputs]
