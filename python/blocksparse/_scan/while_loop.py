"""`while_loop`, as a scan whose last carry says which rows go on."""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .errors import ScanError
from .first_step import may_change, settled
from .problem import Problem, carry_nesting, integer
from .route import SHORTEST_RECORDED, enter, solve
from .rows import check_rows, each_by_row, lenders, lent
from .step import Step, kinds_of
from .trees import Nesting

# More steps than any loop will take.
_ENDLESS = 1 << 40


def _goes_on(cond_fn: Callable[[Any], Any], carry: Any) -> Tensor:
    found = cond_fn(carry)
    if isinstance(found, bool):
        return torch.full((), found, device="cpu")
    if not isinstance(found, Tensor) or found.dtype != torch.bool or found.ndim > 1:
        what = (
            f"{found.dtype} of shape {tuple(found.shape)}"
            if isinstance(found, Tensor)
            else type(found).__name__
        )
        raise ScanError(f"cond_fn must return a boolean tensor without axes, or one of shape [B], not {what}")
    return found


def _body(body_fn: Callable[[Any], Any], carry: Nesting) -> Step:
    return Step(lambda state, _: (body_fn(state), None), carry, Nesting("x", (), ()), None)


def _run(cond_fn: Any, body_fn: Any, init: Any, steps: int, backend: str) -> Any:
    carry, is_traced = carry_nesting(init), backend == "traced"
    running = _goes_on(cond_fn, init)
    if running.ndim:
        check_rows(carry, carry.tensors, len(running), may_be_unmade=True, source="the result of cond_fn")
    if not steps or (not is_traced and not running.any()):
        return carry.unflatten([leaf.clone() for leaf in carry.tensors])
    has_rows = running.ndim == 1
    if may_change(carry):
        given = lent(carry.tensors, lenders(running.long())) if has_rows else carry.tensors
        tree, _ = _body(body_fn, carry).call_on_leaves([leaf.clone() for leaf in given], (), [])
        init = settled(carry, tree, running if has_rows else None)
        carry, running, steps = carry_nesting(init), running & _goes_on(cond_fn, init), steps - 1
        if not steps or (not is_traced and not running.any()):
            return init
    # What a row that has stopped evaluates instead of its own state; see `rows.py`.
    idle = lent([leaf.detach() for leaf in carry.tensors], lenders(running.long())) if has_rows else []
    body = _body(body_fn, carry)

    def step(state: tuple[Tensor, ...], _: None) -> tuple[tuple[Tensor, ...], None]:
        old, running = list(state[:-1]), state[-1]
        new, _y = body(each_by_row(running, old, idle) if has_rows else old, (), [])
        new = each_by_row(running, new, old) if has_rows else new
        goes_on = _goes_on(cond_fn, carry.unflatten(new))
        return (
            *new,
            running & goes_on if has_rows and kinds_of([goes_on]) == kinds_of([running]) else goes_on,
        ), None

    roots = {"cond_fn": cond_fn, "body_fn": body_fn, "the numbers in carry": carry.others}

    def run(state: tuple[Tensor, ...], steps: int, backend: str) -> Any:
        rows = len(running) if has_rows else None
        problem = Problem(
            step,
            state,
            None,
            steps=steps,
            stops=True,
            roots=roots,
            made_of=lambda: ("while_loop", cond_fn, body_fn, carry, has_rows, idle),
            is_settled=True,
            ending_rows=rows,
        )
        return solve(problem, backend)[0]

    state = *carry.tensors, running
    if backend == "auto" and steps > SHORTEST_RECORDED:
        # Nothing tells how long the loop will be, and a short one is over before a recording would be.
        state, steps = run(state, SHORTEST_RECORDED, "torch"), steps - SHORTEST_RECORDED
    return carry.unflatten((run(state, steps, backend) if is_traced or state[-1].any() else state)[:-1])


def while_loop(
    cond_fn: Callable[[Any], Tensor],
    body_fn: Callable[[Any], Any],
    init: Any,
    *,
    max_steps: int | None = None,
    backend: str = "auto",
) -> Any:
    """Run `while cond_fn(carry): carry = body_fn(carry)`, and return the last carry.

    Values and gradients equal that loop's, and both functions may do whatever a step of `scan` may.

    Args:
        cond_fn: gives a boolean tensor without axes, or `[B]`. Axis 0 of every leaf is then the row, a row that has
            stopped keeps its value, and rows must not interact.
        body_fn: gives the next carry.
        init: the first carry, as for `scan`.
        max_steps: stop after so many steps at the latest.
        backend: as for `scan`.
    """
    for name, function in (("cond_fn", cond_fn), ("body_fn", body_fn)):
        if not callable(function):
            raise ScanError(f"{name} must be callable, got {function!r}")
    steps = _ENDLESS if max_steps is None else min(integer("max_steps", max_steps, least=0), _ENDLESS)
    return enter(lambda chosen: _run(cond_fn, body_fn, init, steps, chosen), backend)
