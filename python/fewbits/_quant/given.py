"""Checks the scales, zero points and seeds that a caller supplies, and puts them in one form."""

import array
import math
import numbers
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch.autograd import forward_ad

from .._formats import F32, Int, Scheme, changed, storable_range
from .._native.quant import has_entry_outside
from .._native.runtime import DefaultFloats
from .._runtime import integer, is_compiling, is_intercepted, strided_tensor
from . import native
from .codecs import RANDOM_BITS
from .memory import materialized, readable, with_storage
from .packing import Packing
from .portable.strict import is_traced
from .recipe import Given

Numbers = float | torch.Tensor | None
# A public function also takes the entries of a tensor as lists or as an array.
NumbersLike = Numbers | np.number | np.ndarray | Sequence["NumbersLike"]

_SEEDS = 2**62


def as_numbers(
    value: NumbersLike, name: str, device: torch.device, keeps_graph: bool = False
) -> Numbers:
    """Returns a Python number, or a tensor on `device`. Integers stay integers.

    A tensor is detached, unless `keeps_graph` asks that derivatives still reach it.
    """
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, (list, tuple, np.ndarray)):
        return _from_entries(value, name, device)
    if not isinstance(value, torch.Tensor) or value.is_complex():
        raise TypeError(f"{name} must be a real number or tensor, not {type(value).__name__}")
    if strided_tensor(value, name).device == device:
        return value if keeps_graph else value.detach()
    if value.is_cpu and value.numel() == 1:
        with_storage(value, name)
        return value.to(device) if keeps_graph and _may_have_derivative(value) else value.item()
    raise ValueError(f"{name} is on {value.device} but the data is on {device}: move it with .to()")


def _may_have_derivative(x: torch.Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def _from_entries(
    entries: Sequence[NumbersLike] | np.ndarray, name: str, device: torch.device
) -> torch.Tensor:
    # Torch takes no array with a negative stride.
    entries = entries.copy() if isinstance(entries, np.ndarray) else entries
    try:
        tensor = torch.as_tensor(entries, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must hold real numbers, in rows of one length ({error})") from None
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, not complex ones")
    if tensor.is_floating_point() and not isinstance(entries, np.ndarray):
        # Torch's default dtype may be too narrow.
        tensor = torch.as_tensor(entries, dtype=torch.float64, device="cpu")
    return _on_device(_as_float32(tensor) if tensor.dtype == torch.float64 else tensor, device)


def _on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    is_real_gpu = device.type == "cuda" and not is_intercepted()
    if not (is_real_gpu and tensor.numel() and torch.cuda.is_current_stream_capturing()):
        return tensor.to(device)
    # A CUDA graph cannot hold a copy from the host, but it keeps its kernels' arguments.
    dtype = torch.float32 if tensor.is_floating_point() else torch.int64
    filled = torch.zeros(tensor.numel(), dtype=dtype, device=device)
    torch._foreach_add_(filled.split(1), tensor.flatten().to(dtype).tolist())
    return filled.view(tensor.shape)


def _as_float32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float32 or is_compiling():
        return tensor.to(torch.float32)
    with DefaultFloats():
        return tensor.to(torch.float32)


def is_float(zero_point: Numbers) -> bool:
    if zero_point is not None and isinstance(zero_point, torch.Tensor):
        return zero_point.is_floating_point()
    return isinstance(zero_point, float)


def implied_scheme(
    function: str,
    scheme: Scheme,
    scale: Numbers,
    zero_point: Numbers,
    global_scale: Numbers,
    prefix: str = "",
) -> Scheme:
    """Returns the scheme with the scale, zero point and global scale that were given for it."""
    if scale is not None and scheme.block is None:
        scheme = changed(scheme, block="tensor")
    if zero_point is not None and not scheme.zero_point:
        scheme = changed(scheme, zero_point=True)
    if global_scale is not None and not scheme.global_scale:
        scheme = changed(scheme, global_scale=True)
    if scheme.global_scale and scale is not None and global_scale is None:
        raise ValueError(
            f"{function}: {scheme} has two levels, so {prefix}scale needs {prefix}global_scale too"
        )
    if isinstance(global_scale, torch.Tensor) and global_scale.dtype.itemsize < 4:
        raise TypeError(
            f"{function}: {prefix}global_scale is {global_scale.dtype}, but must be float32"
        )
    return scheme


class _SeedBuffer(threading.local):
    """Torch's generator writes a seed here, which is quicker than making a tensor for each."""

    def __init__(self) -> None:
        words = array.array("q", [0])
        with torch.inference_mode(False):
            self.parts = torch.frombuffer(words, dtype=torch.int64).random_, words


_seed_buffer = _SeedBuffer()


def draw_seed(x: torch.Tensor) -> int | torch.Tensor:
    """Draws the seed that `checked_seed` would for x's device, in a call that no tracer sees."""
    # Kernels that are recorded on the CPU must be a GPU's, which load their seed.
    if not x.is_cpu or native.recording is not None:
        return checked_seed("", None, x.device)
    draw, words = _seed_buffer.parts
    draw()
    return words[0] % _SEEDS


def checked_seed(function: str, seed: object, device: torch.device) -> int | torch.Tensor:
    """Returns an integer modulo 2^64, or an int64 tensor. None draws one from torch's generator."""
    if seed is None:
        return torch.randint(_SEEDS, (), dtype=torch.int64, device=device)
    if not isinstance(seed, torch.Tensor):
        return integer(seed, f"{function}: seed", -(2**63), 2**64 - 1) % 2**64
    if seed.numel() != 1 or seed.is_floating_point() or seed.is_complex():
        raise TypeError(
            f"{function}: seed must hold one integer, not {seed.numel()} of {seed.dtype}"
        )
    if seed.device != device and seed.is_cpu:
        return int(with_storage(seed, f"{function}: seed")) % 2**64
    if seed.device != device:
        raise ValueError(f"{function}: seed is on {seed.device} but the data is on {device}")
    return materialized(seed, f"{function}: seed").to(torch.int64)


def checked_random_bits(function: str, random_bits: object, is_stochastic: bool) -> int:
    count = integer(random_bits, f"{function}: random_bits", 1, RANDOM_BITS)
    if count != RANDOM_BITS and not is_stochastic:
        raise ValueError(f"{function}: random_bits is {count}, but no rounding is 'stochastic'")
    return count


def for_kernels(function: str, packing: Packing, given: Given, prefix: str = "") -> Given:
    """Converts the numbers to floats, or to float32 tensors with the blocks in memory order.

    `prefix` begins their names among the function's arguments.
    """
    if given.scale is None and given.zero_point is None and given.global_scale is None:
        return given
    if not packing.scheme._is_simple and not (given.scale is given.zero_point is None):
        raise ValueError(
            f"{function}: {packing.scheme} works out its own scales, so it takes no {prefix}scale "
            f"or {prefix}zero_point. To wrap codes whose scales you have, call fewbits.from_codes"
        )
    zero_range = (-math.inf, math.inf)
    element = packing.scheme.element
    if isinstance(element, Int) and not packing.float_zero_points:
        zero_range = storable_range(element.bits, element.signed)
    global_scale = given.global_scale
    if isinstance(global_scale, torch.Tensor) and global_scale.numel() != 1:
        raise ValueError(
            f"{function}: {prefix}global_scale has {global_scale.numel()} entries, not 1"
        )
    return Given(
        scale=_laid_out(given.scale, f"{function}: {prefix}scale", packing, 0, math.inf),
        zero_point=_laid_out(
            given.zero_point, f"{function}: {prefix}zero_point", packing, *zero_range
        ),
        global_scale=_laid_out(
            global_scale, f"{function}: {prefix}global_scale", packing, 0, math.inf
        ),
        seed=given.seed,
        offset=given.offset,
    )


def _is_transposed(shape: Sequence[int], grid: Sequence[int]) -> bool:
    own, wanted = ([size for size in each if size != 1] for each in (shape, grid))
    return own != wanted and sorted(own) == sorted(wanted)


def _laid_out(value: Numbers, name: str, packing: Packing, least: float, most: float) -> Numbers:
    if value is None:
        return None
    if not isinstance(value, torch.Tensor):
        if not (least <= value <= most and abs(value) <= F32.max):
            raise ValueError(f"{name} is {value}, but must be finite and from {least} to {most}")
        return float(value)
    if value.numel() not in (1, packing.blocks):
        each_block = f" or {packing.blocks}, for the blocks {packing.grid}"
        raise ValueError(
            f"{name} has {value.numel()} entries, but {packing.scheme} on the shape "
            f"{packing.shape} needs 1{each_block * (packing.blocks != 1)}"
        )
    is_real = not is_traced(value)
    # This check would synchronise a GPU, so there the kernels make such a block NaN instead.
    # Kernels that are only recorded leave no values to check.
    is_known = is_real and value.is_cpu and native.recording is None
    if is_known and value.numel() == 1 and value.dtype in (torch.float32, torch.int64):
        # Reading one number is quicker than passing its tensor.
        number = with_storage(value, name).item()
        # Under flush-to-zero, a subnormal number reads as 0.0.
        is_exact = number != 0 or isinstance(number, int)
        if is_exact and least <= number <= most and abs(number) <= F32.max:
            return float(number)
    if value.dim() > 1 and _is_transposed(value.shape, packing.grid):
        raise ValueError(
            f"{name} has the shape {tuple(value.shape)}, but {packing.scheme} on the shape "
            f"{packing.shape} has the blocks {packing.grid}: transpose it"
        )
    value = _as_float32(readable(value, name) if is_real else value)
    # Along one axis, the blocks are in memory order already.
    if value.numel() != 1 and packing.blocks not in packing.grid:
        value = value.reshape(packing.grid).permute(packing.order)
    value = value.contiguous()
    if is_known and has_entry_outside(value, least, most):
        raise ValueError(f"{name} has an entry outside {least} to {most}")
    return value
