"""Every use that scan makes of torch's private API, so that a new torch release has one file to break."""

import contextlib
import os
import sys
import threading
import traceback
from collections import namedtuple
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import call
from types import CodeType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, is_autocast_enabled, is_inference_mode_enabled
from torch._C import _is_any_autocast_enabled, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator
from torch._ops import OpOverload as Operator
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as module_internals
from torch.nn.utils import parametrize
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["DispatchMode", "HigherOrderOperator", "Operator", "pytree"]

Function = TypeVar("Function", bound=Callable[..., Any])

# The dictionaries in which a module keeps what looks like its attributes.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_HOOK_TABLES = tuple(f"_{kind}" for kind in _HOOK_KINDS)
# `nn.LSTM` and its kin make these again from their weights whenever they are out of date.
RNN_CACHES = frozenset(("_flat_weights", "_flat_weight_refs"))
# What every module has, and no call of one reads or changes by itself.
IDLE_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {*MODULE_TABLES, *_HOOK_TABLES}
# All that a module has for its hooks and its `state_dict`.
HOOK_FIELDS = IDLE_MODULE_FIELDS.union(_HOOK_TABLES) - {"training"}
# What a call of a module looks up.
MODULE_CALLS = ("forward", "_call_impl", "_compiled_call_impl")
without_torch_functions = torch._C.DisableTorchFunction

_GLOBAL_HOOKS = {
    f"torch's global {kind}": getattr(module_internals, f"_global_{kind}") for kind in _HOOK_KINDS
}
_KERNEL_FLAGS = [
    getattr(torch._C, f"_get_{name}")
    for name in (
        "deterministic_algorithms",
        "deterministic_algorithms_warn_only",
        "mkldnn_enabled",
        "cudnn_enabled",
        *(f"{kind}_sdp_enabled" for kind in ("flash", "math", "mem_efficient", "cudnn", "overrideable")),
        "math_sdp_allow_fp16_bf16_reduction",
    )
]
# With the variable in which each notes why it does not fuse.
_FUSING = {
    torch.nn.TransformerEncoder.forward.__code__: "why_not_sparsity_fast_path",
    torch.nn.TransformerEncoderLayer.forward.__code__: "why_not_sparsity_fast_path",
    torch.nn.MultiheadAttention.forward.__code__: "why_not_fast_path",
}
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_has_storage, _is_functional = torch._C._has_storage, torch._is_functional_tensor
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
DYNAMO_LISTS_ATTRIBUTES = torch.__version__ >= "2.12"


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not import dynamo, which takes over a second, and that threads may use at once.

    Torch has flags for the whole process that say a mode is active, and each mode puts back what it found. Threads
    that overlap would leave them set, and `torch.compile` turned off. So all instances save them on the same stacks.
    """

    supports_higher_order_operators = True
    _saved_flags: ClassVar[dict[str, Any]] = vars(_python_dispatch.TorchDispatchMode())
    _lock = threading.RLock()

    def __init__(self) -> None:
        vars(self).update(self._saved_flags)

    def __enter__(self) -> Any:
        with self._lock:
            return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            super().__exit__(*error)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: setattr(DispatchMode, "_lock", threading.RLock()))


def pytree_node(kind: type) -> Any:
    """How torch opens and rebuilds a container of this type, if it does."""
    key: Any = namedtuple if pytree.is_namedtuple_class(kind) else kind
    return pytree.SUPPORTED_NODES.get(key)


def is_autocast(leaves: Sequence[Tensor]) -> bool:
    if not leaves or leaves[0].is_cpu:
        # The first is quicker than parsing the device's name.
        return _is_any_autocast_enabled() and is_autocast_enabled("cpu")
    return not leaves[0].is_meta and is_autocast_enabled(leaves[0].device.type)


without_autocast = torch._C._DisableAutocast
set_grad_enabled = torch._C._set_grad_enabled
is_zero_tensor = Tensor._is_zerotensor
# Takes a shape, strides and a dtype. Inductor allocates with it, in a third of the time of `torch.empty`.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)


ScriptModule = torch._C.ScriptModule


def script_numbers(module: Any) -> list[Any]:
    """The attributes of a TorchScript module that are numbers, `training` among them."""
    attributes = torch._C._jit_debug_module_iterators(module)["named_attributes"]  # type: ignore[attr-defined]
    return [value for _, value in attributes if type(value) in (bool, int, float)]


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def generator_id(generator: torch.Generator) -> int:
    return int(generator._cdata)  # type: ignore[attr-defined]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_lazy(attributes: dict[str, Any]) -> bool:
    """Whether these are the attributes of a module that has yet to make its parameters."""
    return "_initialize_hook" in attributes


def has_hooks(attributes: dict[str, Any]) -> bool:
    """Whether a call of the module with these attributes runs any."""
    return any(map(attributes.get, _HOOK_TABLES))


def kernel_flags() -> Hashable:
    """They choose among operators, which differ in whether they are allowed and in the derivatives that they have."""
    return *map(call, _KERNEL_FLAGS), *torch._C._get_sdp_priority_order()  # type: ignore[attr-defined]


def has_function_modes() -> bool:
    return bool(_len_torch_function_stack())


def ambient_modes(leaves: Sequence[Tensor]) -> Hashable:
    """Autocast, and the function modes, such as a default device."""
    if not _len_torch_function_stack() and not _is_any_autocast_enabled():
        return None
    devices = ("cpu", *(leaf.device.type for leaf in leaves[:1]))
    casts = [is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in devices]
    return *casts, *torch.overrides._get_current_function_mode_stack()


def caches_parametrizations() -> bool:
    """In `parametrize.cached()`, only the first step computes a weight, and no search sees where torch keeps it."""
    return parametrize._cache_enabled > 0


def is_exporting() -> bool:
    # In torch 2.10, dynamo takes `is_exporting()` to be true under `torch.compile` as well, but reads the flag right.
    return bool(torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting())  # type: ignore[attr-defined]


def is_building_graph() -> bool:
    """Whether `make_fx` or `torch.export` is watching."""
    if is_exporting():
        return True
    if not _len_torch_dispatch_stack() and not _len_torch_function_stack():
        return False
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def is_eager() -> bool:
    """Whether no compiler and no mode is at work on this thread. It is the usual case, and quick to tell."""
    return not (
        is_dynamo_compiling()
        or _frame_callback() is not None
        or _len_torch_dispatch_stack()
        or _len_torch_function_stack()
        or torch.compiler.is_exporting()
    )


def has_values(tensor: Tensor) -> bool:
    faking = _len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_FAKE) is not None
    return not (faking or tensor.is_meta or (type(tensor) is not Tensor and isinstance(tensor, FakeTensor)))


def why_watched() -> str | None:
    """What is watching or transforming this thread's operators, so that an engine must not bypass them."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "it is inside a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch._C._is_tracing():
        return "torch.jit.trace is watching"
    return "a TorchDispatchMode is active" if _len_torch_dispatch_stack() else None


def in_functorch_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def unbatched(tensor: Tensor) -> Tensor:
    """What lies inside the outermost wrappers of `vmap`."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def in_dual_level() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is nothing more than strided memory."""
    # Sparse tensors, and those that `torch.func` or batched gradients wrap, have no storage.
    return (
        type(tensor) in _PLAIN_TYPES
        and _has_storage(tensor)
        and not (tensor.is_nested or _is_functional(tensor))
    )


def version(tensor: Tensor) -> int:
    """A number that grows with each change in place. Inference tensors do not count theirs."""
    # The error costs as much as a small step, but a tensor whose `.data` was replaced shows it in no other way.
    try:
        return 0 if tensor.is_inference() else tensor._version
    except RuntimeError:
        return 0


def _read_version(tensor: Tensor) -> int:
    return tensor._version


def version_reader() -> Callable[[Tensor], int]:
    """`version` for a loop over many tensors, or 0 under dynamo. It may raise at an inference tensor."""
    if is_dynamo_compiling():
        return lambda _: 0
    return version if is_inference_mode_enabled() else _read_version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Dynamo has none to give."""
    if is_dynamo_compiling():
        return []
    if not is_inference_mode_enabled():
        try:
            return [each._version for each in tensors]
        except RuntimeError:
            pass
    return list(map(version, tensors))


def unchanged(tensor: Tensor, since: int) -> Tensor:
    """The check that autograd makes of a saved tensor, and skips for one that went through hooks."""
    if version(tensor) != since:
        raise RuntimeError(
            "a tensor needed for gradient computation has been modified by an inplace operation"
        )
    return tensor


def storage_id(tensor: Tensor) -> int:
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Tensors that were made from one NumPy array may do so with different storages."""
    if not (is_plain(first) and is_plain(second)):
        return False
    ours, theirs = first.untyped_storage(), second.untyped_storage()
    offset = theirs.data_ptr() - ours.data_ptr()
    return storage_id(first) == storage_id(second) or -theirs.nbytes() < offset < ours.nbytes()


def direct_call(operator: Operator) -> Callable[..., Any]:
    return operator._op  # type: ignore[no-any-return]


def gives_tensors(name: str) -> bool:
    """Whether aten has an operator of this name that returns nothing but tensors."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    kinds = [{str(result.type) for result in each.returns} for each in schemas]
    return any(each and each <= {"Tensor", "List[Tensor]"} for each in kinds)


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


def call_composite(operator: Operator, args: Any, kwargs: Any) -> Any:
    """As eager mode does. `decompose` prefers torch's definitions in Python, which run other operators."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def operator_name(operator: Operator) -> str:
    """`add_` for `aten.add_.Tensor`. Operators outside aten keep their namespace."""
    return str(operator._schema.name).removeprefix("aten::")


def global_module_hooks() -> dict[str, dict[int, Any]]:
    return _GLOBAL_HOOKS


def saved_tensor_hooks() -> object:
    """The pair that is in force, or `None`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_saving_hooked() -> bool:
    return torch.is_grad_enabled() and saved_tensor_hooks() is not None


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


def call_higher_order(operator: Any, args: Any, kwargs: Any) -> Any:
    """As `torch.cond` and its kin call it: through dynamo, which stands aside while a dispatch mode is active."""
    with _python_dispatch._disable_current_modes():
        return torch.compile(lambda: operator(*args, **kwargs), backend="eager", fullgraph=True)()


def _forget_other_sizes(operator: Callable[..., Any], leaves: list[Tensor]) -> None:
    """These operators compile a function of their own, whose guards from an earlier call would fix a symbolic size."""
    if is_dynamo_compiling() or all(type(size) is int for each in leaves for size in each.shape):
        return
    for code in operator.__code__.co_consts:
        if isinstance(code, CodeType):
            torch._C._dynamo.eval_frame.reset_code(code)


def scan_operator(step: Callable[..., Any], init: list[Tensor], xs: list[Tensor]) -> Any:
    from torch._higher_order_ops.scan import scan

    _forget_other_sizes(scan, init + xs)
    return scan(step, init, xs)


def while_operator(goes_on: Callable[..., Any], step: Callable[..., Any], init: list[Tensor]) -> Any:
    from torch._higher_order_ops.while_loop import while_loop

    _forget_other_sizes(while_loop, init)
    return while_loop(goes_on, step, tuple(init))


def vmap_level() -> tuple[int, int] | None:
    """The level and the batch size of the innermost transform, if all that are active are `vmap`."""
    functorch: Any = torch._C._functorch
    stack = functorch.get_interpreter_stack()
    if not stack or any(each.key() != functorch.TransformType.Vmap for each in stack):
        return None
    return stack[-1].level(), functorch.CVmapInterpreterPtr(stack[-1]).batchSize()


def is_batched(tensor: Tensor, level: int) -> bool:
    return bool(torch._C._functorch.maybe_get_level(tensor) == level)


def with_batch_hidden(tensor: Tensor, axis: int, level: int) -> Tensor:
    return torch._C._functorch._add_batch_dim(tensor, axis, level)


def with_batch_shown(tensor: Tensor, axis: int, level: int, size: int) -> Tensor:
    return torch._C._functorch._remove_batch_dim(tensor, level, size, axis)  # type: ignore[attr-defined,no-any-return]


@contextlib.contextmanager
def outside_transform() -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Leaves the innermost transform, and gives a way to enter it again for a while."""
    functorch: Any = torch._C._functorch
    layer = functorch.pop_dynamic_layer_stack()

    @contextlib.contextmanager
    def inside() -> Iterator[None]:
        functorch.push_dynamic_layer_stack(layer)
        try:
            yield
        finally:
            functorch.pop_dynamic_layer_stack()

    try:
        yield inside
    finally:
        functorch.push_dynamic_layer_stack(layer)


def break_graph(message: str) -> None:
    """Under `fullgraph=True` this is an error, and dynamo shows the message."""
    torch._dynamo.graph_break(msg=message)


def constant_in_graph(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def kept_from_fusing() -> Iterator[tuple[torch.nn.Module, Tensor | None]]:
    """The running transformer modules that only a function mode keeps off their fused way, each with its padding."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code in _FUSING:
            found = frame.f_locals
            needs_grad = torch.is_grad_enabled() and any(
                x.requires_grad for x in found.get("tensor_args", ())
            )
            if "has_torch_function" in found.get(_FUSING[frame.f_code], "") and not needs_grad:
                yield found["self"], found.get("src_key_padding_mask")


def compiles_rnns() -> bool:
    return bool(torch._dynamo.config.allow_rnn)


def as_constant(value: Any) -> Any:
    """A number or a size that dynamo may have made symbolic. The graph then holds for this value alone."""
    if not is_dynamo_compiling() or not isinstance(value, (int, float)):
        return value
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value)


outside_tracing = _python_dispatch._disable_current_modes
