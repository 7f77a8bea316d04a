"""What the front end needs to know of a kind of product, and of the kernels that compute it."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import torch

from .._formats.grammar import scheme as parse
from .._native import dtype, layout
from .._native.gemm_call import Activation
from .._quant.packing import Packing
from .._runtime.arguments import choice, flag, float_dtype
from .accumulator import running_sum
from .call import Call, Tensorlike
from .constraints import Constraints
from .kernel import Kernel
from .kinds import Kind
from .operands import Operands
from .problem import Operand, Problem, Shape
from .quantizing import Quantization
from .text import to_text

# It takes the call, and the tensor that the kernel writes.
Runner = Callable[[Call, Tensorlike], None]
AnyProduct = TypeVar("AnyProduct", bound="Product")


class Copy(NamedTuple):
    """Makes the tensor that a kernel reads from the one that the caller gave."""

    make: Callable[[torch.Tensor], torch.Tensor]
    note: str


class Lowering(NamedTuple):
    """Describes a product as a GEMM."""

    problem: Problem | None  # It is None if the result is empty.
    copies: Mapping[str, Copy] = {}
    notes: tuple[str, ...] = ()


class Implementation(abc.ABC):
    """Holds the kernels that were chosen for one problem."""

    # If this is True, the native call can also quantize the input and store the result's scales.
    is_native = False
    # If this is False, it takes the caller's tensors in any layout, and needs no copies.
    follows_problem = True

    @abc.abstractmethod
    def kernel(self) -> Kernel: ...

    @abc.abstractmethod
    def runner(self, input: Quantization | None, result: Quantization | None) -> Runner: ...

    def tune(self, call: Call, d: Tensorlike) -> None:  # noqa: B027
        """Times the likeliest configurations, if there is more than one, and keeps the winner."""


class Like(NamedTuple):
    """Stands for a tensor whose values are not kept."""

    shape: Shape
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Product(abc.ABC):
    """Describes all of a call but its tensors. The plan cache knows it by identity, so reuse it."""

    function: str  # Messages begin with this name.
    activation: str | None = None
    out_dtype: torch.dtype | dtype | None = (
        None  # If it is None, the result follows A and autocast.
    )
    in_scheme: str | None = None
    in_overflow: str | None = None
    out_scheme: str | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    accumulator: str | None = None
    # Only a plan sets the remaining fields.
    kinds: tuple[Kind, ...] = ()
    out_layout: layout = layout.RowMajor
    sum_type: dtype | None = None  # The sums must be at least as exact as this type's.
    choices: Constraints = Constraints()  # noqa: RUF009

    if TYPE_CHECKING:
        text: str = dataclasses.field(init=False)

    # These are the names that the functions give to the fields of a call.
    _TORCH_NAMES: ClassVar = {"a": "input", "b": "weight", "c": "residual"}

    def __post_init__(self) -> None:
        fields, function = vars(self), self.function
        if self.activation is not None:
            known = [each.name for each in Activation if each is not Activation.none]
            fields["activation"] = choice(self.activation, f"{function}: activation", known)
        if self.out_dtype is not None and not self.kinds:
            fields["out_dtype"] = float_dtype(self.out_dtype, f"{function}: out_dtype")
        for name in ("in_scheme", "out_scheme"):
            try:
                fields[name] = None if fields[name] is None else str(parse(fields[name]))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{function}: {name}: {error}") from None
        for name in ("fast_accum", "batch_invariant"):
            fields[name] = flag(fields[name], f"{function}: {name}")
        # Dynamo can read an attribute, but not the code that would make it.
        fields["text"] = to_text(self)

    def configured(self: AnyProduct, **fields: object) -> AnyProduct:
        """Returns the product with these fields changed. The same changes give the same object."""
        try:
            return _configured(self, **fields)
        except TypeError:
            hashable = {name: tuple(x) if type(x) is list else x for name, x in fields.items()}
        try:
            return _configured(self, **hashable)
        except TypeError:
            # Either a field has no hash even so, or this raises again.
            return _configured.__wrapped__(self, **fields)

    def bare(self: AnyProduct, out_dtype: torch.dtype, **fields: object) -> AnyProduct:
        """Returns the product of plain sums, as derivatives need it. No rounding has a slope."""
        cleared = dict.fromkeys(
            ("activation", "in_scheme", "out_scheme", "accumulator", "sum_type")
        )
        free = {"kinds": (), "out_layout": layout.RowMajor, "choices": Constraints()}
        return self.configured(**cleared | free | fields, out_dtype=out_dtype)

    @property
    def constraints(self) -> Constraints:
        exactness = {"fast_accum": self.fast_accum, "batch_invariant": self.batch_invariant}
        return self.choices._replace(**exactness)  # type: ignore[arg-type]

    def name_of(self, field: str) -> str:
        """Returns what the caller calls a field of Call."""
        return field if self.function in ("Gemm", "Conv") else self._TORCH_NAMES.get(field, field)

    def finished(self, problem: Problem, call: Call) -> Problem:
        """Gives a problem the parts of its epilogue that every product has."""
        return problem._replace(
            activation=Activation[self.activation or "none"],
            unit_alpha=call.alpha == 1,
            accumulator=running_sum(self.accumulator),
        )

    def normalized(self, call: Call) -> Call:
        """Rewrites arguments that kernels do not take, by operations that autograd can follow."""
        return call

    @abc.abstractmethod
    def result_shape(self, call: Call) -> Shape:
        """Refuses shapes that do not fit each other. Sizes may be symbolic."""

    @abc.abstractmethod
    def result_order(self, call: Call, rank: int) -> Shape:
        """Returns the order in which a new result's axes lie in memory, the outermost first."""

    def kernel_order(self, rank: int) -> Shape | None:
        """Returns the one order that kernels read and write fastest, if they prefer one."""
        return None

    def can_write(self, d: Operand, call: Call) -> bool:
        """Says whether kernels can write a result that lies so."""
        return True

    def can_encode(self, packing: Packing) -> bool:
        """Says whether kernels can write codes under given scales that have these blocks."""
        return True

    @abc.abstractmethod
    def lower(self, call: Call, operands: Operands, device: torch.device | None) -> Lowering:
        """With no device, this plans for the chip that the constraints name."""

    @abc.abstractmethod
    def implement(
        self, problem: Problem, call: Call, device: torch.device | None
    ) -> Implementation: ...

    @abc.abstractmethod
    def in_torch(self, a: torch.Tensor, b: torch.Tensor, call: Call) -> torch.Tensor:
        """Returns A B, computed by torch's own operators on decoded values."""

    @abc.abstractmethod
    def bias_shape(self, bias: Shape, a: Shape, b: Shape) -> Shape:
        """Returns the shape in which the bias broadcasts to the result."""

    @abc.abstractmethod
    def gradient_of(
        self, role: str, own: Like, other: torch.Tensor, gradient: torch.Tensor, call: Call
    ) -> torch.Tensor:
        """Returns the gradient of "a" or of "b", given the other of the two and that of A B."""


class Request(NamedTuple):
    """These are the arguments of `front_end.multiply`."""

    product: Product
    call: Call
    fields: Mapping[str, object]


@functools.lru_cache(maxsize=4096, typed=True)
def _configured(product: AnyProduct, **fields: Hashable) -> AnyProduct:
    return dataclasses.replace(product, **fields)  # type: ignore[arg-type]
