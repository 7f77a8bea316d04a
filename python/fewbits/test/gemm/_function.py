"""A function that is called like torch.matmul, as the subject of a check."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch

from ..._formats import SchemeLike
from ..._layout import TORCH_DTYPES, TensorView
from ..._native import dtype, layout
from ..._ops import natural_result, type_of
from ..._ops.explain import explain
from ..._runtime import FLOAT_DTYPES
from ..._tensor import QuantizedTensor
from ...gemm import Gemm
from .._staging import is_float8
from ._expected import Keywords, types_of
from ._operands import Type, is_complex, is_integer, spoilt
from ._subject import Fault, Subject, headline

Matmul: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_LOOSEST_TOLERANCE = 2.0**-5
_REDUCED_SUMS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
_SPOILT_BLOCKS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Function(Subject):
    function: Matmul
    # These are the dtypes of the tensors that it gets. A quantized one has a dtype too.
    dtypes: tuple[torch.dtype, torch.dtype]
    # This is None until the first result shows it, if neither the user nor the operands say it.
    result_dtype: torch.dtype | None
    defines_overflow: bool = False
    advice_on_exceptions = (
        "If it takes only some operands, say which with a, b, multiple_of, contiguous, layout_a "
        "or layout_b."
    )

    def __str__(self) -> str:
        a, b, d = (str(kind).removeprefix("dtype.") for kind in types_of(self.plan))
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name} ({a} by {b} to {d})"

    def rounded_operands(self, keywords: Keywords) -> int:
        return sum(isinstance(keywords[name], QuantizedTensor) for name in "ab")

    def refusal(self, keywords: Keywords) -> None:
        """Returns None, because a function gets only the cases that its user says it takes."""

    def kernel(self, keywords: Keywords) -> str:
        if not hasattr(self.function, "_describe"):
            return str(self)
        return headline(explain(self.function, keywords["a"], keywords["b"]))

    def results(self, keywords: Keywords) -> list[list[torch.Tensor | TensorView]]:
        a, b = keywords["a"], keywords["b"]
        shape = (*a.shape[:-1], b.shape[-1])
        _spoil_free_memory(shape, self.result_dtype or a.dtype, a.device)
        with _full_precision_reductions():
            result = self.function(a, b)
        if not isinstance(result, torch.Tensor) or isinstance(result, QuantizedTensor):
            raise Fault("type", f"it returned a {type(result).__name__}, not a plain tensor")
        if result.device != a.device:
            raise Fault("device", f"the result is on {result.device}, not on {a.device}")
        if result.shape != shape:
            raise Fault("shape", f"the shape is {tuple(result.shape)}, not {shape}")
        if self.result_dtype not in (None, result.dtype):
            raise Fault(
                "dtype",
                f"the dtype is {result.dtype}, not {self.result_dtype}. If that is meant, pass "
                f"d={result.dtype}",
            )
        return [[result]]

    def loosened(self) -> "Function | None":
        if all(map(is_integer, types_of(self.plan))) or self.tolerance >= _LOOSEST_TOLERANCE:
            return None
        return dataclasses.replace(self, tolerance=_LOOSEST_TOLERANCE)

    def returning(self, found: torch.dtype | None) -> "Function":
        """Settles the result's dtype on the one found, unless that cannot hold such products."""
        a, b, _ = types_of(self.plan)
        if found is None or not _holds_products(found, a, b):
            found = TORCH_DTYPES[natural_result(a, b)]
        plan = dataclasses.replace(self.plan, d=found)
        return dataclasses.replace(self, plan=plan, result_dtype=found)


def described(
    function: Matmul,
    a: SchemeLike,
    b: SchemeLike,
    d: SchemeLike | None,
    layouts: tuple[layout | None, layout | None],
    tolerance: float,
    is_deterministic: bool,
) -> Function:
    """Checks the types that a user gives for a function, and works out those that follow."""
    kinds = type_of(a, "check: a"), type_of(b, "check: b")
    plain = _plain_dtype(a, "check: a"), _plain_dtype(b, "check: b")
    result = None
    if d is not None:
        result = _plain_dtype(d, "check: d")
        if result is None or not _holds_products(result, *kinds):
            raise TypeError(
                f"check: d is {d!r}; it must be a torch dtype that holds products of {kinds[0]} "
                f"and {kinds[1]}, such as {TORCH_DTYPES[natural_result(*kinds)]}"
            )
    elif kinds[0] is kinds[1] and isinstance(kinds[0], dtype) and not is_integer(kinds[0]):
        result = plain[0]
    floats = next(x for x in (*plain, result, torch.float32) if x in FLOAT_DTYPES)
    # An fp8 kernel of a user's may leave its whole sum in the tensor cores, as Triton's do.
    plan = Gemm(a, b, result, layout_a=layouts[0], layout_b=layouts[1], fast_accum=True)
    return Function(
        plan,
        tolerance,
        is_deterministic,
        function=function,
        dtypes=(plain[0] or floats, plain[1] or floats),
        result_dtype=result,
    )


def _plain_dtype(given: SchemeLike, name: str) -> torch.dtype | None:
    """Returns None for a scheme, whose values come as a QuantizedTensor."""
    kind = type_of(given, name)
    if isinstance(given, torch.dtype) and is_float8(given):
        return given
    if isinstance(kind, dtype) and kind in TORCH_DTYPES:
        return TORCH_DTYPES[kind]
    if isinstance(kind, dtype) or isinstance(given, torch.dtype):
        raise TypeError(
            f"{name} is {given}, but no torch tensor has one such number in each element: pass "
            "another dtype, or a scheme such as 'int4:none' for a QuantizedTensor"
        )
    return None


def _holds_products(result: torch.dtype, a: Type, b: Type) -> bool:
    if result not in TORCH_DTYPES.values() and not is_float8(result):
        return False
    kind, natural = type_of(result, "check: d"), natural_result(a, b)
    return is_complex(kind) == is_complex(natural) and (is_integer(natural) or not is_integer(kind))


def _spoil_free_memory(shape: tuple[int, ...], kind: torch.dtype, device: torch.device) -> None:
    """Leaves NaNs in the blocks that the allocator is likeliest to give the result.

    An element that is never written could otherwise hold zero, or an earlier right answer.
    """
    blocks = [spoilt(shape, kind, device) for _ in range(_SPOILT_BLOCKS)]
    blocks.clear()


@contextlib.contextmanager
def _full_precision_reductions() -> Iterator[None]:
    """By default torch lets cuBLAS add the slices of K in 16 bits, which looks just like a bug."""
    settings = torch.backends.cuda.matmul
    allowed = [name for name in _REDUCED_SUMS if getattr(settings, name)]
    for name in allowed:
        setattr(settings, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(settings, name, True)
