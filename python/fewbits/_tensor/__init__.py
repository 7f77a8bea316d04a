"""QuantizedTensor, and the functions that make and store one."""

from . import pickling  # It registers itself.
from .contents import Contents
from .files import manifest, simulated
from .flat import Flat, Form, assembled, flatten, packings_of, unflatten
from .gradients import has_gradient, lost_gradient, refuse_under_transforms
from .quantize import fake_quantize, min_max
from .reordering import can_lie, in_order, lies_densely, reorderer
from .sharded import dequantized, is_dtensor, is_packed, unsharded
from .structure import repacked
from .tensor import (
    FUNCTIONS,
    INTERCEPTORS,
    OPERATORS,
    NeedsValues,
    QuantizedTensor,
    check_writable,
    followed,
    from_parts,
    tensors_among,
    values_of,
)
from .torch_dtypes import holds_codes
