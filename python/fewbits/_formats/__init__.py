"""Element formats, schemes and their text, as plain data."""

from .descriptions import from_text, has_text, to_text
from .elements import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    MAX_FRACTION,
    NAMED,
    Fixed,
    Float,
    Format,
    HiFloat8,
    Int,
    Table,
    has_signed_codes,
    scale_target,
    storable_range,
)
from .grammar import scheme, traced_text
from .names import ALIASES
from .schemes import Block, Scheme, SchemeLike, changed
