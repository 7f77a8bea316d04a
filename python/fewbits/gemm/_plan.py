"""Gemm: a matrix product whose kernel is configured from Python."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _native
from .._formats.schemes import Scheme
from .._layout.refs import TensorView
from .._layout.values import as_gemm_coord
from .._native import OpClass, complex_transform, dtype, layout
from .._ops.accumulator import as_text, running_sum, seed_of
from .._ops.kernel import Kernel
from .._ops.kinds import Kind, matrix_layout, natural_result, type_of
from .._ops.operands import handle
from .._ops.problem import Names, Operand, assemble
from .._ops.refusal import Refusal
from .._ops.results import ResultKind, default_dtype, quantized_result
from .._ops.sum_type import require_sum_type, sum_type_of
from .._runtime.arguments import flag, integer
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from .._tensor.tensor import check_writable
from . import _calls
from ._calls import Arguments, Recipe
from ._gpu.choice import CHIPS
from ._gpu.family import Constraints
from ._operator import activation_of
from ._plan_base import PlanBase

Mode = _native.gemm.Mode

_NAMES = Names("Gemm", "a", "b", "c")
_USUAL_SIZE = (4096, 4096, 4096)
TUNED_CANDIDATES = 16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Gemm(PlanBase):
    """A plan for D = activation(alpha * A B + beta * C + bias), with A (M, K) and B (K, N).

    What is left out is chosen for each problem by a cost model, or by `tune`.

    Args:
        a, b, d: each a scheme, a fewbits.dtype or a torch dtype. B's scheme may be that of the
            (N, K) weight whose transpose it is. D is by default int32 or int64 for plain integers,
            the operands' own type for plain 16-bit floats, and otherwise float32 or float64.
        layout_a, layout_b: the only matrix layout to take. By default any layout and stride goes.
        layout_d: that of a new result, RowMajor by default.
        transform_a, transform_b: complex_transform.conj conjugates the operand.
        op_class: TensorOp for the chip's fastest tensor-core kernel, WmmaTensorOp for the
            warp-level one (mma.sync) and Simt for the general one.
        tile: the (m, n, k) of a thread block, in elements.
        stages: of the pipeline in shared memory.
        cluster: the blocks along M and N that share their loads (Hopper).
        swizzle: the order of the tiles.
        split_k: the slices of K. Their sums are added in a fixed order and rounded once.
        mode: Gemm takes single matrices, and adds slices in the same kernel where the chip can;
            GemmSplitKParallel adds them in a second one. Batched takes batch axes, and Array lists
            of matrices. By default the operands decide.
        activation, fast_accum, batch_invariant: as in fewbits.linear.
        accumulator: an Accumulator simulates a running sum. A dtype such as dtype.f32 or dtype.s32
            changes no kernel, and refuses only operands whose sums would be less exact than that.
        arch: the compute capability, such as 80, whose instructions the kernel keeps to. It is
            also the chip that a plan is inspected for without tensors; by default Hopper.
    """

    __module__ = "fewbits.gemm"

    a: Any
    b: Any
    d: Any = None
    _: dataclasses.KW_ONLY
    layout_a: Any = None
    layout_b: Any = None
    layout_d: Any = None
    transform_a: complex_transform = complex_transform.none
    transform_b: complex_transform = complex_transform.none
    op_class: OpClass | None = None
    tile: Any = None
    stages: int | None = None
    cluster: Any = None
    swizzle: Any = None
    split_k: int | None = None
    mode: _native.gemm.Mode | None = None
    activation: str | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    accumulator: Any = None
    arch: int | None = None

    if TYPE_CHECKING:
        _kinds: dict[str, Kind] = dataclasses.field(init=False)
        _quantizes: bool = dataclasses.field(init=False)
        _recipe: Recipe = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        fields = vars(self)
        is_torch_float8 = isinstance(self.d, torch.dtype) and isinstance(
            type_of(self.d, "d"), Scheme
        )
        result = self.d if is_torch_float8 else None
        fields["a"], fields["b"] = type_of(self.a, "Gemm: a"), type_of(self.b, "Gemm: b")
        fields["d"] = (
            natural_result(self.a, self.b) if self.d is None else type_of(self.d, "Gemm: d")
        )
        for name in ("layout_a", "layout_b", "layout_d"):
            fields[name] = matrix_layout(fields[name], f"Gemm: {name}")
        self._settle_choices()
        conjugate = [
            each is complex_transform.conj for each in (self.transform_a, self.transform_b)
        ]
        fields["_kinds"] = {
            "a": Kind("a", self.a, self.layout_a, conjugate[0]),
            "b": Kind("b", self.b, self.layout_b, conjugate[1]),
            "out": Kind("d", self.d, self.layout_d),
        }
        fields["_quantizes"] = isinstance(self.d, Scheme) and not is_torch_float8
        if self._quantizes and self.layout_d not in (None, layout.RowMajor):
            raise ValueError(f"Gemm: d is {self.d}, so layout_d must be RowMajor")
        fields["_recipe"] = Recipe(
            _NAMES,
            False,
            ResultKind(
                result or (torch.float32 if self._quantizes else self.d),
                layout.RowMajor if self.layout_d is None else self.layout_d,
            ),
            activation_of(self.activation, "Gemm"),
            Constraints(
                self.op_class,
                self.tile and tuple(self.tile),
                self.stages,
                self.cluster,
                self.swizzle and self.swizzle._name,
                self.split_k,
                True if self.mode is Mode.GemmSplitKParallel else None,
                self.arch,
                flag(self.fast_accum, "Gemm: fast_accum"),
                flag(self.batch_invariant, "Gemm: batch_invariant"),
            ),
            self._admit,
            running_sum(as_text(self.accumulator, "Gemm")),
            self._sum_type,
        )

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        bias: Any = None,
        alpha: complex = 1,
        beta: complex = 1,
        offsets: torch.Tensor | None = None,
        out: Any = None,
        out_scale: Any = None,
        out_zero_point: Any = None,
    ) -> Any:
        """Runs the product. It records no gradient.

        Args:
            a, b, c: tensors, quantized tensors or tensor views. Leading axes are a batch, and
                broadcast. Lists of them give a list. C is not read where beta is 0.
            bias: (N,), or (..., N) with a row for each matrix of the batch or each group.
            offsets: for grouped mode, where a is (M, K) and b is (groups, K, N): int32, the end
                row of each group. A group may be empty. Rows after the last one are zero.
            out: where to write D; it may be `c`. A quantized one keeps its scales.
            out_scale, out_zero_point: as in fewbits.linear.

        Returns:
            D: a tensor, a quantized tensor, or a tensor view if torch lacks its type or layout.
        """
        scales = {"out_scale": out_scale, "out_zero_point": out_zero_point}
        if isinstance(a, list | tuple) or self.mode is Mode.Array:
            entries = _entries(a=a, b=b, c=c, bias=bias, out=out, offsets=offsets)
            return [self._run(alpha=alpha, beta=beta, **entry, **scales) for entry in entries]
        return self._run(a, b, c, bias, offsets, out, alpha, beta, **scales)

    def kernel(self, a: Any = _USUAL_SIZE, b: Any = None, c: Any = None, **keywords: Any) -> Kernel:
        """The kernel for the arguments of a call, or for packed operands of a size (m, n, k).

        It has a `name`, `notes`, the `tile`, `stages`, `cluster`, `swizzle` and `split_k` that were
        chosen, its `source`, `registers` and `shared_bytes`. A size needs no GPU.
        """
        if b is None:
            return _calls.kernel_for(self._recipe, self._stand_in(a), None)
        arguments, alpha = self._first_arguments(a, b, c, **keywords)
        device, _, problem = _calls.analyse(self._recipe, arguments, alpha == 1)
        return _calls.kernel_for(self._recipe, problem, device)

    _explain = kernel

    def tune(self, a: Any, b: Any, c: Any = None, **keywords: Any) -> Kernel:
        """Times the likeliest configurations on these arguments, and returns the fastest.

        From then on, in any process, calls of that size and those formats use it. The winner is
        kept in the disk store. On the CPU there is nothing to choose.
        """
        arguments, alpha = self._first_arguments(a, b, c, **keywords)
        return _calls.tune(self._recipe, arguments, alpha == 1, TUNED_CANDIDATES)

    def _keywords(self) -> dict[str, Any]:
        keywords = super()._keywords()
        return keywords if self._quantizes else keywords | {"d": self._recipe.result.type}

    def _settle_choices(self) -> None:
        fields = vars(self)
        enums = {"op_class": OpClass, "mode": Mode}
        enums |= dict.fromkeys(("transform_a", "transform_b"), complex_transform)
        for name, kind in enums.items():
            if fields[name] is not None and not isinstance(fields[name], kind):
                members = ", ".join(map(str, kind))
                raise TypeError(f"Gemm: {name} is {fields[name]!r}; it must be one of {members}")
        if self.op_class is OpClass.SparseTensorOp:
            raise ValueError("Gemm: OpClass.SparseTensorOp has no kernel; OpClass.TensorOp works")
        if self.mode is Mode.Invalid:
            raise ValueError("Gemm: Mode.Invalid has no kernel; Mode.Gemm works")
        for name in ("stages", "split_k"):
            if fields[name] is not None:
                fields[name] = integer(fields[name], f"Gemm: {name}", 1, 2**16)
        fields["_sum_type"] = None
        if isinstance(self.accumulator, dtype | torch.dtype):
            fields.update(_sum_type=sum_type_of(self.accumulator, "Gemm"), accumulator=None)
        if self.accumulator is not None:
            if self.op_class not in (None, OpClass.Simt):
                raise ValueError(
                    f"Gemm: {self.op_class} cannot simulate an accumulator; OpClass.Simt works"
                )
            if (self.split_k or 1) > 1:
                raise ValueError("Gemm: an accumulator takes K in order, so split_k must be 1")
        if self.tile is not None:
            fields["tile"] = as_gemm_coord(self.tile, "Gemm: tile")
            for side in self.tile:
                integer(side, "Gemm: a side of tile", 1, 2**16)
        if self.cluster is not None:
            sides = tuple(self.cluster) if isinstance(self.cluster, Iterable) else ()
            if len(sides) < 2 or sides[2:] not in ((), (1,)):
                raise ValueError(f"Gemm: cluster is {self.cluster!r}; it must be like (2, 1)")
            fields["cluster"] = tuple(
                integer(side, "Gemm: a side of cluster", 1, 16) for side in sides[:2]
            )
        if isinstance(self.swizzle, type) and issubclass(self.swizzle, _native.gemm.Swizzle):
            fields["swizzle"] = self.swizzle()  # type: ignore[call-arg]
        if self.swizzle is not None and not isinstance(self.swizzle, _native.gemm.Swizzle):
            raise TypeError(
                f"Gemm: swizzle is {self.swizzle!r}; it must be like IdentitySwizzle8()"
            )
        if self.arch is not None and integer(self.arch, "Gemm: arch", 0, 2**16) not in CHIPS:
            raise ValueError(f"Gemm: arch is {self.arch}; it must be one of {list(CHIPS)}")

    def _admit(self, role: str, x: Any, operand: Operand) -> Operand:
        takes_single = self.mode in (Mode.Gemm, Mode.GemmSplitKParallel, Mode.Array)
        if takes_single and role == "a" and len(operand.shape) > 2:
            cause = f"Gemm: a has shape {operand.shape}, but {self.mode} takes single matrices"
            raise Refusal(cause, mode=Mode.Batched)
        # A given scale or zero point adds to what the plan's scheme says.
        is_codes = role == "out" and isinstance(x, QuantizedTensor) and self._quantizes
        if is_codes and x.scheme.element == self.d.element:
            return operand
        return self._kinds[role].admit(x, operand) if role in self._kinds else operand

    def _run(
        self,
        a: Any,
        b: Any,
        c: Any,
        bias: Any,
        offsets: Any,
        out: Any,
        alpha: Any,
        beta: Any,
        out_scale: Any,
        out_zero_point: Any,
    ) -> Any:
        if type(alpha) not in (int, float) or type(beta) not in (int, float):
            alpha, beta = self._scalar(alpha, "alpha"), self._scalar(beta, "beta")
        if self._quantizes or out_scale is not None or out_zero_point is not None:
            out = self._target(Arguments(a, b, offsets=offsets, out=out), out_scale, out_zero_point)
        if out is not None:
            before_writing(out)
        seed = seed_of(self.accumulator, handle(a)[1][0]) if self.accumulator else None
        d = _calls.multiply(
            self._recipe, a, b, c if beta else None, bias, offsets, out, alpha, beta, seed
        )
        if out is not None or not self._quantizes:
            return d
        result = quantize(d, self.d, scale=out_scale, zero_point=out_zero_point)
        return QuantizedTensor(result._packing, result._buffers, default_dtype(a))

    def _scalar(self, value: Any, name: str) -> complex:
        value = value.value() if hasattr(value, "storage") and hasattr(value, "value") else value
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"Gemm: {name} is {value!r}; it must be a number")
        is_real = isinstance(self.d, Scheme) or _native.element.part_of(self.d) is self.d
        if complex(value).imag and is_real:
            raise TypeError(f"Gemm: {name} is complex, but the result is {self.d}")
        return complex(value)

    def _target(self, arguments: Arguments, scale: Any, zero_point: Any) -> Any:
        """The quantized tensor to write, or None if scales must come from the result."""
        if not self._quantizes or arguments.out is not None:
            if scale is not None or zero_point is not None:
                raise ValueError(
                    "Gemm: out_scale and out_zero_point need a scheme as d, and no out"
                )
            return arguments.out
        shape, device = _calls.shape_and_device(self._recipe, arguments)
        target = quantized_result("Gemm", self.d, scale, zero_point, shape, device)
        if target and arguments.offsets is not None:
            target[1].codes.zero_()
        return target and QuantizedTensor(*target, default_dtype(arguments.a))

    def _first_arguments(
        self,
        a: Any,
        b: Any,
        c: Any,
        *,
        alpha: Any = 1,
        beta: Any = 1,
        out_scale: Any = None,
        out_zero_point: Any = None,
        **tensors: Any,
    ) -> tuple[Arguments, complex]:
        """Those of a call, or of the first matrix in array mode, and alpha."""
        arguments = Arguments(a, b, c if self._scalar(beta, "beta") else None, **tensors)
        if isinstance(a, list | tuple) or self.mode is Mode.Array:
            entries = _entries(**arguments._asdict())
            if not entries:
                raise ValueError("Gemm: a is an empty list, so no kernel runs")
            arguments = Arguments(**entries[0])
        out = self._target(arguments, out_scale, out_zero_point)
        return arguments._replace(out=out), self._scalar(alpha, "alpha")

    def _stand_in(self, size: Any) -> Any:
        m, n, k = as_gemm_coord(size, "Gemm: the size")
        a = self._kinds["a"].stand_in((m, k), layout.RowMajor)
        b = self._kinds["b"].stand_in((k, n), layout.ColumnMajor).transposed()
        d = self._kinds["out"].stand_in((m, n), layout.RowMajor)
        recipe = self._recipe
        problem = assemble(
            *(_NAMES, a, b, None, None, d),
            activation=recipe.activation,
            grouped=False,
            unit_alpha=True,
            accumulator=recipe.accumulator,
        )
        require_sum_type(recipe.sum_type, problem, "Gemm")
        return problem if m and n else None


def _entries(**arguments: Any) -> list[dict[str, Any]]:
    """Array mode: the arguments of each product. What is no list serves them all."""
    if not isinstance(arguments["a"], list | tuple):
        raise TypeError("Gemm: in Mode.Array, a must be a list of matrices")
    count = len(arguments["a"])
    lists: dict[str, Sequence[Any]] = {}
    for name, value in arguments.items():
        is_list = isinstance(value, list | tuple)
        if len(value) != count if is_list else name == "out" and value is not None:
            raise ValueError(f"Gemm: a is a list of {count}, so {name} must be one too")
        lists[name] = value if is_list else [value] * count
    return [{name: values[index] for name, values in lists.items()} for index in range(count)]


def before_writing(out: Any) -> None:
    if isinstance(out, QuantizedTensor):
        check_writable(out, "Gemm")
    elif isinstance(out, torch.Tensor):
        if out.is_conj() or out.is_neg():
            raise ValueError(
                "Gemm: out is a lazily conjugated or negated view; pass a plain tensor"
            )
        # So that autograd notices, if it saved the old values.
        torch.autograd.graph.increment_version(out)
    elif isinstance(out, TensorView) and not out.ref()._memory.is_writable:
        raise ValueError("Gemm: out is read-only")
