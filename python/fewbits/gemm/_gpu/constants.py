"""Declares every constant that a kernel of cpp/gemm/cuda/ reads from its `Config`.

A kernel's `Config` is a struct that source.py writes from some of the groups below. A field such
as `tile_m` becomes `Config::kTileM`, and a `CppType` such as `sum` becomes the type `Config::Sum`.
No field has a default, so a family cannot forget one. No field is a size or a stride of the
problem, so one kernel serves many sizes.

B is stored as (N, K). A "row" of an operand or of a stage is therefore a row of A or a column of
B, and it runs along K.
"""

import enum
from typing import NamedTuple


class CppType(NamedTuple):
    """A C++ type. One that lies in memory has a size in bytes, which is also its alignment."""

    name: str
    size: int = 0


UINT8 = CppType("uint8_t", 1)
INT32, UINT32, FLOAT = CppType("int32_t", 4), CppType("uint32_t", 4), CppType("float", 4)
INT64, UINT64, DOUBLE = CppType("int64_t", 8), CppType("uint64_t", 8), CppType("double", 8)


class Bits(NamedTuple):
    """A bit pattern of an unsigned type."""

    type: CppType
    value: int


# The headers have enums of the same names. The source spells a member by name: `StorePath::kTma`.


class StorePath(enum.Enum):
    """How results go from shared memory to D. store.cuh describes each path."""

    TMA = enum.auto()
    VECTORS = enum.auto()
    ELEMENTS = enum.auto()
    GENERAL = enum.auto()
    WORKSPACE = enum.auto()


class Requantization(enum.Enum):
    """How a quantized result is encoded. requantize.cuh has the fast paths."""

    GENERAL = enum.auto()
    INT8 = enum.auto()
    UINT8 = enum.auto()
    E4M3 = enum.auto()


class Decoding(enum.Enum):
    """How a code becomes a tensor core's operand. decode.cuh describes each method."""

    INTEGER = enum.auto()
    FLOAT = enum.auto()
    TABLE = enum.auto()
    BYTE_TABLE = enum.auto()


class Scaling(enum.Enum):
    """Where a decoded weight's block scale is applied. weight_scales.cuh describes each place."""

    NONE = enum.auto()
    WEIGHTS = enum.auto()
    SUMS = enum.auto()


class ScheduleConstants(NamedTuple):
    """Which tiles a block computes (schedule.cuh)."""

    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int  # blocks of a cluster along M, which share their loads of B
    cluster_n: int  # blocks of a cluster along N, which share their loads of A
    cluster_slices: int  # slices of K that are added within a cluster
    workspace_slices: int  # slices of K that are added by a second kernel
    grouped: bool
    order: CppType  # the swizzle that orders the tiles


class OperandConstants(NamedTuple):
    """What the tensor cores multiply, in either main loop."""

    element_bytes: int
    signed_a: bool
    signed_b: bool
    gathers_vectors: bool  # whether a pixel's channels are aligned runs of 16 bytes
    promoted: bool  # whether the tensor cores' sums are added to float32 totals as they go
    sum: CppType  # of the tensor cores
    total: CppType  # over a slice of K


class BlockScaleConstants(NamedTuple):
    """The block scales of operands that are not decoded (block_scales.cuh)."""

    scale_rows_a: int  # neighbouring rows that share a scale, or 0 without block scales
    scale_rows_b: int
    scales_at_once: int  # steps whose scales one load fetches


class DecoderConstants(NamedTuple):
    """How the codes of B become numbers (decode.cuh)."""

    decoding: Decoding
    scaling: Scaling
    half: bool  # whether they become float16
    code_bits: int
    code_constant: Bits  # a pair that codes are XORed with (INTEGER) or multiplied by (FLOAT)
    code_shift: int  # bits by which a float's code moves up
    offset: int  # is added to a decoded integer to give its value
    low_bytes: Bits  # the values of codes 0 to 7 (BYTE_TABLE)
    high_bytes: Bits  # the values of codes 8 to 15
    table_entries: int  # of the table in shared memory (TABLE)
    has_scale_table: bool  # whether 8-bit scales are looked up in shared memory
    block_zero_points: bool  # whether the decoder subtracts zero points
    planes: int  # bfloat16 parts that each element of A is stored as


class DecodedTileConstants(NamedTuple):
    """How a tile of B is decoded (decode.cuh), and its scales fetched (weight_scales.cuh)."""

    piece_mma_steps: int  # MMA steps, of 32 bytes of K each, that are decoded together
    summed_k: int  # elements of K that are summed before a promotion
    scale_span: int  # elements of K that share a scale and a zero point
    scale_bits: int
    scales_at_once: int  # steps whose scales and zero points are fetched together
    scale_unit: int  # scales that one aligned load takes
    zero_point_unit: int  # zero points that one aligned load takes


class EpilogueOperandConstants(NamedTuple):
    """Which epilogue operands a tile has (epilogue_operands.cuh)."""

    factors_a: bool  # alpha times a scale, for each row of A
    factors_b: bool  # a scale for each column of B
    folded_factors: bool  # whether B's factors include alpha and A's only scale
    bias: bool
    zero_points_a: bool
    zero_points_b: bool
    requantization: Requantization


class StoreConstants(NamedTuple):
    """How results leave the registers (store.cuh)."""

    store_path: StorePath
    chunk_columns: int  # of a fragment, which go through a slot together
    rolled_chunks: bool  # whether one copy of the code serves all chunks
    slots: int  # of shared memory, for each warp
    slot_bytes: int
    slot_element_bytes: int
    column_major_d: bool
    wide_sum: CppType  # that the general path finishes in


class WgmmaConstants(NamedTuple):
    """Hopper's main loop (pipeline.cuh and wgmma.cuh)."""

    stages: int
    swapped: bool  # whether B takes the instruction's 64-row side
    consumers: int  # warpgroups
    consumers_along_k: int  # consumers that take the same rows, and a part of each stage's K
    has_gather_warps: bool
    instruction_columns: int
    consumer_registers: int  # of a thread, or 0 to leave all warps an equal share
    producer_registers: int
    along_k_a: bool  # whether A is K-major
    along_k_b: bool
    map_rank: int  # of the TMA tensor maps
    prefetched_steps: int  # of B, while the previous kernel is still running


class MmaSyncConstants(NamedTuple):
    """The main loop of other chips (mma_sync.cuh)."""

    stages: int
    swapped: bool  # whether B takes the instruction's 16-row side
    threads: int
    column_warps: int  # warps along the instruction's columns
    widened_fp8: bool  # whether fp8 is converted to float16 in registers
    e4m3_a: bool  # whether the 16-row operand is e4m3
    e4m3_b: bool  # whether the other one is


class GeneralConstants(NamedTuple):
    """The general kernel (general.cuh)."""

    along_k_a: bool  # whether A's neighbours in memory lie along K
    along_k_b: bool
    complex: bool
    value: CppType  # of a decoded element
    sum: CppType


class DirectConstants(NamedTuple):
    """The depthwise kernel (direct.cuh)."""

    unrolled_taps: int
    value: CppType  # of a decoded element
    sum: CppType


class AccumulateConstants(NamedTuple):
    """The kernel of a simulated accumulator (accumulate.cuh)."""

    along_k_a: bool  # whether A's neighbours in memory lie along K
    along_k_b: bool
    stochastic: bool
    real: CppType  # that sums are worked out in


class ReduceConstants(NamedTuple):
    """The kernel that adds slices of K (reduce.cuh)."""

    slices_to_add: int
    complex: bool
    unscaled: bool  # whether the scales that are constant along K are still to be applied
    partial: CppType  # of a slice's sum
    sum: CppType


class CheckOffsetsConstants(NamedTuple):
    """The kernel that checks a grouped product's offsets (check_offsets.cuh)."""

    programmatic_launch: bool


class WidenConstants(NamedTuple):
    """The kernel that writes an operand as bfloat16 (widen.cuh)."""

    planes: int  # bfloat16 parts that each element becomes
    scaled: bool  # whether it applies scales that change along K
    in_eights: bool  # whether 8 codes are one aligned word, with one scale and one zero point
    thread_index: CppType  # that counts the grid's threads


Constants = (
    ScheduleConstants
    | OperandConstants
    | BlockScaleConstants
    | DecoderConstants
    | DecodedTileConstants
    | EpilogueOperandConstants
    | StoreConstants
    | WgmmaConstants
    | MmaSyncConstants
    | GeneralConstants
    | DirectConstants
    | AccumulateConstants
    | ReduceConstants
    | CheckOffsetsConstants
    | WidenConstants
)
