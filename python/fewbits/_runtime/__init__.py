"""Argument checks, tracing, NVRTC and the disk store, which all the other packages use."""

from .allocation import allocator
from .arguments import (
    FLOAT_DTYPES,
    MAX_RANK,
    DTypeLike,
    ScalarClass,
    broadcasts,
    check_not_fake,
    check_out,
    check_out_matches,
    choice,
    flag,
    float_dtype,
    float_tensor,
    integer,
    is_list_of_sizes,
    strided_tensor,
    without_scalar_class,
)
from .atomic import is_special, new_folder, replacing
from .background import compile_in_background
from .caches import cache_of, token_of
from .compiler import (
    Binary,
    binary_of,
    compile_all,
    compile_kernel,
    headers_of,
    kernel_store_counts,
    ptx_of,
    target_of,
)
from .dispatch import (
    OPAQUE_OPERATORS,
    active_transforms,
    call_directly,
    constant_when_traced,
    define,
    define_composite,
    is_compiling,
    is_intercepted,
    library,
    needs_dispatcher,
    records_whole_calls,
    takes_autograd_functions,
)
from .dynamo import whole_or_eager, with_side_effects
from .json_text import MAX_BYTES, JsonObject, parse_object, read_object
from .progress import progress_bar
from .sass import disassembled
from .sizes import format_size, parse_size
from .symbolic import is_followed, record_call, refuse_input_of_jit, unseen_by_jit, unseen_by_modes
from .version import __version__
