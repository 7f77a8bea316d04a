"""What the front end needs to know of a kind of product, and of the kernels that compute it."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import torch

from .._expressions import Expression, Function, graph_of, text_of
from .._formats import SchemeLike, scheme as parse, to_text
from .._layout import float32
from .._native import dtype, layout
from .._native.gemm_call import MOST_RESULTS, Launcher
from .._quant import (
    Accumulator,
    Compiled,
    NumbersLike,
    Packing,
    SimulatedSum,
    TensorCore,
    as_text,
    compiled,
    is_tensor_core,
    running_sum,
    seed_of,
)
from .._runtime import DTypeLike, choice, flag, float_dtype
from .call import Call, Results
from .constraints import Constraints
from .epilogues import ACTIVATIONS, check_epilogue, composed
from .instructions import tensor_core_sum
from .kernel import Kernel
from .kinds import Kind
from .operands import Operands
from .problem import Operand, Problem, Shape
from .quantizing import Quantization

# It takes the call, and the tensors that the kernel writes.
Runner = Callable[[Call, Results], None]
# Every kernel sums at least as exactly as these accumulators ask.
_FLOAT32 = (torch.float32, dtype.f32, float32)
_LISTS = (tuple, list)
_SEQUENCES = (list, np.ndarray)
_AS_TUPLE = Expression(lambda y: (y,))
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


class ListLaunch(NamedTuple):
    """Describes a kernel that the entries of a list share."""

    text: str  # This is its name and its purpose.
    source: str
    capacity: int  # One launch takes this many entries.
    is_last: bool  # The others prepare its operands.


class Shared(NamedTuple):
    """Holds one entry's part in the launches of a list."""

    launcher: Launcher
    launches: tuple[ListLaunch, ...]
    scratch_bytes: int


class Implementation(abc.ABC):
    """Holds the kernels that were chosen for one problem."""

    # If this is True, the native call can also quantize the input and store the result's scales.
    is_native = False
    # If this is False, it takes the caller's tensors in any layout, and needs no copies.
    follows_problem = True
    # If this is True, it heeds a result's `rest_is_cleared`.
    clears_rest = False
    takes_any_rows = False
    # If this is True, it reads the channels-last filter of a data gradient as it lies.
    reads_taps = False
    # If this is True, its kernel reads the problem's `input_floats`.
    quantizes_input = False

    @abc.abstractmethod
    def kernel(self) -> Kernel: ...

    @abc.abstractmethod
    def runner(self, input: Quantization | None, result: Quantization | None) -> Runner: ...

    def runner_for_rows(
        self, rows: int, input: Quantization | None, result: Quantization | None
    ) -> Runner:
        """Does what `runner` does for another M, if `takes_any_rows`. It may raise `Refusal`.

        `input` and `result` are the ones that `runner` takes.
        """
        raise NotImplementedError

    def sources(self) -> list[str]:
        """Returns those of its GPU kernels."""
        return []

    @property
    def list_choices(self) -> Constraints | None:
        """Returns what gives a list's other entries its kernel, or None if it takes no list."""
        return None

    def shared(self, input: Quantization | None, result: Quantization | None) -> Shared:
        """Takes the place of `runner`, where there are `list_choices`."""
        raise NotImplementedError

    def rivals(self) -> list["Implementation"]:
        """Returns it, and then the other ways to run its problem, with the likeliest first."""
        return [self]


class Like(NamedTuple):
    """Stands for a tensor whose values are not kept."""

    shape: Shape
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Product(abc.ABC):
    """Describes all of a call but its tensors. The plan cache knows it by identity, so reuse it."""

    function: str  # Messages begin with this name.
    activation: str | None = None
    epilogue: str | None = None  # This is the text of a graph.
    out_dtype: torch.dtype | dtype | None = (
        None  # If it is None, the result follows A and autocast.
    )
    in_scheme: str | None = None
    in_overflow: str | None = None
    out_scheme: str | tuple[str | None, ...] | None = None  # A tuple has one for each result.
    fast_accum: bool = False
    batch_invariant: bool = False
    accumulator: str | None = None
    scratch_bytes: int | None = None  # The problem has this too.
    # Only a plan sets the remaining fields.
    kinds: tuple[Kind, ...] = ()
    out_layout: layout = layout.RowMajor
    sum_type: dtype | None = None  # The sums must be at least as exact as this type's.
    choices: Constraints = Constraints()  # noqa: RUF009
    cache: int | None = None  # This is the token of a CompileCache of the user's.
    list_length: int = 0  # The problem has this too.

    if TYPE_CHECKING:
        text: str = dataclasses.field(init=False)
        returns_tuple: bool = dataclasses.field(init=False)  # This is what its epilogue does.

    # These are the names that the functions give to the fields of a call.
    _TORCH_NAMES: ClassVar = {"a": "input", "b": "weight", "c": "residual"}

    def __post_init__(self) -> None:
        fields, function = vars(self), self.function
        if self.activation is not None:
            fields["activation"] = choice(self.activation, f"{function}: activation", ACTIVATIONS)
        if self.out_dtype is not None and not self.kinds:
            fields["out_dtype"] = float_dtype(self.out_dtype, f"{function}: out_dtype")
        if self.epilogue is not None:
            check_epilogue(function, self.epilogue)
        for name in ("in_scheme", "out_scheme"):
            try:
                if name == "out_scheme" and isinstance(fields[name], tuple):
                    fields[name] = tuple(map(_scheme_text, fields[name]))
                else:
                    fields[name] = _scheme_text(fields[name])
            except (TypeError, ValueError) as error:
                raise type(error)(f"{function}: {name}: {error}") from None
        for name in ("fast_accum", "batch_invariant"):
            fields[name] = flag(fields[name], f"{function}: {name}")
        # Dynamo can read an attribute, but not the code that would make it.
        fields["text"] = to_text(self)
        fields["returns_tuple"] = bool(self.epilogue and graph_of(self.epilogue).returns_tuple)

    def configured(self: AnyProduct, **fields: object) -> AnyProduct:
        """Returns the product with these fields changed. The same changes give the same object."""
        try:
            return _configured(self, **fields)
        except TypeError:
            # A field has no hash, or else this raises again.
            frozen = {name: _frozen(x) for name, x in fields.items()}
        try:
            return _configured(self, **frozen)
        except TypeError:
            return _configured.__wrapped__(self, **frozen)

    def bare(self: AnyProduct, out_dtype: torch.dtype, **fields: object) -> AnyProduct:
        """Returns the product of plain sums, as derivatives need it. No rounding has a slope."""
        cleared = dict.fromkeys(
            ("activation", "epilogue", "in_scheme", "out_scheme", "accumulator", "sum_type")
        )
        free = {"kinds": (), "out_layout": layout.RowMajor, "choices": Constraints()}
        return self.configured(**cleared | free | fields, out_dtype=out_dtype)

    @property
    def constraints(self) -> Constraints:
        return self.choices._replace(
            fast_accum=self.fast_accum, batch_invariant=self.batch_invariant
        )

    @property
    def quantizes(self) -> bool:
        """Says whether any result is quantized."""
        schemes = self.out_scheme
        return any(schemes) if isinstance(schemes, tuple) else schemes is not None

    def of_result(self: AnyProduct, index: int) -> AnyProduct:
        """Returns the product whose `out_scheme` is that of one result."""
        schemes = self.out_scheme
        return self.configured(out_scheme=schemes[index]) if isinstance(schemes, tuple) else self

    def expression(self, call: Call) -> Compiled | None:
        """Without an epilogue, it takes one product at a time."""
        text = composed(self.activation, self.epilogue, 1 + len(call.more_b))
        try:
            return None if text is None else compiled(text)
        except ValueError as error:
            raise ValueError(f"{self.function}: epilogue: {error}") from None

    def result_count(self, call: Call) -> int:
        return len(graph_of(self.epilogue).results) if self.epilogue else 1 + len(call.more_b)

    def name_of(self, leaf: str) -> str:
        """Returns what the caller calls a leaf of a Call."""
        field, _, index = leaf.partition(".")
        if index:
            own = {"more_b": self.name_of("b"), "more_biases": "bias"}
            return f"{own.get(field, field)}[{int(index) + (field in own)}]"
        return field if self.function in ("Gemm", "Conv") else self._TORCH_NAMES.get(field, field)

    def finished(self, problem: Problem, call: Call) -> Problem:
        """Gives a problem the parts of its epilogue that every product has."""
        if self.accumulator and is_tensor_core(self.accumulator):
            sums = tensor_core_sum(self.accumulator, problem, self.function)
        else:
            sums = running_sum(self.accumulator)
        is_stored = isinstance(call.alpha, torch.Tensor)
        return problem._replace(
            expression=self.expression(call),
            unit_alpha=not is_stored and bool(call.alpha == 1),
            has_stored_alpha=is_stored,
            accumulator=sums,
            list_length=self.list_length,
            scratch_bytes=self.scratch_bytes,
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

    def summed_axes(self, call: Call) -> dict[str, int] | None:
        """Returns an axis of "a" and one of "b" that are summed over as a whole, if any."""
        return None

    def has_rows(self, call: Call) -> bool:
        """Says whether the leading axes of A become M, and nothing else depends on them."""
        return False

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


def _frozen(value: Any) -> object:
    is_sequence = type(value) is tuple or isinstance(value, _SEQUENCES)
    return tuple(map(_frozen, value)) if is_sequence else value


def _scheme_text(scheme: SchemeLike | None) -> str | None:
    return None if scheme is None else str(parse(scheme))


# These are the arguments of `front_end.multiply`.
Request = tuple[Product, Call, Mapping[str, object]]
Weights = torch.Tensor | Sequence[torch.Tensor]
Biases = torch.Tensor | Sequence[torch.Tensor | None] | None
Inputs = Sequence[torch.Tensor | float]
OutSchemes = SchemeLike | Sequence[SchemeLike | None] | None


def request_of(
    product: Product,
    input: torch.Tensor,
    weight: Weights,
    bias: Biases = None,
    *,
    activation: str | None = None,
    epilogue: Function | None = None,
    inputs: Inputs = (),
    residual: torch.Tensor | None = None,
    in_scheme: SchemeLike | None = None,
    in_scale: NumbersLike = None,
    in_zero_point: NumbersLike = None,
    in_global_scale: NumbersLike = None,
    out_dtype: DTypeLike | None = None,
    out_scheme: OutSchemes = None,
    out_scale: NumbersLike = None,
    out_zero_point: NumbersLike = None,
    out_global_scale: NumbersLike = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: SimulatedSum | DTypeLike | None = None,
    **fields: object,
) -> Request:
    """Reads the arguments that the functions share. `fields` are a product's own."""
    # A field that keeps its default is left out, since looking each one up takes the host's time.
    if (
        activation is not None
        or out_dtype is not None
        or fast_accum is not False
        or batch_invariant is not False
    ):
        fields.update(
            activation=activation,
            out_dtype=out_dtype,
            fast_accum=fast_accum,
            batch_invariant=batch_invariant,
        )
    if in_scheme is not None or out_scheme is not None:
        fields.update(in_scheme=in_scheme, out_scheme=out_scheme)
    seed = None
    if accumulator is not None and (
        isinstance(accumulator, (Accumulator, TensorCore)) or accumulator not in _FLOAT32
    ):
        fields["accumulator"] = as_text(accumulator, product.function)
        seed = seed_of(accumulator, input)
    scales = in_scale, in_zero_point, in_global_scale, out_scale, out_zero_point, out_global_scale
    fixed = input, weight, residual, bias, None, seed, *scales, None, 1, 1, None
    if type(inputs) is tuple and type(weight) not in _LISTS:
        # These two are the calls for which the host's time matters.
        if epilogue is None and not inputs:
            return product, Call(*fixed), fields  # type: ignore[arg-type]
        if isinstance(epilogue, Expression) and (text := epilogue._texts.get(1 + len(inputs))):
            fields["epilogue"] = text
            return product, Call(*fixed, inputs), fields  # type: ignore[arg-type]
    return fused_request(product, Call(*fixed), fields, epilogue, inputs)  # type: ignore[arg-type]


def fused_request(
    product: Product,
    call: Call,
    fields: dict[str, object],
    epilogue: Function | None,
    inputs: Inputs,
) -> Request:
    """Gives a call its epilogue and inputs, and takes apart tuples of weights and biases."""
    function, b, bias = product.function, cast(Any, call.b), cast(Any, call.bias)
    if type(inputs) not in _LISTS:
        raise TypeError(f"{function}: inputs is a {type(inputs).__name__}; it must be a tuple")
    if epilogue is None and inputs:
        raise ValueError(f"{function}: inputs needs an epilogue")
    weights: tuple[Any, ...] = (b,)
    biases: tuple[Any, ...] = (bias,)
    if type(b) in _LISTS:
        weights, name = tuple(b), product.name_of("b")
        biases = (None,) * len(b) if bias is None else tuple(bias) if type(bias) in _LISTS else ()
        if not 1 <= len(b) <= MOST_RESULTS:
            raise ValueError(
                f"{function}: {name} has {len(b)} entries; it may have 1 to {MOST_RESULTS}"
            )
        for index, each in enumerate(b):
            if not isinstance(each, (torch.Tensor, torch.fx.Proxy)):
                raise TypeError(
                    f"{function}: {name} is a {type(b).__name__}, but {name}[{index}] is a "
                    f"{type(each).__name__}; it must be a tensor"
                )
        if len(biases) != len(b):
            raise ValueError(f"{function}: {name} is a tuple of {len(b)}, so bias must be one too")
        if epilogue is None and len(b) == 1:
            epilogue = _AS_TUPLE
    if epilogue is not None:
        fields["epilogue"] = text_of(epilogue, len(weights) + len(inputs), f"{function}: epilogue")
    own = call.a, weights[0], call.c, biases[0], *call[4:-3]
    return product, Call(*own, tuple(inputs), weights[1:], biases[1:]), fields


@functools.lru_cache(maxsize=4096, typed=True)
def _configured(product: AnyProduct, **fields: Hashable) -> AnyProduct:
    return dataclasses.replace(product, **fields)  # type: ignore[arg-type]
