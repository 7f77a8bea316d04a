"""Computes the operators of a convolution by torch's own, for a device that has no kernels."""

import torch
import torch.nn.functional as F

from ._geometry import Task


def convolve(task: Task, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    stride, before, after, dilation, groups, mirrored = task.geometry
    # Torch pads both ends of an axis alike, so the padding is a step of its own.
    padding = [side for ends in zip(before[::-1], after[::-1], strict=True) for side in ends]
    zeros = [0] * len(stride)
    settings = (stride, zeros, dilation, False, zeros, groups)
    flipped = list(range(2, a.dim())) if mirrored else []
    backward = torch.ops.aten.convolution_backward
    if task.operator == "fprop":
        return torch.convolution(F.pad(a, padding), b.flip(flipped), None, *settings)
    # Torch reads only the shape of the tensor whose gradient is wanted.
    result = a.new_empty(task.shape)
    if task.operator == "dgrad":
        padded = F.pad(result, padding)
        gradient, _, _ = backward(a, padded, b.flip(flipped), None, *settings, [True, False, False])
        return F.pad(gradient, [-side for side in padding])
    _, gradient, _ = backward(a, F.pad(b, padding), result, None, *settings, [False, True, False])
    return gradient.flip(flipped)
