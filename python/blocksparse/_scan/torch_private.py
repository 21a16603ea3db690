"""Every use that scan makes of torch's private API, so that a new torch release has one file to break."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload as Operator
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as module_internals
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["DispatchMode", "Operator", "pytree"]

Function = TypeVar("Function", bound=Callable[..., Any])

MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
without_torch_functions = torch._C.DisableTorchFunction

_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not import dynamo, which takes over a second."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def has_function_modes() -> bool:
    return bool(torch._C._len_torch_function_stack())


def is_exporting() -> bool:
    # In torch 2.10, dynamo takes `is_exporting()` to be true under `torch.compile` as well, but reads the flag right.
    return bool(torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting())  # type: ignore[attr-defined]


def is_building_graph() -> bool:
    """Whether `make_fx` or `torch.export` is watching."""
    if is_exporting():
        return True
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def is_jit_tracing() -> bool:
    return bool(torch._C._is_tracing())


def has_values(tensor: Tensor) -> bool:
    faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return not (faking or tensor.is_meta or isinstance(tensor, FakeTensor))


def in_functorch_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def in_dual_level() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is nothing more than strided memory."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def version(tensor: Tensor) -> int:
    """A number that grows with each change in place. Inference tensors do not count theirs."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def unchanged(tensor: Tensor, since: int) -> Tensor:
    """The check that autograd makes of a saved tensor, and skips for one that went through hooks."""
    if version(tensor) != since:
        raise RuntimeError(
            "a tensor needed for gradient computation has been modified by an inplace operation"
        )
    return tensor


def storage_id(tensor: Tensor) -> int:
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def direct_call(operator: Operator) -> Callable[..., Any]:
    return operator._op  # type: ignore[no-any-return]


def schema(operator: Operator) -> Any:
    return operator._schema


def decomposition(operator: Operator) -> Callable[..., Any] | None:
    """torch's own definition of an operator in terms of others."""
    return decomposition_table.get(operator) or getattr(operator, "impl_aten", None)


def is_only_composite(operator: Operator) -> bool:
    """Whether an operator has no kernel of its own, and just calls others."""
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    composite, own = (
        torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
        for key in ("CompositeImplicitAutograd", "CPU")
    )
    return composite and not own


def operator_name(operator: Operator) -> str:
    """`add_` for `aten.add_.Tensor`. Operators outside aten keep their namespace."""
    return str(operator._schema.name).removeprefix("aten::")


def has_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, f"_{kind}") for kind in _HOOK_KINDS)


def global_module_hooks() -> list[Any]:
    return [hook for kind in _HOOK_KINDS for hook in getattr(module_internals, f"_global_{kind}").values()]


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order that a thread makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_inputs(node: Any) -> list[Any]:
    """The `shape` and `dtype` of each gradient that an autograd node takes."""
    return list(node._input_metadata)


def custom_function(node: Any) -> type | None:
    """The `autograd.Function` that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but dynamo is not imported until the result is called."""
    return torch._compile._disable_dynamo(function)


def never_compiled(function: Function) -> Function:
    """Keep dynamo out of a function and all that it calls, without importing dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    with contextlib.suppress(AttributeError):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def scan_operator(step: Callable[..., Any], init: list[Tensor], xs: list[Tensor]) -> Any:
    from torch._higher_order_ops.scan import scan

    return scan(step, init, xs)
