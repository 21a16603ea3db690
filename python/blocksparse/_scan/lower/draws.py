"""Random operators as noise that is drawn before the loop, and arithmetic on it.

Each is a fill in place, such as `normal_`, which uses the generator as the operator does. That is checked against
torch with the rest of a new program.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import torch_private as private
from ..capture.effects import stream_of
from ..capture.operators import aten, facts_of
from ..capture.trace import OperatorCall, Slot, Stream, TensorType, Trace
from ..torch_private import Operator
from .guards import require
from .ops import lowering_of
from .table import Context
from .value import Value, running

_FILLS = {
    "uniform_",
    "normal_",
    "exponential_",
    "random_",
    "cauchy_",
    "geometric_",
    "log_normal_",
    "bernoulli_",
}


class Draw(NamedTuple):
    """One step's noise: `operator(tensor, *args, generator=...)` on a tensor of this type."""

    operator: Operator
    args: tuple[Any, ...]
    stream: Stream | None
    type: TensorType


# Takes the context, the noise, and the operator's arguments.
Finish = Callable[..., Value]


def _bernoulli(context: Context, noise: Value, *args: Value, **options: Any) -> Value:
    chance = args[-1].to(noise.kind)
    require((chance >= 0) * (chance <= 1))
    return noise < chance


def _normal(context: Context, noise: Value, mean: Any, spread: Any = 1, **options: Any) -> Value:
    require(noise.constant(0) <= spread)
    scaled: Value = noise * spread + mean
    return scaled


def _require_odds(odds: Value) -> None:
    require((odds >= 0) * (odds < math.inf))
    require(odds.fold("max", [-1]) > 0)


def _choice(context: Context, noise: Value, odds: Value, *_: Any, **options: Any) -> Value:
    """The first of some exponential clocks to ring."""
    _require_odds(odds)
    index: Value = lowering_of("argmax")(context, odds / noise, -1, True)
    return index


def _choices(context: Context, noise: Value, odds: Value, *_: Any, **options: Any) -> Value:
    """Where uniform numbers fall among the summed odds. Torch rounds that sum at each addition."""
    _require_odds(odds)
    sums = running(odds, "sum", -1, wide=False)
    total = sums.narrow(-1, sums.shape[-1] - 1, 1)
    require(total < math.inf)
    edges = (sums / total).to("f64").labelled(torch.float64)
    indices: Value = lowering_of("searchsorted")(context, edges, noise.labelled(torch.float64))
    return indices


def plan_draw(trace: Trace, call: OperatorCall) -> tuple[Draw, Finish | None] | None:
    """`None` where the operator's use of the generator depends on its arguments, or is not known."""
    name, result = (
        private.operator_name(call.operator),
        trace.type(call.results[0]) if call.results[0] else None,
    )
    written = facts_of(call.operator).written
    if result is None or written not in ((), ((0, "self"),)):
        return None
    plain = tuple(each for each in call.args if type(each) not in (Slot, tuple))
    tensors = [trace.type(each) for each in call.args if isinstance(each, Slot)]
    is_wide = all(each.dtype in (torch.float32, torch.float64) for each in tensors)

    def draw(operator: Operator, args: tuple[Any, ...] = (), like: TensorType = result) -> Draw:
        return Draw(operator, args, stream_of(call), like)

    if name in _FILLS and len(tensors) == 1:
        return draw(call.operator, plain), None
    if name in ("rand", "rand_like"):
        return draw(aten.uniform_.default), None
    if name in ("randn", "randn_like") or (name == "normal" and not tensors):
        return draw(aten.normal_.default, plain), None
    if name in ("randint", "randint_like") and plain:
        return draw(getattr(aten.random_, "from"), (0, *plain)[-2:]), None
    if name == "bernoulli" and plain:
        return draw(aten.bernoulli_.float, plain), None
    if name in ("bernoulli", "bernoulli_"):
        dtype = torch.promote_types(tensors[-1].dtype, torch.float32)
        return draw(aten.uniform_.default, like=result._replace(dtype=dtype)), _bernoulli
    if name == "normal" and is_wide:
        return draw(aten.normal_.default), _normal
    if name == "multinomial" and call.args[1] == 1 and is_wide:
        like = torch.empty_like(tensors[0].example())
        return draw(aten.exponential_.default, like=tensors[0]._replace(strides=like.stride())), _choice
    if name == "multinomial" and call.args[2:] == (True,) and is_wide and trace.device.type == "cpu":
        return draw(aten.uniform_.default, like=result._replace(dtype=torch.float64)), _choices
    return None
