"""Gemm: a matrix product whose kernel is configured from Python."""

import dataclasses
from typing import Any

import torch

from .._formats import SchemeLike
from .._layout import StridedLayout, TensorView, as_gemm_coord, as_layout
from .._native import complex_transform, layout
from .._native.gemm import Mode
from .._ops import Call, Inputs, Kind, Product, Raw, Request, multiply, multiply_list
from .._quant import NumbersLike, seed_of
from . import _lists
from ._export.sizing import MatmulSizing
from ._matmul import Matmul
from ._plan_base import Matrices, Plan

LayoutLike = layout | StridedLayout | type[StridedLayout]

_USUAL_SIZE = (4096, 4096, 4096)
_SINGLE_MODES = (Mode.Gemm, Mode.GemmSplitKParallel, Mode.Array)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gemm(Plan):
    """A plan for D = activation(alpha * A B + beta * C + bias), with A (M, K) and B (K, N).

    A cost model, or `tune`, makes the choices that are left out, for each problem.

    Args:
        a, b, d: each is a scheme, a fewbits.dtype or a torch dtype. B's scheme may be that of the
            (N, K) weight whose transpose it is. By default D is int32 or int64 for plain integers,
            the operands' own type for plain 16-bit floats, and otherwise float32 or float64.
        layout_a, layout_b: the only matrix layout to accept. By default any strides will do.
        layout_d: the layout of a new result. It is RowMajor by default.
        transform_a, transform_b: complex_transform.conj conjugates the operand.
        op_class: TensorOp asks for the chip's fastest tensor-core kernel, WmmaTensorOp for the
            mma.sync one, and Simt for the general one.
        family: the name of a kernel, such as "wgmma", as `Kernel.name` gives it.
        tile: the (m, n, k) of a thread block, in elements.
        stages: the depth of the pipeline in shared memory.
        cluster: the blocks along M and N that share their loads, on Hopper.
        swizzle: the order of the tiles.
        split_k: the slices of K. Their sums are added in a fixed order and rounded once.
        parallel_split_k: whether a second kernel adds the slices.
        stream_k: whether the blocks take equal shares of all the tiles' steps along K.
        stream_blocks: how many blocks do so.
        blocks_per_sm: how many blocks of a wgmma kernel share an SM, which is 1 or 2.
        finish: where a long epilogue runs: "fragments", "rows" or "overlapped".
        mode: Gemm takes single matrices, and GemmSplitKParallel also adds the slices in a second
            kernel. Batched takes batch axes, and Array lists of matrices. By default the operands
            decide.
        activation, epilogue, fast_accum, batch_invariant: as in fewbits.linear.
        accumulator: an Accumulator simulates a running sum. A dtype such as dtype.f32 or dtype.s32
            changes no kernel, and refuses only operands whose sums would be less exact than that.
        arch: the compute capability, such as 80, whose instructions the kernel keeps to. It is
            also the chip that a plan is inspected for without tensors, which is otherwise Hopper.
        cache: a CompileCache that holds the plan's compiled kernels, in place of the library's.

    >>> plan = fb.gemm.Gemm(torch.int8, torch.int8, tile=(128, 128, 128), stages=4)
    >>> a = torch.full((2, 3), 100, dtype=torch.int8)
    >>> plan(a, a.t()).tolist()
    [[30000, 30000], [30000, 30000]]
    """

    __module__ = "fewbits.gemm"

    layout_a: LayoutLike | None = None
    layout_b: LayoutLike | None = None
    layout_d: LayoutLike | None = None
    transform_a: complex_transform = complex_transform.none
    transform_b: complex_transform = complex_transform.none
    mode: Mode | None = None

    def __post_init__(self) -> None:
        transforms = dict.fromkeys(("transform_a", "transform_b"), complex_transform)
        product, fields = self._settle("Gemm", {"mode": Mode, **transforms}), vars(self)
        if self.mode is Mode.Invalid:
            raise ValueError("Gemm: Mode.Invalid has no kernel; Mode.Gemm works")
        for name in ("layout_a", "layout_b", "layout_d"):
            found = fields[name] = (
                None if fields[name] is None else as_layout(fields[name], f"Gemm: {name}")
            )
            if found and found.name.startswith("Tensor"):
                raise ValueError(
                    f"Gemm: {name} is {found}; it must be a matrix layout, such as layout.RowMajor"
                )
        if "out_scheme" in product and self.layout_d not in (None, layout.RowMajor):
            raise ValueError(f"Gemm: d is {self.d}, so layout_d must be RowMajor")
        if self.mode is Mode.GemmSplitKParallel:
            self._in_parallel(product, "mode=Mode.GemmSplitKParallel")
        conj = complex_transform.conj
        fields["_is_array"] = self.mode is Mode.Array
        fields["_product"] = Matmul(
            **product,
            kinds=(
                Kind("a", fields["a"], fields["layout_a"], self.transform_a is conj),
                Kind("b", fields["b"], fields["layout_b"], self.transform_b is conj),
                Kind("out", fields["d"], fields["layout_d"]),
            ),
            out_layout=fields["layout_d"] or layout.RowMajor,
            single_mode=self.mode.name if self.mode in _SINGLE_MODES else None,
        )

    def __call__(
        self,
        a: Matrices,
        b: Matrices,
        c: Matrices | None = None,
        *,
        bias: Matrices | None = None,
        alpha: complex | torch.Tensor = 1,
        beta: complex = 1,
        inputs: Inputs = (),
        offsets: torch.Tensor | None = None,
        out: Matrices | None = None,
        in_scheme: SchemeLike | None = None,
        in_scale: NumbersLike = None,
        in_zero_point: NumbersLike = None,
        in_global_scale: NumbersLike = None,
        out_scale: NumbersLike = None,
        out_zero_point: NumbersLike = None,
        out_global_scale: NumbersLike = None,
    ) -> Any:
        """Runs the product. Gradients and tracers follow it as they do fewbits.linear.

        Args:
            a, b, c: tensors, quantized tensors or tensor views. Leading axes are a batch, and
                broadcast. Lists of them give a list. C is not read where beta is 0. Beside one
                `a`, `b` and `bias` may be tuples, as in fewbits.linear.
            bias: a tensor of the shape (N,), or (..., N) with a row for each matrix or group.
            alpha, beta: the factors of A B and of C. alpha may be a tensor of one element.
            offsets: for grouped mode, an int32 tensor with the end of each group, which may be
                empty. If b is (groups, K, N), they divide the rows of a. Rows after the last group
                are zero, or keep their values in `out`. If b is (K, N), they divide K, and D is
                (groups, M, N).
            out: where to write D, which may be `c`. A quantized one gets new scales too.
            inputs, in_scheme, in_scale, in_zero_point, in_global_scale, out_scale, out_zero_point,
                out_global_scale: as in fewbits.linear.

        Returns:
            D as a tensor, a quantized tensor, or a tensor view if torch lacks its type or layout.
        """
        requests = self._requests(
            a,
            b,
            c,
            bias=bias,
            alpha=alpha,
            beta=beta,
            inputs=inputs,
            offsets=offsets,
            out=out,
            in_scheme=in_scheme,
            in_scale=in_scale,
            in_zero_point=in_zero_point,
            in_global_scale=in_global_scale,
            out_scale=out_scale,
            out_zero_point=out_zero_point,
            out_global_scale=out_global_scale,
        )
        if isinstance(a, (list, tuple)):
            return [_unwrapped(each) for each in multiply_list(requests)]
        return _unwrapped(multiply(*requests[0]))

    def _requests(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        bias: Any = None,
        offsets: Any = None,
        out: Any = None,
        in_scheme: SchemeLike | None = None,
        alpha: Any = 1,
        beta: complex = 1,
        inputs: Inputs = (),
        **scales: Any,
    ) -> list[Request]:
        if scales:
            self._refuse_unknown(scales)
        alpha, beta = self._alpha(alpha), self._scalar(beta, "beta")
        tensors = {
            "a": a,
            "b": b,
            "c": c if beta else None,
            "bias": bias,
            "offsets": offsets,
            "out": out,
        }
        is_array = isinstance(a, (list, tuple)) or vars(self)["_is_array"]
        calls = []
        for entry in _lists.entries(tensors) if is_array else [tensors]:
            held: dict[str, Any] = {
                name: Raw.of_view(x) if isinstance(x, TensorView) else x
                for name, x in entry.items()
            }
            seed = seed_of(self.accumulator, held["a"])
            calls.append(Call(**held, **scales, seed=seed, alpha=alpha, beta=beta))
        fields: dict[str, object] = {} if in_scheme is None else {"in_scheme": in_scheme}
        calls = _lists.kept_apart(calls) if is_array else calls
        return [self._request(call, fields, inputs) for call in calls]

    def _request_for_size(self, size: Any, c: Any, **keywords: Any) -> Request:
        m, n, k = as_gemm_coord(_USUAL_SIZE if size is None else size, "Gemm: the size")
        a_kind, b_kind, _ = self._product.kinds
        a, b = a_kind.stand_in((m, k), layout.RowMajor), b_kind.stand_in((k, n), layout.ColumnMajor)
        if keywords.get("in_scheme") is not None:
            a = torch.empty(m, k, dtype=torch.bfloat16, device="meta")
        return self._requests([a] if self.mode is Mode.Array else a, b, c, **keywords)[0]

    def _sizing(self, product: Product, call: Call) -> MatmulSizing:
        return MatmulSizing(product, call)


def _unwrapped(d: Any) -> Any:
    if isinstance(d, tuple):
        return tuple([_unwrapped(each) for each in d])
    return d.source if isinstance(d, Raw) else d
