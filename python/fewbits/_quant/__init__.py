"""Quantizes plain tensors into plain buffers and back, on each back end."""

from .accumulator import (
    Accumulator,
    RunningSum,
    SimulatedSum,
    TensorCoreSum,
    as_text,
    running_sum,
    saturates,
    seed_of,
)
from .codecs import (
    KEEP_INFINITY,
    NO_CODE,
    PROPAGATE,
    RANDOM_BITS,
    REPORT,
    Codec,
    codec_of,
    has_nan,
    native_codec,
)
from .codes import pack
from .derivatives import check_learnable, may_have_tangents
from .eager import packing_for
from .exactness import check_cast, holds_cast, narrowing_scale
from .expressions import Compiled, compiled
from .given import (
    Numbers,
    NumbersLike,
    as_numbers,
    checked_random_bits,
    checked_seed,
    for_kernels,
    implied_scheme,
    is_float,
)
from .memory import is_aligned, materialized, with_storage
from .native import record_kernels
from .operators import TextRecipe, as_tensor, round_as, with_scales
from .options import (
    Options,
    checked_numbers,
    checked_offset,
    checked_recipe,
    is_stochastic,
    planned_call,
    result_dtype,
    traced_options,
)
from .packing import (
    BIAS_BUFFERS,
    SCALE_BUFFERS,
    Buffers,
    Extents,
    Grid,
    Packing,
    Shape,
    ceil_div,
    compacted,
    global_scale_in,
    inverse,
    memory_order,
    packing_of,
    permuted,
    round_up,
    strides_of,
)
from .portable import factors_of
from .recipe import Given, Recipe, as_stored, recipe_of
from .tensor_core import TensorCore, is_tensor_core
