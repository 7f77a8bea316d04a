"""The instruction sets that this CPU can run."""

import contextlib

from fewbits import _native

SUPPORTED_ISAS = _native.runtime.supported_isas()
# One set of each width, since the others differ only in how they multiply matrices.
WIDTHS = [isa for isa in SUPPORTED_ISAS if isa in ("baseline", "avx2")]
WIDTHS = list(dict.fromkeys([*WIDTHS, _native.runtime.active_isa()]))
EVERY_ISA = SUPPORTED_ISAS + ["amx_model"] * ("avx2" in SUPPORTED_ISAS)


@contextlib.contextmanager
def forced(isa):
    usual = _native.runtime.active_isa()
    _native.runtime.force_isa(isa)
    try:
        yield
    finally:
        _native.runtime.force_isa(usual)
