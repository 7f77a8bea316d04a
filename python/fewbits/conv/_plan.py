"""Conv: one operator of a convolution, whose kernel is configured from Python."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .._formats import Scheme, SchemeLike
from .._layout import (
    TORCH_DTYPES,
    Conv2dProblemSize,
    TensorView,
    shapes_of_problem,
    view_tensors as _views,
)
from .._layout.dgrad_swizzles import _StridedDgrad
from .._native import dtype, element
from .._native.conv import IteratorAlgorithm, Mode, Operator, SplitKMode, StrideSupport
from .._ops import (
    Call,
    Inputs,
    Kind,
    Product,
    Request,
    Shape,
    TypeRefusal,
    multiply,
    quantized_stand_in,
)
from .._quant import NumbersLike, seed_of, strides_of
from ..gemm._plan_base import Plan
from ._convolution import Convolution
from ._geometry import Padding, Sizes, channels_last, sizes_of
from ._sizing import ConvSizing

_USUAL_PROBLEM = Conv2dProblemSize((128, 14, 14, 256), (256, 3, 3, 256), (1, 1))
_ENUMS = {
    "operator": Operator,
    "iterator_algorithm": IteratorAlgorithm,
    "stride_support": StrideSupport,
    "split_k_mode": SplitKMode,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Conv(Plan):
    """A plan for D = activation(alpha * operator(A, B) + beta * C + bias), as an implicit GEMM.

    Args:
        a, b, d: the types of the operands and the result, as for `gemm.Gemm`, but never complex.
        operator: fprop takes the input and the filter. dgrad takes the output's gradient and the
            filter, and wgrad takes that gradient and the input.
        iterator_algorithm: CUTLASS's hint. One gather serves them all, so it changes nothing.
        stride_support: unity refuses a stride other than 1.
        split_k_mode: Parallel adds the slices of K in a second kernel, Serial leaves that choice
            open, and NoSplit makes no slices.
        op_class, family, tile, stages, cluster, swizzle, split_k, parallel_split_k, stream_k,
            stream_blocks, blocks_per_sm, finish, activation, epilogue, fast_accum, batch_invariant,
            accumulator, arch, cache: as for `gemm.Gemm`, on the implicit GEMM.

    >>> plan = fb.conv.Conv(torch.float32, torch.float32, operator=fb.conv.Operator.dgrad)
    >>> plan(torch.ones(1, 8, 4, 4), torch.ones(8, 3, 2, 2), stride=2).shape
    torch.Size([1, 3, 8, 8])
    """

    __module__ = "fewbits.conv"

    operator: Operator = Operator.fprop
    iterator_algorithm: IteratorAlgorithm | None = None
    stride_support: StrideSupport = StrideSupport.strided
    split_k_mode: SplitKMode | None = None

    def __post_init__(self) -> None:
        product, fields = self._settle("Conv", _ENUMS), vars(self)
        kinds = []
        for field, name in (("a", "a"), ("b", "b"), ("out", "d")):
            kind = fields[name]
            if isinstance(kind, dtype) and element.part_of(kind) is not kind:
                raise TypeError(f"Conv: {name} is {kind}, but a convolution must be real")
            kinds.append(Kind(field, _views.carrier_of(kind) if isinstance(kind, dtype) else kind))
        if isinstance(self.d, dtype) and self.d not in TORCH_DTYPES:
            raise TypeError(f"Conv: d is {self.d}; it must be a type of torch's, or a scheme")
        if self.split_k_mode is SplitKMode.NoSplit:
            if self.split_k not in (None, 1):
                raise ValueError(f"Conv: split_k is {self.split_k}, but split_k_mode is NoSplit")
            product["choices"] = product["choices"]._replace(split_k=1)
        if self.split_k_mode is SplitKMode.Parallel:
            self._in_parallel(product, "split_k_mode=SplitKMode.Parallel")
        fields["_product"] = Convolution(
            **product,
            kinds=tuple(kinds),
            operator=self.operator.name,
            needs_unit_stride=self.stride_support is StrideSupport.unity,
        )

    def _settle_swizzle(self, function: str) -> str | None:
        kind = self.swizzle if isinstance(self.swizzle, type) else type(self.swizzle)
        if not issubclass(kind, _StridedDgrad):
            return super()._settle_swizzle(function)
        if self.operator is not Operator.dgrad:
            raise ValueError("Conv: a strided-dgrad swizzle serves only Operator.dgrad")
        vars(self)["swizzle"] = kind()
        return kind._order._name

    def __call__(
        self,
        a: torch.Tensor | TensorView,
        b: torch.Tensor | TensorView,
        c: torch.Tensor | TensorView | None = None,
        *,
        problem: Conv2dProblemSize | None = None,
        stride: Sizes | None = None,
        padding: Padding | str | None = None,
        dilation: Sizes | None = None,
        groups: int | None = None,
        mode: Mode | None = None,
        shape: Sequence[int] | None = None,
        bias: torch.Tensor | None = None,
        alpha: float | torch.Tensor = 1,
        beta: float = 1,
        inputs: Inputs = (),
        out: torch.Tensor | TensorView | None = None,
        in_scheme: SchemeLike | None = None,
        in_scale: NumbersLike = None,
        in_zero_point: NumbersLike = None,
        in_global_scale: NumbersLike = None,
        out_scale: NumbersLike = None,
        out_zero_point: NumbersLike = None,
        out_global_scale: NumbersLike = None,
    ) -> Any:
        """Runs the operator in one to three dimensions. Gradients and tracers follow it.

        Args:
            a, b, c: tensors or quantized tensors with torch's axes, or views in a tensor layout.
                C broadcasts to the result, and is not read where beta is 0.
            problem: the sizes of a 2-D convolution, in place of the next six arguments.
            stride, padding, dilation, groups: as in torch, for the forward convolution.
            mode: Mode.convolution mirrors the filter.
            shape: the result's. wgrad needs it or `out`; dgrad otherwise gives the least input.
            bias: a tensor with one entry for each channel of the result. wgrad takes none.
            alpha, beta: the factors of the operator's result and of C. alpha may be a tensor.
            out: where to write D, which may be `c`. A quantized one gets new scales too.
            inputs, in_scheme, in_scale, in_zero_point, in_global_scale, out_scale, out_zero_point,
                out_global_scale: as in fewbits.linear.

        Returns:
            `out`, or else a new tensor or quantized tensor with its channels last.
        """
        (request,) = self._requests(
            a,
            b,
            c,
            problem=problem,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            mode=mode,
            shape=shape,
            bias=bias,
            alpha=alpha,
            beta=beta,
            inputs=inputs,
            out=out,
            in_scheme=in_scheme,
            in_scale=in_scale,
            in_zero_point=in_zero_point,
            in_global_scale=in_global_scale,
            out_scale=out_scale,
            out_zero_point=out_zero_point,
            out_global_scale=out_global_scale,
        )
        d = multiply(*request)
        if not isinstance(out, TensorView):
            return d
        if isinstance(d, tuple):
            raise ValueError("Conv: a view as out takes one result, but the epilogue gives a tuple")
        out.ref()._memory.before_writing("Conv: out")
        _views.write(out, d.detach(), "Conv: out")
        return out

    def _requests(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        problem: Conv2dProblemSize | None = None,
        mode: Mode | None = None,
        shape: Sequence[int] | None = None,
        alpha: float | torch.Tensor = 1,
        beta: float = 1,
        inputs: Inputs = (),
        out: Any = None,
        **keywords: Any,
    ) -> list[Request]:
        real_alpha, real_beta = self._alpha(alpha), self._scalar(beta, "beta")
        a, b = self._tensor(a, "a"), self._tensor(b, "b")
        c = self._tensor(c, "c") if real_beta and c is not None else None
        if keywords.get("bias") is not None and self.operator is Operator.wgrad:
            raise ValueError("Conv: Operator.wgrad takes no bias")
        if mode is not None and not isinstance(mode, Mode):
            raise TypeError(f"Conv: mode is {mode!r}; it must be a fewbits.conv.Mode")
        fields = {
            name: keywords.pop(name, None) for name in ("stride", "padding", "dilation", "groups")
        }
        if problem is not None:
            if any(each is not None for each in (*fields.values(), mode, shape)):
                raise ValueError(
                    "Conv: problem stands for stride, padding, dilation, groups, mode and shape; "
                    "pass it or them"
                )
            fields, shape = self._fields_of(problem, a, b)
        elif mode is Mode.convolution:
            fields["mirrored"] = True
        fields["in_scheme"] = keywords.pop("in_scheme", None)
        if keywords:
            self._refuse_unknown(keywords)
        if shape is not None:
            shape = (
                tuple(shape)
                if isinstance(shape, torch.Size)
                else sizes_of(shape, "Conv: a size in shape", 0)
            )
        if isinstance(out, TensorView):
            shape, out = self._shape_of_view(out, a.device, shape), None
        elif out is not None and shape is None and self.operator is not Operator.fprop:
            shape = tuple(self._tensor(out, "out").shape)
        seed = seed_of(self.accumulator, a)
        call = Call(
            a, b, c, seed=seed, shape=shape, alpha=real_alpha, beta=real_beta, out=out, **keywords
        )
        return [
            self._request(call, {name: x for name, x in fields.items() if x is not None}, inputs)
        ]

    def _fields_of(
        self, problem: Conv2dProblemSize, a: torch.Tensor, b: torch.Tensor
    ) -> tuple[dict[str, Any], Shape]:
        """Returns the product's fields that a problem gives, and the result's shape."""
        *expected, result = shapes_of_problem(self.operator, problem)
        for name, x, wanted in zip("ab", (a, b), expected, strict=True):
            if tuple(x.shape) != wanted:
                raise ValueError(
                    f"Conv: with its channels second, {name} has the shape {tuple(x.shape)}, but "
                    f"the problem's is {wanted}"
                )
        fields = {
            "stride": (problem.stride_h, problem.stride_w),
            "padding": (problem.pad_h, problem.pad_w),
            "dilation": (problem.dilation_h, problem.dilation_w),
            "groups": problem.groups,
            "mirrored": problem.mode is Mode.convolution,
        }
        choices, slices = self._product.choices, problem.split_k_slices
        if slices > 1 and (choices.split_k not in (None, slices) or self.accumulator):
            raise ValueError(
                f"Conv: the problem's split_k_slices is {slices}, but the plan takes "
                f"{choices.split_k or 1}"
            )
        return fields | {
            "choices": choices._replace(split_k=slices) if slices > 1 else None
        }, result

    def _request_for_size(self, size: Any, c: Any, **keywords: Any) -> Request:
        problem = _USUAL_PROBLEM if size is None else size
        a_shape, b_shape, _ = shapes_of_problem(self.operator, problem)
        a_kind, b_kind, _ = self._product.kinds
        a_type = a_kind.type if keywords.get("in_scheme") is None else dtype.bf16
        a, b = _stand_in(a_type, a_shape), _stand_in(b_kind.type, b_shape)
        return self._requests(a, b, c, problem=problem, **keywords)[0]

    def _sizing(self, product: Product, call: Call) -> ConvSizing:
        assert isinstance(product, Convolution)
        return ConvSizing(product, call)

    def _tensor(self, x: object, name: str) -> torch.Tensor:
        if isinstance(x, TensorView):
            self._admit_view(x, name)
            return _views.read(x, f"Conv: {name}")
        if not isinstance(x, (torch.Tensor, torch.fx.Proxy)):
            raise TypeError(f"Conv: {name} is a {type(x).__name__}; it must be a tensor or a view")
        return x  # type: ignore[return-value]

    def _admit_view(self, view: TensorView, name: str) -> None:
        kind = {"a": self.a, "b": self.b, "out": self.d}.get(name, view.dtype)
        if view.dtype is not kind:
            cause = f"Conv: {name} is {view.dtype}, but the plan is for {kind}"
            raise TypeRefusal(cause, **{"d" if name == "out" else name: view.dtype})
        if element.part_of(view.dtype) is not view.dtype:
            raise TypeError(f"Conv: {name} is {view.dtype}, but a convolution must be real")

    def _shape_of_view(self, out: TensorView, device: torch.device, asked: Shape | None) -> Shape:
        """Checks a view that is given as `out`."""
        self._admit_view(out, "out")
        shape, place = _views.shape_of(out, "Conv: out"), out.ref()._memory.tensor.device
        if asked not in (None, shape):
            raise ValueError(f"Conv: out has shape {shape}, but the result has {asked}")
        if place != device:
            raise ValueError(f"Conv: a is on {device} but out is on {place}; move one with .to()")
        return shape


def _stand_in(kind: dtype | Scheme, shape: Shape) -> torch.Tensor:
    order = channels_last(len(shape))
    if isinstance(kind, Scheme):
        return quantized_stand_in(kind, shape, order)
    plain = TORCH_DTYPES.get(kind, torch.float32)
    return torch.empty_strided(shape, strides_of(shape, order), dtype=plain, device="meta")
