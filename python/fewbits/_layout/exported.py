"""The descriptors that `fewbits` exports. Every name here without an underscore is public."""

# ruff: noqa: F401
from .._native import (
    MatrixCoord,
    OpClass,
    Tensor3DCoord,
    Tensor4DCoord,
    complex_transform,
    dim3,
    dtype,
    layout,
)
from .dgrad_swizzles import (
    StridedDgradHorizontalSwizzle,
    StridedDgradIdentitySwizzle1,
    StridedDgradIdentitySwizzle4,
)
from .layouts import (
    ColumnMajor,
    ColumnMajorInterleaved32,
    RowMajor,
    RowMajorInterleaved32,
    TensorC32RSK32,
    TensorNC32HW32,
    TensorNHWC,
)
from .refs import get_tensor_ref, named_classes as _named
from .scalars import bfloat16, float16, float32, float64, int8, int32, tfloat32
from .swizzles import (
    BatchedIdentitySwizzle,
    HorizontalSwizzle,
    IdentitySwizzle1,
    IdentitySwizzle2,
    IdentitySwizzle4,
    IdentitySwizzle8,
)

TensorRefF16RowMajor, TensorViewF16RowMajor = _named("f16", "RowMajor")
TensorRefF16ColumnMajor, TensorViewF16ColumnMajor = _named("f16", "ColumnMajor")
TensorRefF16NHWC, TensorViewF16NHWC = _named("f16", "TensorNHWC")
TensorRefBF16RowMajor, TensorViewBF16RowMajor = _named("bf16", "RowMajor")
TensorRefBF16ColumnMajor, TensorViewBF16ColumnMajor = _named("bf16", "ColumnMajor")
TensorRefBF16NHWC, TensorViewBF16NHWC = _named("bf16", "TensorNHWC")
TensorRefF32RowMajor, TensorViewF32RowMajor = _named("f32", "RowMajor")
TensorRefF32ColumnMajor, TensorViewF32ColumnMajor = _named("f32", "ColumnMajor")
TensorRefF32NHWC, TensorViewF32NHWC = _named("f32", "TensorNHWC")
TensorRefF64RowMajor, TensorViewF64RowMajor = _named("f64", "RowMajor")
TensorRefF64ColumnMajor, TensorViewF64ColumnMajor = _named("f64", "ColumnMajor")
TensorRefF64NHWC, TensorViewF64NHWC = _named("f64", "TensorNHWC")
TensorRefS8RowMajor, TensorViewS8RowMajor = _named("s8", "RowMajor")
TensorRefS8ColumnMajor, TensorViewS8ColumnMajor = _named("s8", "ColumnMajor")
TensorRefS8NHWC, TensorViewS8NHWC = _named("s8", "TensorNHWC")
TensorRefS32RowMajor, TensorViewS32RowMajor = _named("s32", "RowMajor")
TensorRefS32ColumnMajor, TensorViewS32ColumnMajor = _named("s32", "ColumnMajor")
TensorRefS32NHWC, TensorViewS32NHWC = _named("s32", "TensorNHWC")
TensorRefS8RowMajorInterleaved32, TensorViewS8RowMajorInterleaved32 = _named(
    "s8", "RowMajorInterleaved32"
)
TensorRefS8ColumnMajorInterleaved32, TensorViewS8ColumnMajorInterleaved32 = _named(
    "s8", "ColumnMajorInterleaved32"
)
TensorRefS8NC32HW32, TensorViewS8NC32HW32 = _named("s8", "TensorNC32HW32")
TensorRefS8C32RSK32, TensorViewS8C32RSK32 = _named("s8", "TensorC32RSK32")
