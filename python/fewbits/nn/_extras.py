"""Packages that only some functions need."""

import importlib
from typing import Any


def require(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}, of the extra fewbits[{extra}]: pip install {package} "
            f"({first_line(error)})"
        ) from error


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
