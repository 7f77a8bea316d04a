"""Joins three steps of torch's exporter. A model that does not use fewbits passes through as it is.

The exporter's public hook translates one operator at a time. It can neither give a weight a 4-bit
type nor raise the opset, so these steps are wrapped instead.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import wrapt
from onnxscript import version_converter
from torch.export import ExportedProgram
from torch.onnx import OnnxExporterError, ONNXProgram
from torch.onnx._internal.exporter import _compat, _core

from .elements import Inexpressible
from .nodes import Nodes
from .program import refuse_leftovers, rewritten

_nodes: contextvars.ContextVar[Nodes | None] = contextvars.ContextVar("nodes", default=None)


def install() -> None:
    wrapt.wrap_function_wrapper(_compat, "export_compat", _export)
    wrapt.wrap_function_wrapper(version_converter, "convert_version", _convert_version)
    wrapt.wrap_function_wrapper(_core, "_prepare_exported_program_for_export", _decompose)


def _export(
    export: Callable[..., ONNXProgram], _: None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ONNXProgram:
    token = _nodes.set(Nodes(kwargs.get("opset_version")))
    try:
        return export(*args, **kwargs)
    except OnnxExporterError as error:
        # The exporter would bury our message under advice to report a bug in torch.
        if isinstance(error.__cause__, Inexpressible):
            raise NotImplementedError(f"torch.onnx.export: {error.__cause__.reason}") from None
        raise
    finally:
        _nodes.reset(token)


def _decompose(
    decompose: Callable[..., ExportedProgram],
    _: None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> ExportedProgram:
    if (nodes := _nodes.get()) is None:
        return decompose(*args, **kwargs)
    program = decompose(rewritten(args[0], nodes), *args[1:], **kwargs)
    refuse_leftovers(program)
    return program


def _convert_version(
    convert: Callable[..., None], _: None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    nodes = _nodes.get()
    if nodes is None or not nodes.opset:
        return convert(*args, **kwargs)
    model: ir.Model = args[0]
    convert(model, max(args[1], nodes.opset), *args[2:], **kwargs)
    nodes.finish(model)
