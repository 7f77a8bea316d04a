"""Says what vLLM and transformers do with a layer's schemes in this layout."""

from collections.abc import Collection, Sequence

import torch

from ....._formats import BF16, E4M3, E8M0, F16, Int, Scheme, changed
from ....._runtime import JsonObject
from ...source import ORIGINAL_DTYPE, with_dtype
from ..base import as_stored
from .arguments import (
    FLOATS,
    INTEGERS,
    MX_INPUTS,
    NAMED_FORMATS,
    NVFP4,
    PACKED,
    SCALE_FORMATS,
)


def format_for(weights: Scheme, inputs: Scheme | None, is_static: bool) -> str:
    """Returns the format in which vLLM takes these schemes, if it takes them in any."""
    if as_stored(weights) in NAMED_FORMATS:
        return NAMED_FORMATS[as_stored(weights)]
    if weights.element == E4M3:
        return FLOATS
    # vLLM takes any 8-bit input of INTEGERS for int8.
    if weights.element.bits != 8 or inputs is None or not _is_integer(inputs, 8):
        return PACKED
    is_plain = not weights.zero_point and _extent(weights) in ("tensor", "row")
    return INTEGERS if is_plain or not _takes_packed(weights, inputs, is_static) else PACKED


def input_that_vllm_uses(weights: Scheme, inputs: Scheme | None) -> Scheme | None:
    """Returns another input scheme, if vLLM would drop this one's format without an error."""
    weights = as_stored(weights)
    if inputs is None or inputs.element == E4M3:
        return None
    if weights in MX_INPUTS:
        return None if as_stored(inputs) == weights else MX_INPUTS[weights]
    is_fp8 = weights.element == E4M3 and _extent(weights) != "run"
    return Scheme(E4M3, "row") if is_fp8 else None


def vllm_takes(weights: Scheme, inputs: Scheme | None, is_static: bool) -> bool:
    """Returns whether vLLM has a kernel for these schemes, on some GPU."""
    stored, extent = as_stored(weights), _extent(weights)
    if stored == NVFP4:
        return inputs is None or as_stored(inputs) == NVFP4
    if stored in MX_INPUTS:
        return not is_static
    if weights.element == E4M3:
        return extent in ("tensor", "row") or (extent == "tile" and not is_static)
    if format_for(weights, inputs, is_static) == INTEGERS:
        assert inputs is not None
        is_plain = not weights.zero_point and extent in ("tensor", "row")
        return is_plain and (is_static or inputs.block == "row")
    if inputs is not None and inputs.element == E4M3:
        is_plain = not weights.zero_point and extent == "run"
        return is_plain and weights.element.bits == 4 and inputs.block == "row"
    return _takes_packed(weights, inputs, is_static)


def _takes_packed(weights: Scheme, inputs: Scheme | None, is_static: bool) -> bool:
    if weights.element.bits < 2 or _extent(weights) not in ("row", "run"):
        return False
    return inputs is None or (
        (_is_integer(inputs, 8) or _is_integer(inputs, 4))
        and not (is_static or inputs.zero_point)
        and _extent(inputs) in ("row", "run")
    )


def _is_integer(scheme: Scheme, bits: int) -> bool:
    return isinstance(scheme.element, Int) and scheme.element.bits == bits


def _extent(scheme: Scheme) -> str:
    """Returns what shares one scale: a "tensor", a "row", a "run" within a row, or a "tile"."""
    if isinstance(scheme.block, tuple | int):
        return "run" if isinstance(scheme.block, int) else "tile"
    return "tensor" if scheme.block in (None, "tensor") else "row"


def transformers_stacks(weights: Scheme, layout: str) -> bool:
    """Returns whether transformers decodes an expert in this scheme rightly as it stacks it."""
    if weights.element == E4M3:
        return _extent(weights) in ("tensor", "row")
    return not (weights.zero_point or weights.global_scale or layout == INTEGERS)


def for_transformers(
    config: JsonObject, weights: Collection[Scheme]
) -> tuple[JsonObject, Sequence[str]]:
    """Returns a model's config as transformers needs it to get our values, and notes if it cannot.

    By default it decodes at the first call. It then casts scales to the model's dtype, decodes
    NVFP4 and MX to bfloat16 even in a model of another dtype, and cannot load a model such as T5.
    Under `dequantize` it decodes while loading, with none of these faults, but it applies one
    scheme to all layers and quantizes nothing else.
    """
    quantization = config["quantization_config"]
    name = str(config.get("dtype") or config.get("torch_dtype"))
    dtype = getattr(torch, name, None)
    if "model_type" not in config or not isinstance(dtype, torch.dtype):
        return config, []
    fails = dtype != torch.bfloat16 and any(as_stored(each) in NAMED_FORMATS for each in weights)
    rounded = [
        scheme
        for scheme in weights
        if scheme.block is not None and scheme.scale_format not in (E4M3, E8M0)
        if dtype.itemsize < 4 and scheme.scale_format != SCALE_FORMATS[dtype]
    ]
    groups = list(quantization["config_groups"].values())
    is_simple = len(groups) == 1 and not any(
        (
            *(groups[0].get(f"{side}_activations") for side in ("input", "output")),
            quantization.get("kv_cache_scheme"),
        )
    )
    # Under `dequantize` it multiplies in the scales' own dtype.
    narrow = {F16, BF16} - {SCALE_FORMATS.get(dtype)}
    if is_simple and not any(scheme.scale_format in narrow for scheme in weights):
        return config | {"quantization_config": quantization | {"dequantize": True}}, []
    if fails:
        config = config | {"quantization_config": quantization | {ORIGINAL_DTYPE: name}}
        return with_dtype(config, "bfloat16"), [
            f"transformers can run these schemes only in bfloat16, so the config asks it for that "
            f"dtype. fewbits still loads {name}"
        ]
    return config, [
        f"transformers rounds the scales of {scheme} to {name}, and gets exactly our values from "
        f"{changed(scheme, scale_format=SCALE_FORMATS[dtype])}"
        for scheme in rounded[:1]
    ]
