"""Drop-in replacements for QPyTorch and HiFloat8 that run on fewbits' kernels.

Either import `qtorch`, `quant_cuda`, `quant_cpu`, `quant_cy` or `quant_cy_npu` from here, or call
`install()` once and keep the original import lines.
"""

import sys

from . import qtorch, quant_cpu, quant_cuda, quant_cy

# The two packages have the same interface, and here the tensor picks the device.
quant_cy_npu = quant_cy

__all__ = ["install", "qtorch", "quant_cpu", "quant_cuda", "quant_cy", "quant_cy_npu"]

_PACKAGES = {name: globals()[name] for name in __all__[1:]}


def install() -> None:
    """Makes `import qtorch`, `import quant_cy` and the rest give these modules.

    >>> fb.compat.install()  # doctest: +SKIP
    >>> from qtorch.quant import float_quantize  # doctest: +SKIP
    """
    for name, package in _PACKAGES.items():
        if sys.modules.get(name, package) is not package:
            raise RuntimeError(
                f"install: another {name} is imported already: call install() before importing it"
            )
    for name, package in _PACKAGES.items():
        _register(name, package.__name__)


def _register(alias: str, package: str) -> None:
    for name, module in list(sys.modules.items()):
        if name == package or name.startswith(f"{package}."):
            sys.modules[alias + name.removeprefix(package)] = module


_register(f"{__name__}.quant_cy_npu", quant_cy.__name__)
