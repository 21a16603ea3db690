"""The entry points, and the choice of back end."""

from collections.abc import Callable
from typing import Any

from .plain import PlainLoop, without_steps
from .problem import Problem


def scan(combine_fn: Any, init: Any, xs: Any = None, *, backend: str = "auto", **options: Any) -> Any:
    problem = Problem(combine_fn, init, xs, **options)
    if problem.has_nothing_to_scan:
        return init, []
    return problem.nest(*(PlainLoop(problem).finish() if problem.takes_steps else without_steps(problem)))


def scan_until(step: Any, init: Any, xs: Any, *, steps: int, done: Callable[[Any], bool], backend: str) -> Any:
    from .torch_private import pytree

    xs = None if xs is None else pytree.tree_map(lambda leaf: leaf[:steps], xs)
    problem = Problem(step, init, xs, steps=steps)
    loop = PlainLoop(problem, lambda carry: done(problem.user_step.carry.unflatten(carry)))
    return problem.nest(*(loop.finish() if problem.takes_steps else without_steps(problem)))


explain = None
