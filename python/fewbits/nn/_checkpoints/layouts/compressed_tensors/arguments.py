"""Translates between a scheme and the `weights` or `input_activations` of a config group."""

import torch

from ....._formats import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    Block,
    Float,
    Int,
    Scheme,
    changed,
    scheme as parse,
)
from ....._runtime import JsonObject
from ..base import as_stored, has_plain_scales, size_in, tile_in

NAME = "compressed-tensors"
NVFP4, MXFP4, MXFP8 = parse("nvfp4"), parse("mxfp4"), parse("mxfp8")
# These have the rules by which the package chooses the scales of an input.
MX_INPUTS = {MXFP4: parse("mxfp4:even"), MXFP8: parse("mxfp8:rceil")}
SCALE_FORMATS = {torch.float32: F32, torch.bfloat16: BF16, torch.float16: F16}
PACKED, INTEGERS, FLOATS = "pack-quantized", "int-quantized", "float-quantized"
NAMED_FORMATS = {
    NVFP4: "nvfp4-pack-quantized",
    MXFP4: "mxfp4-pack-quantized",
    MXFP8: "mxfp8-quantized",
}
NAIVE = "naive-quantized"  # It has the entries of INTEGERS or of FLOATS.
MIXED, DENSE = "mixed-precision", "dense"
# The package has only signed integers. This mark, which it ignores, gives us back our own.
_UNSIGNED = {"fewbits_unsigned": True}
TAKES = (
    "it takes int1 to int8 or e4m3 by tensor, row, run or tile with f32, bf16 or f16 scales; "
    "nvfp4; mxfp4; and mxfp8"
)


def scheme_of(arguments: JsonObject, scale_format: Float = F32) -> Scheme:
    """Returns the scheme that a config's arguments describe, or raises if there is none."""
    if not isinstance(arguments, dict):
        raise ValueError(f"its quantization arguments are {arguments!r:.40}, not an object")
    if arguments.get("actorder") not in (None, False, "weight", "static"):
        raise ValueError(
            f"its actorder is {arguments['actorder']!r:.40}, which reorders the groups"
        )
    # The package takes these words in any letter case, and has defaults for what is absent.
    words = {k: v.lower() for k in ("type", "strategy") if isinstance(v := arguments.get(k), str)}
    arguments = {"type": "int", "num_bits": 8, "symmetric": True} | arguments | words
    kind, bits = arguments["type"], size_in(arguments, "num_bits")
    block, is_symmetric = _block_of(arguments), arguments["symmetric"]
    if not isinstance(is_symmetric, bool):
        raise ValueError(f"its symmetric is {is_symmetric!r:.40}, but must be true or false")
    if arguments.get("dynamic") not in (None, False, True, "local"):
        raise ValueError(
            f"its dynamic is {arguments['dynamic']!r:.40}, which fewbits does not know"
        )
    is_two_level = arguments.get("strategy") == "tensor_group"
    if kind == "int" and bits <= 8 and not is_two_level:
        return Scheme(Int(bits), block, scale_format=scale_format, zero_point=not is_symmetric)
    if kind == "float" and is_symmetric:
        is_mx = "uint8" in str(arguments.get("scale_dtype"))
        if bits == 8 and not is_two_level and (block == 32 or not is_mx):
            return MXFP8 if is_mx else Scheme(E4M3, block, scale_format=scale_format)
        if bits == 4 and (block, is_two_level) in ((16, True), (32, False)):
            return NVFP4 if is_two_level else MXFP4
    keys = ("type", "num_bits", "strategy", "group_size", "symmetric", "scale_dtype")
    raise ValueError(f"fewbits does not know { {key: arguments.get(key) for key in keys} }")


def input_scheme_of(arguments: JsonObject) -> Scheme:
    scheme = scheme_of(arguments)
    if scheme.zero_point and arguments.get("observer_kwargs") == _UNSIGNED:
        return changed(scheme, element=Int(scheme.element.bits, signed=False))
    return MX_INPUTS.get(scheme, scheme)


def _block_of(arguments: JsonObject) -> Block:
    strategy = arguments.get("strategy")
    if strategy is None:
        size = arguments.get("group_size")
        strategy = "tensor" if size is None else "channel" if size == -1 else "group"
    if strategy in ("group", "tensor_group"):
        return size_in(arguments, "group_size")
    if strategy == "block":
        return tile_in(arguments, "block_structure")
    if strategy not in ("tensor", "channel", "token"):
        raise ValueError(f"its strategy is {strategy!r:.40}, which fewbits does not know")
    return "tensor" if strategy == "tensor" else "row"


def arguments_of(scheme: Scheme, of_input: bool) -> JsonObject | None:
    """Returns the arguments for a scheme, or None if compressed-tensors has no such scheme."""
    if not has_plain_scales(scheme):
        return None
    scheme, element = as_stored(scheme), scheme.element
    found: JsonObject = {
        "num_bits": element.bits,
        "type": "int" if isinstance(element, Int) else "float",
        "symmetric": not scheme.zero_point,
        "dynamic": False,
    }
    if scheme in NAMED_FORMATS:
        is_mx = scheme.scale_format == E8M0
        return found | {
            "strategy": "group" if is_mx else "tensor_group",
            "group_size": scheme.block,
            "scale_dtype": "torch.uint8" if is_mx else "torch.float8_e4m3fn",
        }
    # Unsigned integers are signed ones with another zero point.
    is_integer = isinstance(element, Int) and (element.signed or scheme.zero_point)
    is_known = (is_integer and element.bits <= 8) or element == E4M3
    has_float_scales = scheme.scale_format in (F32, BF16, F16) and not scheme.global_scale
    if not is_known or not has_float_scales or scheme.along not in (-1, *[1] * (not of_input)):
        return None
    if of_input and unsigned_offset(scheme):
        found["observer_kwargs"] = _UNSIGNED
    if isinstance(scheme.block, tuple):
        return found | {"strategy": "block", "block_structure": list(scheme.block)}
    if isinstance(scheme.block, int):
        return found | {"strategy": "group", "group_size": scheme.block}
    if scheme.block == "row" or (scheme._channel_axis in (0, -2) and not of_input):
        return found | {"strategy": "token" if of_input else "channel"}
    return found | {"strategy": "tensor"} if scheme.block in (None, "tensor") else None


def unsigned_offset(scheme: Scheme) -> int:
    """Returns what to subtract from an unsigned code to get the package's signed one."""
    element = scheme.element
    return 0 if not isinstance(element, Int) or element.signed else 1 << (element.bits - 1)


def packs_zero_points(scheme: Scheme, layout: str) -> bool:
    return layout == PACKED and scheme.block != "tensor" and not isinstance(scheme.block, tuple)
