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
    needs_double,
    scale_target,
    storable_range,
)
from .grammar import scheme, traced_text
from .levels import (
    FITTING_RULES,
    MAX_LEVELS,
    WIDE_RANGE,
    Block,
    Level,
    channel_axis,
    has_only_powers_of_two,
    least_scale,
    room_of,
)
from .names import ALIASES, WHOLE_SCHEMES
from .rules import second_largest
from .schemes import (
    Scheme,
    SchemeLike,
    changed,
    for_whole_tensor,
    unrotated,
    with_blocks,
    with_finest_block,
)
from .versions import LATEST_VERSION, version_of
