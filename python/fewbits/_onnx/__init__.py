"""Teaches torch.onnx.export to write our tensors and operators as ONNX's standard nodes.

This module imports nothing more until torch's exporter is itself imported.
"""

import importlib
import types
import warnings
from typing import NoReturn

import wrapt

from .._runtime import OPAQUE_OPERATORS


def register() -> None:
    wrapt.register_post_import_hook(_join_exporter, "torch.onnx._internal.exporter._compat")
    wrapt.register_post_import_hook(_refuse_in_legacy_exporter, "torch.onnx")


def _join_exporter(_: types.ModuleType) -> None:
    # A torch whose exporter has changed must still export models that do not use fewbits.
    try:
        importlib.import_module(f"{__name__}.exporter").install()
    except (ImportError, AttributeError) as error:
        warnings.warn(f"this torch cannot export fewbits models to ONNX: {error}", stacklevel=2)


def _refuse_in_legacy_exporter(onnx: types.ModuleType) -> None:
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            "torch.onnx.export: dynamo is False, but a model that uses fewbits needs dynamo=True"
        )

    for name in OPAQUE_OPERATORS:
        onnx.register_custom_op_symbolic(name, refuse, 1)
