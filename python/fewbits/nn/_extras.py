"""Imports the optional packages that only some functions need."""

import importlib
from types import ModuleType

# This is the oldest release that passes the tests. pyproject.toml names it too.
_OLDEST_TRANSFORMERS = "5.9"


def require(module: str, purpose: str, extra: str) -> ModuleType:
    """Imports a module, or raises an error that says what needs it and how to install it."""
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}, of the extra fewbits[{extra}]: pip install {package} "
            f"({first_line(error)})"
        ) from error
    if module == "transformers":
        _check_transformers(found.__version__, purpose)
    return found


def _check_transformers(version: str, purpose: str) -> None:
    # transformers brings this package.
    from packaging.version import Version

    if Version(version) < Version(_OLDEST_TRANSFORMERS):
        raise ImportError(
            f"{purpose} needs transformers {_OLDEST_TRANSFORMERS} or later, and this is {version}: "
            "pip install --upgrade transformers"
        )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
