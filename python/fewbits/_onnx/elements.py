"""Says which schemes ONNX has, and with which type and opset."""

from typing import NamedTuple

from onnx_ir import DataType

from .._formats import BF16, E4M3, F16, F32, Float, Format, Int, Scheme


class Inexpressible(Exception):
    """ONNX has no exact form for something. Tracers add to the message, but not to `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Element(NamedTuple):
    type: DataType
    opset: int  # QuantizeLinear and DequantizeLinear take the type from this opset on.


BLOCKS_OPSET = OUTPUT_DTYPE_OPSET = 21
# A plain cast to one of these is a Cast node.
FLOATS: dict[Format, DataType] = {
    F32: DataType.FLOAT,
    F16: DataType.FLOAT16,
    BF16: DataType.BFLOAT16,
}
ELEMENTS: dict[Format, Element] = {
    Int(2): Element(DataType.INT2, 25),
    Int(2, signed=False): Element(DataType.UINT2, 25),
    Int(4): Element(DataType.INT4, 21),
    Int(4, signed=False): Element(DataType.UINT4, 21),
    Int(8): Element(DataType.INT8, 13),
    Int(8, signed=False): Element(DataType.UINT8, 13),
    Int(16): Element(DataType.INT16, 21),
    Int(16, signed=False): Element(DataType.UINT16, 21),
    E4M3: Element(DataType.FLOAT8E4M3FN, 19),
    Float(4, 3, "fnuz"): Element(DataType.FLOAT8E4M3FNUZ, 19),
    Float(5, 2): Element(DataType.FLOAT8E5M2, 19),
    Float(5, 2, "fnuz"): Element(DataType.FLOAT8E5M2FNUZ, 19),
    Float(2, 1, "none"): Element(DataType.FLOAT4E2M1, 23),
}


def refusal(scheme: Scheme, cause: str) -> Inexpressible:
    return Inexpressible(f"ONNX lacks the scheme {scheme}: {cause}")


def container_of(format: Format) -> Format:
    """Returns the format with the same codes that uses all of them."""
    return Int(format.bits, signed=format.signed) if isinstance(format, Int) else format


def is_float_cast(scheme: Scheme) -> bool:
    return scheme.block is None and scheme.element in FLOATS and not scheme.rotation


def element_of(scheme: Scheme, float_zero_points: bool) -> Element:
    """Refuses a scheme that DequantizeLinear cannot decode."""
    if scheme.rotation:
        raise refusal(scheme, "it has no rotations")
    if scheme._is_nested:
        raise refusal(scheme, "it has no nested scales or biases")
    if float_zero_points:
        raise refusal(scheme, "its zero points are integers, but these were given as floats")
    if (element := ELEMENTS.get(container_of(scheme.element))) is None:
        known = ", ".join(map(str, ELEMENTS))
        raise refusal(scheme, f"it cannot quantize to {scheme.element}, only to {known}")
    return element
