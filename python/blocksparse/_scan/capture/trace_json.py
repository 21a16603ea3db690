"""A trace as JSON text. Whatever is not plain JSON is an object with one key, which names its kind."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import torch

from ..torch_private import Operator
from .trace import (
    Literal,
    NodeCall,
    Number,
    OperatorCall,
    Slot,
    Stream,
    TensorType,
    Trace,
    number_at,
    slot_at,
    stream_at,
)

_VERSION = 1
_RECORDS: dict[str, Any] = {each.__name__: each for each in (OperatorCall, NodeCall, TensorType, Literal)}
_REFERENCES: dict[type, str] = {Slot: "slot", Number: "number", Stream: "stream"}


def _operator(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


_READERS: dict[str, Callable[[Any], Any]] = {
    "slot": slot_at,
    "number": number_at,
    "stream": stream_at,
    "range": lambda ends: range(*ends),
    "operator": _operator,
    "device": torch.device,
    "torch": lambda name: getattr(torch, name),
}


def _written(value: Any) -> Any:
    kind = type(value)
    if kind in _REFERENCES:
        return {_REFERENCES[kind]: value.index}
    if isinstance(value, tuple):
        items = list(map(_written, value))
        return {kind.__name__: items} if kind.__name__ in _RECORDS else items
    if kind is range:
        return {"range": [value.start, value.stop]}
    if isinstance(value, Operator):
        return {"operator": str(value)}
    if kind is torch.device:
        return {"device": str(value)}
    if kind in (torch.dtype, torch.layout, torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    return value


def _read(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_read, value))
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    return _RECORDS[kind](*_read(contents)) if kind in _RECORDS else _READERS[kind](contents)


def trace_to_json(trace: Trace, options: dict[str, Any]) -> str:
    fields = {field.name: _written(getattr(trace, field.name)) for field in dataclasses.fields(trace)}
    return json.dumps({"version": _VERSION, "options": options, "trace": fields}, separators=(",", ":"))


def trace_from_json(text: str) -> tuple[Trace, dict[str, Any]]:
    stored = json.loads(text)
    if stored["version"] != _VERSION:
        raise ValueError(f"this compiled step has version {stored['version']}; upgrade blocksparse to run it")
    return Trace(**{name: _read(value) for name, value in stored["trace"].items()}), stored["options"]
