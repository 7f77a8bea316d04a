"""Conv: one operator of a convolution, whose kernel is configured from Python."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _native
from .._formats.schemes import Scheme
from .._layout.dgrad_swizzles import _StridedDgrad
from .._layout.refs import TensorView
from .._layout.values import TORCH_DTYPES
from .._native import OpClass, dtype, element
from .._ops.accumulator import seed_of
from .._ops.kernel import Kernel
from .._ops.kinds import Kind
from .._ops.operands import describe, require_distinct_elements
from .._ops.problem import Names, Operand, Shape
from .._ops.refusal import Refusal, TypeRefusal
from .._ops.results import ResultKind, default_dtype
from .._quant.packing import packing_of
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ..gemm import Gemm
from ..gemm._calls import Arguments, Recipe
from ..gemm._plan import TUNED_CANDIDATES, before_writing
from ..gemm._plan_base import PlanBase
from . import _calls, _views
from ._analysis import can_write, result_strides
from ._geometry import Task, channels_last
from ._problem import Conv2dProblemSize, IteratorAlgorithm, Operator, SplitKMode, StrideSupport
from ._results import quantized_target
from ._tasks import shapes_of_problem, task_of_keywords, task_of_problem

_NAMES = Names("Conv", "a", "b", "c")
_GEMM_MODES = {
    SplitKMode.Serial: _native.gemm.Mode.Gemm,
    SplitKMode.Parallel: _native.gemm.Mode.GemmSplitKParallel,
}
_GEMM_CHOICES = (
    *("op_class", "tile", "stages", "cluster", "swizzle", "split_k"),
    *("activation", "fast_accum", "batch_invariant", "accumulator", "arch"),
)
_USUAL_PROBLEM = Conv2dProblemSize((128, 14, 14, 256), (256, 3, 3, 256), (1, 1))


class _Call(NamedTuple):
    recipe: Recipe
    task: Task
    arguments: Arguments  # `out` is what the kernel writes, if that exists yet
    alpha: float
    beta: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Conv(PlanBase):
    """A plan for D = activation(alpha * operator(A, B) + beta * C + bias), as an implicit GEMM.

    Args:
        a, b, d: the operands' and the result's types, as for `gemm.Gemm`, but never complex.
        operator: fprop takes the input and the filter. dgrad takes the output's gradient and the
            filter, and wgrad that gradient and the input.
        iterator_algorithm: CUTLASS's hint. One gather serves them all, so it changes nothing.
        stride_support: unity refuses a stride other than 1.
        split_k_mode: Serial adds slices of K in the same kernel where the chip can, Parallel in a
            second one, and NoSplit makes none.
        op_class, tile, stages, cluster, swizzle, split_k, activation, fast_accum, batch_invariant,
            accumulator, arch: as for `gemm.Gemm`, on the implicit GEMM.
    """

    __module__ = "fewbits.conv"

    a: Any
    b: Any
    d: Any = None
    _: dataclasses.KW_ONLY
    operator: _native.conv.Operator = Operator.fprop
    iterator_algorithm: _native.conv.IteratorAlgorithm | None = None
    stride_support: _native.conv.StrideSupport = StrideSupport.strided
    split_k_mode: _native.conv.SplitKMode | None = None
    op_class: OpClass | None = None
    tile: Any = None
    stages: int | None = None
    cluster: Any = None
    swizzle: Any = None
    split_k: int | None = None
    activation: str | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    accumulator: Any = None
    arch: int | None = None

    if TYPE_CHECKING:
        _gemm: Gemm = dataclasses.field(init=False)
        _kinds: dict[str, Kind] = dataclasses.field(init=False)
        _recipes: dict[int, Recipe] = dataclasses.field(init=False)  # by a problem's slices of K

    def __post_init__(self) -> None:
        fields = vars(self)
        for name, kind, is_optional in (
            ("operator", Operator, False),
            ("iterator_algorithm", IteratorAlgorithm, True),
            ("stride_support", StrideSupport, False),
            ("split_k_mode", SplitKMode, True),
        ):
            if not isinstance(fields[name], kind) and not (is_optional and fields[name] is None):
                members = ", ".join(map(str, kind))
                raise TypeError(f"Conv: {name} is {fields[name]!r}; it must be one of {members}")
        choices = {name: fields[name] for name in _GEMM_CHOICES}
        is_class = isinstance(self.swizzle, type) and issubclass(self.swizzle, _StridedDgrad)
        if is_class or isinstance(self.swizzle, _StridedDgrad):
            if self.operator is not Operator.dgrad:
                raise ValueError("Conv: a strided-dgrad swizzle serves only Operator.dgrad")
            choices["swizzle"] = self.swizzle._order
        if self.split_k_mode is SplitKMode.NoSplit:
            if self.split_k not in (None, 1):
                raise ValueError(f"Conv: split_k is {self.split_k}, but split_k_mode is NoSplit")
            choices["split_k"] = 1
        with _speaking_of_conv():
            mode = _GEMM_MODES.get(self.split_k_mode)  # type: ignore[arg-type]
            gemm = Gemm(self.a, self.b, self.d, mode=mode, **choices)
        fields.update(_gemm=gemm, a=gemm.a, b=gemm.b, d=gemm.d, tile=gemm.tile, _recipes={})
        fields.update(accumulator=gemm.accumulator, _sum_type=gemm._sum_type)
        for name in "abd":
            kind = fields[name]
            if isinstance(kind, dtype) and element.part_of(kind) is not kind:
                raise TypeError(f"Conv: {name} is {kind}, but a convolution must be real")
        if isinstance(self.d, dtype) and self.d not in TORCH_DTYPES:
            raise TypeError(f"Conv: d is {self.d}; it must be a type of torch's, or a scheme")
        fields["_kinds"] = {
            role: Kind(name, _views.carrier_of(kind) if isinstance(kind, dtype) else kind, None)
            for role, name, kind in (("a", "a", self.a), ("b", "b", self.b), ("out", "d", self.d))
        }

    def __call__(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        problem: Conv2dProblemSize | None = None,
        stride: Any = None,
        padding: Any = None,
        dilation: Any = None,
        groups: int | None = None,
        mode: _native.conv.Mode | None = None,
        shape: Any = None,
        bias: Any = None,
        alpha: float = 1,
        beta: float = 1,
        out: Any = None,
        out_scale: Any = None,
        out_zero_point: Any = None,
    ) -> Any:
        """Runs the operator, in one to three dimensions. It records no gradient.

        Args:
            a, b, c: tensors or quantized tensors with torch's axes, or views in a tensor layout.
                C broadcasts to the result, and is not read where beta is 0.
            problem: the sizes of a 2-D convolution, in place of the next six arguments.
            stride, padding, dilation, groups: as in torch, for the forward convolution.
            mode: Mode.convolution mirrors the filter.
            shape: the result's. wgrad needs it or `out`; dgrad otherwise gives the least input.
            bias: one for each channel of the result; not for wgrad.
            out: where to write D; it may be `c`. A quantized one keeps its scales.
            out_scale, out_zero_point: as in fewbits.linear.

        Returns:
            `out`, or else a new tensor or quantized tensor with its channels last.
        """
        steps = (problem, stride, padding, dilation, groups, mode, shape)
        scales = (out_scale, out_zero_point)
        recipe, task, arguments, alpha, beta = self._settle(
            a, b, c, *steps, bias, alpha, beta, out, *scales
        )
        if out is not None:
            with _speaking_of_conv():
                before_writing(out)
        a, b, c, bias, _, target = arguments
        seed = seed_of(self.accumulator, a)
        d = _calls.convolve(recipe, task, a, b, c, bias, target, alpha, beta, seed)
        if target is not None:
            return d
        if isinstance(out, TensorView):
            _views.write(out, d, "Conv: out")
            return out
        if isinstance(out, QuantizedTensor):
            kept: dict[str, Any] = {
                "scale": out.scale,
                "zero_point": out.zero_point,
                "global_scale": out.global_scale,
            }
            d = quantize(d, out.scheme, **kept)
        elif self._gemm._quantizes:
            d = quantize(d, self.d, scale=out_scale, zero_point=out_zero_point)
            return QuantizedTensor(d._packing, d._buffers, default_dtype(a))
        with torch.no_grad():
            return d if out is None else out.copy_(d)

    def kernel(self, a: Any = None, b: Any = None, c: Any = None, **keywords: Any) -> Kernel:
        """The kernel for the arguments of a call, or for a Conv2dProblemSize, which needs no GPU.

        It is described as `gemm.Gemm.kernel` describes one.
        """
        if b is not None:
            recipe, task, arguments, alpha, _ = self._settle(a, b, c, **keywords)
            return _calls.kernel_for(recipe, task, arguments, alpha == 1)
        if c is not None or keywords:
            raise TypeError("Conv: kernel takes the arguments of a call, or a problem alone")
        problem = _USUAL_PROBLEM if a is None else a
        shapes = shapes_of_problem(self.operator, problem)
        task = self._supported(task_of_problem(self.operator, problem, *shapes[:2]))
        a, b, out = map(self._stand_in, ("a", "b", "out"), shapes)
        arguments = Arguments(a, b, out=out if can_write(task, describe(out, "")) else None)
        recipe = self._recipe(problem.split_k_slices)
        return _calls.kernel_for(recipe, task, arguments, is_stand_in=True)

    _explain = kernel

    def tune(self, a: Any, b: Any, c: Any = None, **keywords: Any) -> Kernel:
        """As `gemm.Gemm.tune`."""
        recipe, task, arguments, alpha, _ = self._settle(a, b, c, **keywords)
        if arguments.out is not None:
            # The caller's result is left as it is.
            arguments = arguments._replace(out=arguments.out.clone())
        return _calls.tune(recipe, task, arguments, alpha == 1, TUNED_CANDIDATES)

    def _keywords(self) -> dict[str, Any]:
        keywords = super()._keywords()
        return keywords | {"d": self._gemm._keywords()["d"]}

    def _recipe(self, slices: int) -> Recipe:
        if slices not in self._recipes:
            base = self._gemm._recipe
            if slices > 1 and (base.constraints.split_k not in (None, slices) or self.accumulator):
                raise ValueError(
                    f"Conv: the problem's split_k_slices is {slices}, but the plan takes "
                    f"{base.constraints.split_k or 1}"
                )
            kind = base.result.type
            self._recipes[slices] = dataclasses.replace(
                base,
                names=_NAMES,
                result=ResultKind(TORCH_DTYPES[kind] if isinstance(kind, dtype) else kind),
                constraints=base.constraints._replace(split_k=slices)
                if slices > 1
                else base.constraints,
                admit=self._admit,
            )
        return self._recipes[slices]

    def _admit(self, role: str, x: Any, operand: Operand) -> Operand:
        if operand.values.element.is_complex:
            raise TypeError(f"Conv: {role} is {operand.label}, but a convolution must be real")
        # A given scale or zero point adds to what the plan's scheme says.
        is_codes = role == "out" and isinstance(x, QuantizedTensor) and self._gemm._quantizes
        if role not in self._kinds or (is_codes and x.scheme.element == self.d.element):
            return operand
        with _speaking_of_conv():
            return self._kinds[role].admit(x.data if type(x) is torch.nn.Parameter else x, operand)

    def _settle(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        problem: Any = None,
        stride: Any = None,
        padding: Any = None,
        dilation: Any = None,
        groups: Any = None,
        mode: Any = None,
        shape: Any = None,
        bias: Any = None,
        alpha: Any = 1,
        beta: Any = 1,
        out: Any = None,
        out_scale: Any = None,
        out_zero_point: Any = None,
    ) -> _Call:
        alpha, beta = _real(alpha, "alpha"), _real(beta, "beta")
        a, b = self._tensor(a, "a"), self._tensor(b, "b")
        c = self._tensor(c, "c") if beta and c is not None else None
        if bias is not None and self.operator is Operator.wgrad:
            raise ValueError("Conv: Operator.wgrad takes no bias")
        out_shape = None if out is None else self._shape_of_out(out)
        steps = (stride, padding, dilation, groups, mode)
        if problem is None:
            wanted = out_shape if shape is None else shape
            task = task_of_keywords(self.operator, a.shape, b.shape, wanted, *steps)
        elif any(each is not None for each in (*steps, shape)):
            raise ValueError(
                "Conv: problem stands for stride, padding, dilation, groups, mode and shape; pass "
                "it or them"
            )
        else:
            task = task_of_problem(self.operator, problem, a.shape, b.shape)
        if out_shape not in (None, task.shape):
            raise ValueError(f"Conv: out has shape {out_shape}, but the result has {task.shape}")
        target = self._target(self._supported(task), a, out, out_scale, out_zero_point)
        recipe = self._recipe(1 if problem is None else problem.split_k_slices)
        return _Call(recipe, task, Arguments(a, b, c, bias, None, target), alpha, beta)

    def _supported(self, task: Task) -> Task:
        if self.stride_support is StrideSupport.unity and set(task.geometry.stride) != {1}:
            raise Refusal(
                f"Conv: the stride is {task.geometry.stride}, but the plan is for "
                "StrideSupport.unity",
                stride_support=StrideSupport.strided,
            )
        return task

    def _tensor(self, x: Any, name: str) -> torch.Tensor:
        if isinstance(x, TensorView):
            self._admit_view(x, name)
            return _views.read(x, f"Conv: {name}")
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"Conv: {name} is a {type(x).__name__}; it must be a tensor or a view")
        return x

    def _admit_view(self, view: TensorView, name: str) -> None:
        kind = {"a": self.a, "b": self.b, "out": self.d}.get(name, view.dtype)
        if view.dtype is not kind:
            cause = f"Conv: {name} is {view.dtype}, but the plan is for {kind}"
            raise TypeRefusal(cause, **{"d" if name == "out" else name: view.dtype})
        if element.part_of(view.dtype) is not view.dtype:
            raise TypeError(f"Conv: {name} is {view.dtype}, but a convolution must be real")

    def _shape_of_out(self, out: Any) -> Shape:
        if isinstance(out, TensorView):
            self._admit_view(out, "out")
            return _views.shape_of(out, "Conv: out")
        return tuple(self._tensor(out, "out").shape)

    def _target(self, task: Task, a: torch.Tensor, out: Any, scale: Any, zero_point: Any) -> Any:
        """What the kernel writes, or None for a new plain tensor."""
        quantizes = self._gemm._quantizes
        if (out is not None or not quantizes) and (scale is not None or zero_point is not None):
            raise ValueError("Conv: out_scale and out_zero_point need a scheme as d, and no out")
        if out is None:
            found = quantizes and quantized_target(
                "Conv", task, self.d, scale, zero_point, a.device
            )
            return QuantizedTensor(*found, default_dtype(a)) if found else None
        device = (out.ref()._memory.tensor if isinstance(out, TensorView) else out).device
        if device != a.device:
            raise ValueError(
                f"Conv: a is on {a.device} but out is on {device}; move one with .to()"
            )
        if isinstance(out, TensorView):
            return None
        operand = self._admit("out", out, describe(out, "Conv: out"))
        require_distinct_elements(operand, "Conv: out")
        if quantizes and not isinstance(out, QuantizedTensor):
            raise TypeError(f"Conv: out is {out.dtype}, but the plan is for {self.d}")
        return out if can_write(task, operand) else None

    def _stand_in(self, role: str, shape: Shape) -> torch.Tensor:
        kind = self._kinds[role].type
        if not isinstance(kind, Scheme):
            plain = TORCH_DTYPES.get(kind, torch.float32)
            return torch.empty_strided(shape, result_strides(shape), dtype=plain, device="meta")
        packing = packing_of(kind, shape, channels_last(len(shape)))
        if not packing.suits_kernels:
            packing = packing_of(kind, shape, range(len(shape)))
        return QuantizedTensor(packing, packing.allocate(torch.device("meta")), torch.float32)


def _real(value: Any, name: str) -> float:
    value = value.value() if hasattr(value, "storage") and hasattr(value, "value") else value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"Conv: {name} is {value!r}; it must be a real number")
    return float(value)


@contextlib.contextmanager
def _speaking_of_conv() -> Iterator[None]:
    """The GEMM's checks serve both plans."""
    try:
        yield
    except Refusal as refusal:
        raise type(refusal)(refusal.cause.replace("Gemm", "Conv"), **refusal.changes) from None
    except (TypeError, ValueError) as refusal:
        raise type(refusal)(str(refusal).replace("Gemm", "Conv")) from None
