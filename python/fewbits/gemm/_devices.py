"""Picks what runs a problem on a device."""

import torch

from .._ops import Call, Constraints, Implementation, Problem, Product, Refusal, buffers_of
from .._quant import is_aligned
from .._runtime import cache_of
from . import _portable
from ._cpu import ByWayOfCopies, OnCpu
from ._gpu.choice import chip_of
from ._nvidia import OnNvidia


def implement(
    product: Product, problem: Problem, call: Call, device: torch.device | None
) -> Implementation:
    found = kernels_for(product, problem, device)
    if device is None or isinstance(found, OnNvidia):
        return found
    if not _portable.has_kernels(device):
        is_portable = _portable.can_express(product, problem, call)
        return _portable.Portable(product, problem) if is_portable else ByWayOfCopies(found)
    buffers = [each for _, x in call.tensors() for each in buffers_of(x).present()]
    return found if all(map(is_aligned, buffers)) else ByWayOfCopies(found)


def kernels_for(product: Product, problem: Problem, device: torch.device | None) -> Implementation:
    """With no device, they are for the chip that the product names. Others get the CPU's."""
    constraints = product.constraints
    try:
        if device is None or (device.type == "cuda" and _portable.has_kernels(device)):
            index = None if device is None else device.index
            chip = chip_of(index, constraints.arch)
            number = -1 if index is None else index
            return OnNvidia(problem, chip, constraints, number, cache_of(product.cache))
        return on_cpu(product, problem)
    except Refusal as refusal:
        raise Refusal(f"{product.function}: {refusal.cause}", **refusal.changes) from None


def on_cpu(product: Product, problem: Problem) -> Implementation:
    if problem.siblings or problem.derives_scales:
        raise Refusal("only a GPU's tensor-core kernels take several weights")
    if product.choices != Constraints():
        # The CPU has its own tiles, but a plan that no GPU could run is refused here too.
        OnNvidia(problem, chip_of(None, product.choices.arch), product.constraints, -1)
    return OnCpu(product, problem)
