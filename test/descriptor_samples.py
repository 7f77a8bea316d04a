"""One of each kind of descriptor. test/data/version1_descriptors.pickle holds these too."""

import numpy as np
import torch

import fewbits as fb


def values():
    enums = (fb.dtype, fb.layout, fb.complex_transform, fb.OpClass, fb.gemm.Mode, fb.conv.Mode)
    enums += (
        fb.conv.Operator,
        fb.conv.IteratorAlgorithm,
        fb.conv.StrideSupport,
        fb.conv.SplitKMode,
    )
    scalars = (fb.int8, fb.int32, fb.float16, fb.bfloat16, fb.tfloat32, fb.float32, fb.float64)
    problem = fb.conv.Conv2dProblemSize(
        (2, 9, 8, 4), (6, 3, 2, 2), (1, 0), (2, 1), (1, 2), fb.conv.Mode.convolution, 3, 2
    )
    return [
        *(member for enum in enums for member in enum),
        *(scalar(-2.7) for scalar in scalars),
        *(getattr(fb, name)() for name in sorted(fb.__all__) if "Swizzle" in name),
        *(kind.packed((64, 3)) for kind in fb.layout if "Major" in kind.name),
        *(fb.TensorNHWC((3, 15, 60)), fb.layout.TensorNDHWC.packed((1, 2, 3, 4, 5))),
        *(fb.MatrixCoord(1, 2), fb.Tensor3DCoord(1, 2, 3), fb.Tensor4DCoord(1, 2, 3, 4)),
        *(fb.dim3(1, 2, 3), fb.gemm.GemmCoord(1, 2, 3), problem),
        fb.test.conv.Conv2dProblemVector([problem]),
        fb.test.conv.host.CachedTestKey("conv2d", "3x3", "s8", 1, 2, 3),
        fb.test.conv.host.CachedTestResult(7),
    ]


def views():
    buffers = [
        (torch.arange(6.0).view(3, 2).t(), fb.float32),
        (np.arange(6.0), fb.float64),
        (bytearray([0x10, 0x32, 0x54]), fb.dtype.u4),
    ]
    return [fb.get_tensor_ref(*each, fb.RowMajor(3)).view((2, 3)) for each in buffers]
