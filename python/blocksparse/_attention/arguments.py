"""Checks attention's arguments. `torch.compile` traces all of this, so it reads no tensor's values."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._patterns import BlockPattern2d, TopKBlocks
from .call import FAR, MAX_OFFSET
from .modes import is_autocast

NORMALIZATIONS = ("softmax", "none", "l1")

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return (
        repr(value) if value is None or isinstance(value, int | float | str) else f"a {type(value).__name__}"
    )


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"q has shape {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"


def inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, cast as autocast casts the inputs of torch's own attention."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is {_describe(tensor)}; pass a tensor [batch, heads, length, width]")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(f"{name} is nested or sparse; pass a dense tensor, with key_mask or document_ids")
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        raise ValueError(f"{_shapes(q, k, v)}; each must be [batch, heads, length, width]")
    if q_shape[0] != k_shape[0] or q_shape[0] != v_shape[0]:
        raise ValueError(f"{_shapes(q, k, v)}; their batch sizes (axis 0) must be equal")
    if q_shape[3] != k_shape[3]:
        raise ValueError(f"{_shapes(q, k, v)}; the widths of q and k (axis 3) must be equal")
    if k_shape[2] != v_shape[2]:
        raise ValueError(f"{_shapes(q, k, v)}; the lengths of k and v (axis 2) must be equal")
    for heads in (k_shape[1], v_shape[1]):
        if q_shape[1] != 0 and (heads == 0 or q_shape[1] % heads != 0):
            raise ValueError(f"{_shapes(q, k, v)}; the heads (axis 1) of k and v must each divide those of q")
    device = q.device
    if k.device != device or v.device != device:
        raise ValueError(
            f"{_shapes(q, k, v)}, on {device}, {k.device} and {v.device}; move them to one device"
        )
    if is_autocast(device):
        dtype = torch.get_autocast_dtype(device.type)
        q, k, v = (
            x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)
        )
    if q.dtype not in _FLOATS or k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(
            f"{_shapes(q, k, v)}, of dtype {q.dtype}, {k.dtype} and {v.dtype}; "
            "convert them to one of float32, float64, bfloat16 and float16"
        )
    return q, k, v


def patterns(pattern: object, heads: int) -> Sequence[BlockPattern2d]:
    """One static pattern for all heads, or one for each; none for a `TopKBlocks`."""
    if isinstance(pattern, BlockPattern2d):
        return (pattern,)
    if isinstance(pattern, TopKBlocks):
        return ()
    if isinstance(pattern, str) or not isinstance(pattern, Sequence):
        raise TypeError(
            f"pattern is {_describe(pattern)}; pass a BlockPattern2d, such as a config's .time, "
            "a list with one for each head, or a TopKBlocks. `attention` also takes a BlockIndices, "
            "a boolean tensor or a BlockMask"
        )
    for head, each in enumerate(pattern):
        if not isinstance(each, BlockPattern2d):
            raise TypeError(f"pattern[{head}] is {_describe(each)}; pass a BlockPattern2d for each head")
    if len(pattern) != heads:
        raise ValueError(
            f"pattern has {len(pattern)} entries for {heads} query heads; pass one for each, or one for all"
        )
    return pattern[:1] if all(each._json == pattern[0]._json for each in pattern) else pattern


def integer(name: str, value: Any, wanted: str = "an int") -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} is {_describe(value)}; pass {wanted}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def positive(name: str, value: object) -> int:
    checked = integer(name, value)
    if checked < 1:
        raise ValueError(f"{name}={value} must be 1 or more")
    return checked


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} is {_describe(value)}; pass a Python number")
    return float(value)


def probability(name: str, value: object) -> float:
    checked = number(name, value)
    if not 0 <= checked <= 1:
        raise ValueError(f"{name}={value!r} is not a probability; use a number from 0 to 1")
    return checked


def softcap(value: object) -> float | None:
    if value is None:
        return None
    checked = number("softcap", value)
    # Beyond these, float32 could not hold the cap or its reciprocal.
    if not 1e-30 <= checked <= 1e30:
        raise ValueError(f"softcap={value!r} is out of range; use a number from 1e-30 to 1e30, or None")
    return checked


def per_document(value: object, document_ids: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"per_document is {_describe(value)}; pass True or False")
    if value and document_ids is None:
        raise ValueError("per_document=True needs document_ids; pass them, or leave per_document out")
    return value


def normalization(normalize: object, return_lse: bool = False) -> None:
    if not isinstance(normalize, str) or normalize not in NORMALIZATIONS:
        raise ValueError(f'normalize={normalize!r} is unknown; use "softmax", "none" or "l1"')
    if return_lse and normalize != "softmax":
        raise ValueError(f'return_lse=True needs normalize="softmax", not normalize={normalize!r}')


def distances(causal: object, window: object) -> tuple[int, int]:
    """The least and the most by which a query's position may exceed that of a key it sees."""
    if not isinstance(causal, bool) and not (isinstance(causal, str) and causal == "strict"):
        raise ValueError(f'causal={causal!r} is unknown; use True, False or "strict"')
    most = FAR
    if window is not None:
        tokens = integer("window", window, "a number of tokens, or None")
        if tokens < 1:
            raise ValueError(f"window={window} would hide every key; use 1 or more, or None for no window")
        most = min(tokens - 1, FAR)
    return (1 if causal == "strict" else 0 if causal else -most), most


def offset(name: str, value: object, q: Tensor) -> tuple[int, Tensor | None]:
    """An offset for all batch rows, or one for each."""
    if not isinstance(value, Tensor):
        checked = integer(name, value, "an int, or an integer tensor [batch]")
        # A compiler would make this a condition on a symbolic length. Rust checks again.
        if not torch.compiler.is_compiling() and abs(checked) > MAX_OFFSET:
            raise ValueError(f"{name}={value} is too large; keep it within 2**60 of 0")
        return checked, None
    if value.dtype not in _INTEGERS:
        raise TypeError(f"{name} is {_describe(value)}; pass an int, or an integer tensor [batch]")
    if value.dim() != 0 and value.shape != q.shape[:1]:
        raise ValueError(
            f"{name} is {_describe(value)} and q has shape {tuple(q.shape)}; pass one per batch row"
        )
    if value.device.type != "cpu":
        _check_device(name, value, q)
    # Layouts are made on the host. The copy lets a caller advance its counter before backward.
    return 0, value.to("meta" if value.is_meta else "cpu", torch.int64, copy=True).reshape(-1)


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device} and q is on {q.device}; move it with .to(q.device)")


def _per_key(name: str, value: object, dtypes: Sequence[torch.dtype], wanted: str, k: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        raise TypeError(f"{name} is {_describe(value)}; pass {wanted}")
    if value.shape != (k.shape[0], k.shape[2]):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} and k {tuple(k.shape)}; "
            f"it must be [batch, keys] = {(k.shape[0], k.shape[2])}"
        )
    _check_device(name, value, k)
    return value


def key_mask(value: object, k: Tensor) -> Tensor:
    return _per_key("key_mask", value, (torch.bool,), "a boolean tensor that is true at the visible keys", k)


def document_ids(value: object, k: Tensor) -> Tensor:
    return _per_key("document_ids", value, _INTEGERS, "an integer tensor [batch, keys]", k).long()


def alibi(value: object, q: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(value, list | tuple):
        value = torch.tensor(
            [number("a slope in alibi", slope) for slope in value], dtype=dtype, device=q.device
        )
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS + _INTEGERS:
        raise TypeError(f"alibi is {_describe(value)}; pass a tensor or a list with a slope for each head")
    if value.shape != q.shape[1:2]:
        raise ValueError(
            f"alibi has shape {tuple(value.shape)} and q {tuple(q.shape)}; pass a slope for each head"
        )
    _check_device("alibi", value, q)
    return value.to(dtype)


def bias(value: object, q: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        raise TypeError(
            f"bias is {_describe(value)}; pass a floating-point tensor to add to the scores, "
            "with minus infinity to hide a key"
        )
    return _per_score("bias", value, q, k).to(dtype)


def mask(name: str, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if value.dtype != torch.bool or value.layout != torch.strided:
        raise TypeError(
            f"{name} is {_describe(value)}; pass a dense boolean tensor that is true where a query sees a key. "
            "Numbers to add to the scores go in bias, and block numbers in a BlockIndices"
        )
    return _per_score(name, value, q, k)


def _per_score(name: str, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    scores = (*q.shape[:3], k.shape[2])
    shape = (1,) * (4 - value.dim()) + tuple(value.shape)
    if len(shape) != 4 or any(size != 1 and size != whole for size, whole in zip(shape, scores, strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; it must broadcast to the scores' shape, {scores}"
        )
    _check_device(name, value, q)
    return value.reshape(shape)


def indices(value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in _INTEGERS or value.layout != torch.strided:
        raise TypeError(f"indices is {_describe(value)}; pass a dense integer tensor of block numbers")
    if value.dim() != 4:
        raise ValueError(
            f"indices has shape {tuple(value.shape)}; it must be [batch or 1, heads, rows, blocks]"
        )
    return value


def indices_for(value: Tensor, query_block_size: int, q: Tensor) -> Tensor:
    (batch, heads, queries, _), shape = q.shape, indices(value).shape
    rows = (queries + query_block_size - 1) // query_block_size
    if (
        (shape[0] != 1 and shape[0] != batch)
        or (heads != 0 and (shape[1] == 0 or heads % shape[1] != 0))
        or shape[2] != rows
    ):
        raise ValueError(
            f"indices has shape {tuple(shape)} and q {tuple(q.shape)}; with query_block_size={query_block_size} "
            f"it must be [{batch} or 1, a divisor of {heads}, {rows}, any number of blocks]"
        )
    _check_device("indices", value, q)
    return value.long()
