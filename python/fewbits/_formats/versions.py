"""Says which version of the stored layout a scheme needs."""

from .elements import HIF_E6M2, IQ4, Float
from .levels import ROUNDING_RULES
from .named_tables import NamedTable
from .schemes import SCALE_FORMATS, Scheme

LATEST_VERSION = 2


def version_of(scheme: Scheme) -> int:
    """Returns 1 if every reader of version 1 knows the scheme's text, and otherwise 2."""
    element = scheme.element
    is_new_element = (
        isinstance(element, NamedTable)
        or element in (IQ4, HIF_E6M2)
        or (isinstance(element, Float) and element.specials == "p3109")
    )
    is_old = (
        scheme.scale_format in SCALE_FORMATS.values()
        and scheme.rule in (None, *ROUNDING_RULES, "mse")
        and not (is_new_element or scheme._is_nested or scheme.target or scheme.rotation)
    )
    return 1 if is_old else LATEST_VERSION
