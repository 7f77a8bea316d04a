"""What the portable path of gemm/_portable.py needs for a convolution."""

from typing import Any

import torch
import torch.nn.functional as F

from .._ops.problem import BIAS_BUFFER, D_BUFFER
from ..gemm._gpu.running import Runner
from ._geometry import Task

Tensor = torch.Tensor


def product(task: Task, a: Tensor, b: Tensor, bias: Tensor | None, alpha: float) -> Tensor:
    y = alpha * _convolve(task, a, b)
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.dim() - 2))


def _convolve(task: Task, a: Tensor, b: Tensor) -> Tensor:
    stride, before, after, dilation, groups, mirrored = task.geometry
    # Torch pads both ends of an axis alike, so the padding is a step of its own.
    padding = [side for ends in zip(before[::-1], after[::-1], strict=True) for side in ends]
    zeros = [0] * len(stride)
    settings = (stride, zeros, dilation, False, zeros, groups)
    flipped = list(range(2, a.dim())) if mirrored else []
    backward = torch.ops.aten.convolution_backward
    if task.operator == "fprop":
        return torch.convolution(F.pad(a, padding), b.flip(flipped), None, *settings)
    # Of the tensor whose gradient is wanted, only the shape is read.
    result = a.new_empty(task.shape)
    if task.operator == "dgrad":
        padded = F.pad(result, padding)
        gradient, _, _ = backward(a, padded, b.flip(flipped), None, *settings, [True, False, False])
        return F.pad(gradient, [-side for side in padding])
    _, gradient, _ = backward(a, F.pad(b, padding), result, None, *settings, [False, True, False])
    return gradient.flip(flipped)


def storing_terms(run: Runner, terms: tuple[int, int]) -> Runner:
    """Stores the result's only scale and zero point before each run, as a GPU kernel would."""

    def store_and_run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
        for buffer, word in zip(buffers[D_BUFFER + 1 : BIAS_BUFFER], terms, strict=True):
            if buffer is not None:
                target = buffer.view(-1).view(torch.uint8)[:4]
                target.copy_(torch.tensor(list(word.to_bytes(4, "little")[: len(target)])))
        run(buffers, alpha, beta)

    return store_and_run
