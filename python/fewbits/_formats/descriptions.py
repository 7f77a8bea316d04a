"""Writes descriptions as JSON, which an operator can take and an exported program can keep."""

import dataclasses
import enum
import functools
import json
from typing import Any, TypeVar

import torch

from .._native import OpClass, dtype, layout
from .grammar import scheme
from .schemes import Scheme

Class = TypeVar("Class", bound=type)

_ENUMS = {kind.__name__: kind for kind in (OpClass, dtype, layout)}
_RECORDS: dict[str, type] = {}


def has_text(cls: Class) -> Class:
    """Lets a named tuple or a dataclass be written and read."""
    _RECORDS[cls.__name__] = cls
    return cls


def to_text(value: object) -> str:
    return json.dumps(_encoded(value), separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def from_text(text: str) -> Any:
    return _decoded(json.loads(text))


def _encoded(value: Any) -> object:
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        return {kind: value.name}
    if isinstance(value, Scheme | torch.dtype):
        return {"Scheme" if kind == "Scheme" else "torch": str(value).removeprefix("torch.")}
    if kind not in _RECORDS:
        return [_encoded(each) for each in value] if isinstance(value, tuple) else value
    if isinstance(value, tuple):
        defaults = dict.fromkeys(value._fields, ...) | value._field_defaults  # type: ignore[attr-defined]
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
    fields = {name: getattr(value, name) for name in defaults}
    return {kind: {name: _encoded(each) for name, each in fields.items() if each != defaults[name]}}


def _decoded(value: Any) -> object:
    if not isinstance(value, dict):
        return tuple(map(_decoded, value)) if isinstance(value, list) else value
    ((kind, content),) = value.items()
    if kind in _RECORDS:
        return _RECORDS[kind](**{name: _decoded(each) for name, each in content.items()})
    if kind in _ENUMS:
        return _ENUMS[kind][content]
    return scheme(content) if kind == "Scheme" else getattr(torch, content)
