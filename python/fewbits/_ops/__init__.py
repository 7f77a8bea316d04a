"""The front end of every product: it describes a call, plans it once, and launches it."""

from .._native.gemm_call import Role
from .apart import AnyPlanned
from .call import (
    IN_SCALES,
    OPERANDS,
    OUT_SCALES,
    Call,
    Raw,
    Results,
    buffers_of,
    plain_values,
    role_of,
)
from .constraints import Constraints, Refusal, TypeRefusal, keywords_text
from .epilogues import as_argument, evaluated
from .explain import graph_reports, planned
from .front_end import multiply
from .kernel import Kernel
from .kinds import (
    Kind,
    natural_result,
    order_of,
    quantized_stand_in,
    stand_in_like,
    sum_type_of,
    type_of,
)
from .lists import PlannedList, multiply_list
from .operands import Operands, describe, describe_strided, element_of
from .outputs import Output
from .planning import Planned, spare_copy
from .problem import (
    BATCH_AXES,
    CONSTANT,
    LARGEST_EXTENT,
    Axis,
    Element,
    Function,
    Gather,
    GatherAxis,
    InputFloats,
    Matrix,
    Operand,
    Problem,
    Shape,
    Storage,
    Sum,
    merged_axis,
    require_broadcast,
)
from .product import (
    Biases,
    Copy,
    Implementation,
    Inputs,
    Like,
    ListLaunch,
    Lowering,
    OutSchemes,
    Product,
    Request,
    Runner,
    Shared,
    Weights,
    fused_request,
    request_of,
)
from .quantizing import Quantization
from .results import Outline, gives_view, is_encoded
