"""What the recorder and the lowering need to know of a torch operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private as private
from ..torch_private import Operator
from .trace import OperatorCall, Slot

aten = torch.ops.aten

# They give Python the value of a tensor, or a fact about it.
READS = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)

_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_", "detach_"}
_UNTAGGED_ELEMENTWISE = {
    *("where", "masked_fill_", "fill_", "floor_divide", "floor_divide_", "copysign_", "gcd_"),
    *("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
}
_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_impl_index"}


class Rules(NamedTuple):
    """What the consumer of a trace wants of an operator's recording."""

    # Whether its floats can be inputs of the program.
    takes_numbers: bool = False
    # The position of a tensor argument whose contents are part of the program.
    static_argument: int | None = None
    # Whether it draws no random numbers in spite of its tag.
    is_deterministic: bool = False
    # Whether to note the line that called it, which takes time.
    may_decline: bool = True


def default_rules(_: Operator) -> Rules:
    return Rules()


class Facts(NamedTuple):
    operator: Operator
    call: Callable[..., Any]
    # The position and name of each argument that its schema says it writes to.
    written: tuple[tuple[int, str], ...]
    reshapes_in_place: bool
    # Batch norm does so in training, though its schema does not say it.
    updates_statistics: bool
    is_random: bool
    is_composite: bool
    is_read: bool
    # Neither torch's nor ours.
    is_custom: bool


# By id, since an operator is slow to hash. Each entry keeps its operator alive.
FACTS: dict[int, Facts] = {}


def facts_of(operator: Operator) -> Facts:
    return FACTS.get(id(operator)) or FACTS.setdefault(id(operator), _find_facts(operator))


def _find_facts(operator: Operator) -> Facts:
    arguments = enumerate(private.schema(operator).arguments)
    written = tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write)
    reshapes = private.operator_name(operator) in _RESHAPES_IN_PLACE
    return Facts(
        operator=operator,
        call=private.direct_call(operator),
        written=() if reshapes else written,
        reshapes_in_place=reshapes,
        updates_statistics=private.operator_name(operator) in _BATCH_NORMS,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_composite=not reshapes and private.is_only_composite(operator),
        is_read=operator in READS,
        is_custom=operator.namespace not in ("aten", "prims", "blocksparse"),
    )


def is_elementwise(operator: Operator) -> bool:
    return torch.Tag.pointwise in operator.tags or private.operator_name(operator) in _UNTAGGED_ELEMENTWISE


def fails_for_any_values(operator: Operator, args: Any, kwargs: Any, kind: type[BaseException]) -> bool:
    """Whether shapes, strides and dtypes are enough to make it raise that error."""
    if kind is NotImplementedError:
        return True
    if _BY_VALUES.intersection(operator.tags) or facts_of(operator).is_custom:
        return False
    try:
        with private.without_torch_functions():
            args, kwargs = private.pytree.tree_map_only(Tensor, _without_values, (args, kwargs or {}))
            operator(*args, **kwargs)
    except Exception as error:
        return type(error) is kind
    return False


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def written_slots(call: OperatorCall) -> list[Slot]:
    facts = facts_of(call.operator)
    written = [call.argument(*each) for each in facts.written]
    if facts.updates_statistics and call.args[5]:
        written += call.args[3:5]
    return [
        slot for each in written for slot in (each if type(each) is tuple else (each,)) if slot is not None
    ]
