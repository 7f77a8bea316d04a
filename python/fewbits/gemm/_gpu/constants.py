"""Declares every constant that a kernel of cpp/gemm/cuda/ reads from its `Config`.

A kernel's `Config` is a struct that source.py writes from some of the groups below. A field such
as `tile_m` becomes `Config::kTileM`, and a `CppType` such as `sum` becomes the type `Config::Sum`.
A `bytes` becomes the unsigned integer of that size. No field has a default, so a family cannot
forget one. No field is a size or a stride of the problem, so one kernel serves many sizes.

B is stored as (N, K). A "row" of an operand or of a stage is therefore a row of A or a column of
B, and it runs along K.
"""

import enum
from typing import NamedTuple


class CppType(NamedTuple):
    """Names a C++ type. One in memory has a size in bytes, which is also its alignment."""

    name: str
    size: int = 0


UINT8 = CppType("uint8_t", 1)
INT32, UINT32, FLOAT = CppType("int32_t", 4), CppType("uint32_t", 4), CppType("float", 4)
INT64, UINT64, DOUBLE = CppType("int64_t", 8), CppType("uint64_t", 8), CppType("double", 8)


# The headers have enums of the same names. The source spells a member by name: `StorePath::kTma`.


class StorePath(enum.Enum):
    """Says how results go from shared memory to D. store.cuh describes each path."""

    TMA = enum.auto()
    VECTORS = enum.auto()
    ELEMENTS = enum.auto()
    GENERAL = enum.auto()
    WORKSPACE = enum.auto()
    STASH = enum.auto()


class Requantization(enum.Enum):
    """Says how a quantized result is encoded. requantize.cuh has the fast paths."""

    GENERAL = enum.auto()
    INT8 = enum.auto()
    UINT8 = enum.auto()
    E4M3 = enum.auto()


class Decoding(enum.Enum):
    """Says how a code becomes a tensor core's operand. weight_scales.cuh lists the methods."""

    INTEGER = enum.auto()
    FLOAT = enum.auto()
    TABLE = enum.auto()
    BYTE_TABLE = enum.auto()
    NIBBLES = enum.auto()


class Scaling(enum.Enum):
    """Says where a decoded weight's block scale is applied, as weight_scales.cuh describes."""

    NONE = enum.auto()
    WEIGHTS = enum.auto()
    SUMS = enum.auto()


class Slicing(enum.Enum):
    """Says where the slices of K meet, if a kernel can have several (schedule.cuh)."""

    NONE = enum.auto()
    IN_CLUSTER = enum.auto()
    IN_WORKSPACE = enum.auto()


class StagedAs(enum.Enum):
    """Says what the staging kernel writes. staging.cuh describes each form."""

    CODES = enum.auto()
    DIGITS = enum.auto()
    FLOAT16 = enum.auto()
    BFLOAT16 = enum.auto()


class ScheduleConstants(NamedTuple):
    """Says which tiles a block computes (schedule.cuh)."""

    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int  # A cluster has this many blocks along M, which share their loads of B.
    cluster_n: int  # It has this many along N, which share their loads of A.
    slicing: Slicing
    may_stream: bool  # Its piece may ask for stream-K.
    steps_per_tile: int  # A tile along K takes a step for each of this many terms.
    products_in_turn: int  # A block computes a tile for this many siblings, which are combined.
    stretches: bool  # A block takes as many tiles along N as its piece says.
    listed: bool  # The grid has a row for each problem of a list, and is as wide as the widest.
    phased: bool  # Each tile takes one phase of a strided data gradient.
    grouped: bool
    grouped_along_k: bool
    order: CppType  # This swizzle orders the tiles.


class MainLoopConstants(NamedTuple):
    """Says what the tensor cores multiply, in either main loop."""

    stages: int
    swapped: bool  # B takes the instruction's rows, which are 64 in wgmma and 16 in mma.sync.
    element_bytes: int
    signed_a: bool
    signed_b: bool
    across_k: bool  # mma.sync reads both operands as across_k.cuh says.
    gathers_vectors: bool  # A pixel's channels are aligned runs of 16 bytes.
    promoted: bool  # The tensor cores' sums are added to float32 totals as they go.
    sum: CppType  # The tensor cores add in this type.
    total: CppType  # A slice of K is added up in this one.


class TermConstants(NamedTuple):
    """Describes staged operands to a main loop (staged.cuh). A list has four bits for each term."""

    staged_a: bool
    staged_b: bool
    term_planes_a: int  # The terms choose among this many planes.
    term_planes_b: int
    plane_of_term_a: bytes
    plane_of_term_b: bytes
    term_ranks: bytes  # A float term counts for 2^(-8 rank), and one of digits for 2^(7 rank).
    carries: bool  # Several launches add up their sums in the workspace.


class BlockScaleConstants(NamedTuple):
    """Describes the block scales of operands that are not decoded (block_scales.cuh)."""

    scale_rows_a: int  # This many neighbouring rows share a scale. It is 0 without block scales.
    scale_rows_b: int
    scales_at_once: int  # One load fetches the scales of this many steps.


class DecoderConstants(NamedTuple):
    """Says how the codes of B become numbers (decode.cuh)."""

    decoding: Decoding
    scaling: Scaling
    half: bool  # The codes become float16.
    code_bits: int
    code_constant: bytes  # Integers are XORed with this word, and floats multiplied by it.
    code_shift: int  # A code moves up by this many bits (FLOAT).
    gain_exponent: int  # A code is decoded to its value times 2 to this power.
    offset: int  # Adding this to a decoded integer gives its value.
    high_nibble_offset: int  # A 4-bit integer in the high half of a byte needs this much more.
    low_bytes: bytes  # These are the values of codes 0 to 7 (BYTE_TABLE).
    high_bytes: bytes  # These are the values of codes 8 to 15.
    table_entries: int  # The table in shared memory has this many (TABLE).
    has_scale_table: bool  # 8-bit scales are looked up in shared memory.
    block_zero_points: bool  # The decoder subtracts zero points.
    micro_levels: int  # This many of the finest levels have one bit for fewer than 16 codes.
    micro_values: bytes  # These are the two values of each, in the tensor cores' type.
    scale_levels: int  # This many levels above those change along K, or multiply one that does.
    bias_levels: int
    rounds_scales: bool  # Scales and biases are rounded to the tensor cores' type.
    planes: int  # Each element of A is stored as this many bfloat16 parts.


class DecodedTileConstants(NamedTuple):
    """Says how a tile of B is decoded (decode.cuh)."""

    piece_mma_steps: int  # This many MMA steps, of 32 bytes of K each, are decoded together.
    summed_k: int  # This many elements of K are summed before a promotion.


class WeightScaleConstants(NamedTuple):
    """Says how the scales of a decoded B are fetched (weight_scales.cuh)."""

    scale_span: int  # This many elements of K share a scale and a zero point.
    scales_at_once: int  # The scales and zero points of this many steps are fetched together.
    loads_scales_ahead: bool  # The next such fetch is under way while these are used.
    scale_unit: int  # One aligned load takes this many scales.
    zero_point_unit: int  # One aligned load takes this many zero points.
    bias_unit: int
    micro_unit: int  # One aligned load takes this many spans of a micro level.
    level_alignment: int  # The rows of levels of odd widths start and end at so many bits.


class EpilogueOperandConstants(NamedTuple):
    """Says which epilogue operands a tile has (epilogue_operands.cuh)."""

    factors_a: bool  # Each row of A has a factor, which is alpha times a scale.
    factors_b: bool  # Each column of B has a scale.
    folded_factors: bool  # B's factors include alpha and A's only scale.
    bias: bool
    zero_points_a: bool
    zero_points_b: bool
    dense_c: bool  # C has 8 or 16 bits, and each 8 neighbours in a row are one aligned access.
    requantization: Requantization


class StoreConstants(NamedTuple):
    """Says how results leave the registers (store.cuh)."""

    store_path: StorePath
    chunk_columns: int  # This many columns of a fragment go through a slot together.
    rolled_chunks: bool  # One copy of the code serves all chunks.
    slots: int  # Each warp has this many slots of shared memory.
    slot_bytes: int
    slot_element_bytes: int
    column_major_d: bool
    wide_sum: CppType  # The general path finishes in this type.


class TileEpilogueConstants(NamedTuple):
    """Says what the epilogue of tile_epilogue.cuh reads, and how."""

    scales_a: bool  # The sums still lack a scale for each row of A.
    scales_b: bool
    derives_global: bool  # A result whose scales are derived has a given global scale.
    vector_c: bool  # Each 8 neighbours in a row of C are one aligned access.
    vector_inputs: int  # These three have a bit for each input or result.
    vector_results: int
    shared_inputs: int  # All rows of such an input are the same.


class WgmmaConstants(NamedTuple):
    """Configures Hopper's main loop (pipeline.cuh and wgmma.cuh)."""

    consumers: int  # Each is a warpgroup.
    consumers_along_k: int  # This many take the same rows, and a part of each stage's K.
    has_gather_warps: bool
    instruction_columns: int
    consumer_registers: int  # A thread has this many. With 0, all warps have an equal share.
    producer_registers: int
    epilogue_registers: int  # It is 0 unless a warpgroup of its own runs the epilogue.
    along_k_a: bool  # A is K-major.
    along_k_b: bool
    b_has_taps: bool  # The map of B has a row for each filter, with its taps side by side.
    map_rank: int  # The TMA tensor maps have this many axes.
    prefetched_steps: int  # This much of B is fetched while the previous kernel is still running.


class MmaSyncConstants(NamedTuple):
    """Configures the main loop of other chips (mma_sync.cuh)."""

    threads: int
    column_warps: int  # This many warps lie along the instruction's columns.
    widened_fp8: bool  # The kernel converts fp8 to float16 in registers.
    e4m3_a: bool  # The 16-row operand is e4m3.
    e4m3_b: bool  # The other one is.


class ScalarTileConstants(NamedTuple):
    """Configures the general kernel (general.cuh), or one with a simulated accumulator."""

    along_k_a: bool  # A's neighbours in memory lie along K.
    along_k_b: bool
    complex: bool
    stochastic: bool  # The simulated accumulator rounds at random.
    value: CppType  # Elements are decoded to this type.
    sum: CppType


class GeneralConstants(NamedTuple):
    """Configures the stages of general.cuh."""

    stages: int
    # The operand has plain values of the stage's type, so cp.async takes them there.
    copies_a: bool
    copies_b: bool


class GroupedConvConstants(NamedTuple):
    """Configures grouped_conv.cuh."""

    group_channels: int
    group_filters: int
    slab: int  # A block takes this many of the input's channels.
    pitch: int  # The halo's pixels are this many bytes apart.
    tile_height: int
    tile_width: int
    halo_height: int
    halo_width: int
    warps: int
    stages: int
    filter_has_runs: bool  # If it is True, one aligned load takes up to four of its channels.
    stores_quads: bool  # If it is False, each result goes through write_result.
    requantization: Requantization
    sum: CppType


class DirectConstants(NamedTuple):
    """Configures the depthwise kernel (direct.cuh)."""

    unrolled_taps: int
    value: CppType  # Elements are decoded to this type.
    sum: CppType


class ReduceConstants(NamedTuple):
    """Configures the kernel that adds slices of K (reduce.cuh)."""

    complex: bool
    unscaled: bool  # The scales that are constant along K are still to be applied.
    partial: CppType  # A slice's sum has this type.
    sum: CppType


class DependentLaunchConstants(NamedTuple):
    """Says whether a short kernel may start before the previous one ends (schedule.cuh)."""

    programmatic_launch: bool


class ListGroupsConstants(NamedTuple):
    """Configures the kernel that runs before a grouped product (list_groups.cuh)."""

    cleared_bytes: int  # One store clears this many of the result. With 0, nothing is cleared.
    along_k: bool


class ReaderConstants(NamedTuple):
    """Says how a thread reads a run of each operand (reader.cuh)."""

    along_k_a: bool  # The run lies along K, and not along the rows.
    load_bytes_a: int  # One aligned load takes this many. With 0, each code has its own load.
    # This many neighbours share an entry of the scales, the zero points, each upper level and each
    # level of biases. A level that is absent has 0.
    sharing_a: bytes
    along_k_b: bool
    load_bytes_b: int
    sharing_b: bytes


class StagingConstants(NamedTuple):
    """Configures the kernel that stages an operand (staging.cuh)."""

    staged_as: StagedAs
    parts: int  # An element becomes this many parts or digits.
    has_finite_plane: bool  # A last plane repeats the leading part, without its infinities.
    part_gain: int  # Each lesser part is stored this many times larger than the one before.
    may_be_infinite: bool
    own_rows: int  # A thread takes this many.
    shared_by_groups: bool  # It is the A of a grouped product.


class GemvConstants(NamedTuple):
    """Configures the GEMV for any formats (gemv.cuh)."""

    long_is_a: bool
    own_rows: int  # A thread takes this many rows of the long operand.
    own_depth: int  # It takes this much of a tile's K.
    value: CppType  # Elements are decoded to this type.
    total: CppType


class DecodingGemvConstants(NamedTuple):
    """Configures the GEMV for weights of 4 or 8 bits (decoding_gemv.cuh)."""

    warps: int
    has_infinities: bool  # The format of B has.
    quantizes_input: bool
    input_recipe: CppType  # This says how A is quantized, and from which floats.
    swapped: bool  # B takes the instruction's rows, as in `MainLoopConstants`.
    sum: CppType
    total: CppType


Constants = (
    ScheduleConstants
    | MainLoopConstants
    | TermConstants
    | BlockScaleConstants
    | DecoderConstants
    | DecodedTileConstants
    | WeightScaleConstants
    | EpilogueOperandConstants
    | StoreConstants
    | TileEpilogueConstants
    | WgmmaConstants
    | MmaSyncConstants
    | ScalarTileConstants
    | GeneralConstants
    | GroupedConvConstants
    | DirectConstants
    | ReduceConstants
    | DependentLaunchConstants
    | ListGroupsConstants
    | ReaderConstants
    | StagingConstants
    | GemvConstants
    | DecodingGemvConstants
)
