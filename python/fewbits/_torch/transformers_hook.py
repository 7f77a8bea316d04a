"""Has transformers learn our checkpoints when it is imported, before or after fewbits.

It has no entry points for that, and importing it here would take seconds.
"""

import importlib
import importlib.machinery
import sys
import warnings
from typing import Any

# By the time that this has run, its table of quantizers exists.
_TRIGGER = "transformers.modeling_utils"


def install() -> None:
    if _TRIGGER in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register() -> None:
    try:
        importlib.import_module("fewbits.nn._extras").require("transformers", "fewbits", "models")
        importlib.import_module("fewbits.nn._glue.transformers_methods")
    except Exception as error:
        warnings.warn(f"this transformers cannot load fewbits checkpoints: {error}", stacklevel=2)


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _TRIGGER:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        spec.loader = _Loader(spec.loader.name, spec.loader.path)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _register()
