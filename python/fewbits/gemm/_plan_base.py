"""What the plans of a GEMM and of a convolution share."""

import abc
import dataclasses
import enum
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._expressions import Expression, Function, argument_count
from .._formats import Scheme, SchemeLike
from .._layout import Conv2dProblemSize, TensorView
from .._native import CompileCache, OpClass, dtype, element
from .._native.gemm import GemmCoord, Swizzle
from .._ops import (
    AnyPlanned,
    Call,
    Constraints,
    Inputs,
    Kernel,
    PlannedList,
    Product,
    Refusal,
    Request,
    fused_request,
    keywords_text,
    natural_result,
    planned,
    sum_type_of,
    type_of,
)
from .._quant import SimulatedSum, as_text
from .._runtime import DTypeLike, flag, integer, token_of
from .._tensor import QuantizedTensor
from ._export.files import export
from ._export.sizing import Sizing
from ._gpu.choice import constraints_for
from ._gpu.keywords import KEYWORDS, constraints_of, keywords_of
from ._nvidia import OnNvidia
from ._tune import tune

Matrices = torch.Tensor | TensorView | Sequence[torch.Tensor | TensorView]
Size = GemmCoord | tuple[int, int, int] | Conv2dProblemSize

Keywords = dict[str, Any]

_MOST_CANDIDATES = 4096
_CALL_KEYWORDS = {"bias", *(each for each in Call._fields if each.startswith(("in_", "out_")))}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """It is true if a plan can do a problem. Otherwise `reason` says why, and what would work."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan(abc.ABC):
    """Checks the keywords that all plans have, and inspects and tunes their kernels."""

    a: SchemeLike
    b: SchemeLike
    d: SchemeLike | None = None
    _: dataclasses.KW_ONLY
    op_class: OpClass | None = None
    family: str | None = None
    tile: GemmCoord | tuple[int, int, int] | None = None
    stages: int | None = None
    cluster: Sequence[int] | None = None
    swizzle: Swizzle | type[Swizzle] | None = None
    split_k: int | None = None
    parallel_split_k: bool | None = None
    stream_k: bool | None = None
    stream_blocks: int | None = None
    blocks_per_sm: int | None = None
    finish: str | None = None
    activation: str | None = None
    epilogue: Function | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    accumulator: SimulatedSum | DTypeLike | None = None
    arch: int | None = None
    cache: CompileCache | None = None

    if TYPE_CHECKING:
        _product: Product = dataclasses.field(init=False)
        # These keywords cannot be told from the fields that they became.
        _as_given: dict[str, object] = dataclasses.field(init=False)

    @abc.abstractmethod
    def _requests(self, a: Any, b: Any, c: Any = None, **keywords: Any) -> list[Request]:
        """Takes the arguments of a call, and returns each product that it asks for."""

    @abc.abstractmethod
    def _request_for_size(self, size: Any, c: Any, **keywords: Any) -> Request:
        """Returns a product whose A and B are stand-ins of that size, or of the usual one."""

    @abc.abstractmethod
    def _sizing(self, product: Product, call: Call) -> Sizing:
        """Describes the sizes that the call's kernel takes once it is exported."""

    def kernel(
        self,
        a: Matrices | Size | None = None,
        b: Matrices | None = None,
        c: Matrices | None = None,
        **keywords: object,
    ) -> Kernel:
        """Returns the kernel that a call would run.

        For lists it is the kernel that the entries share, with the launches of them all.

        Args:
            a, b, c, keywords: the arguments of a call. In place of `a` and `b`, a Gemm takes a size
                (m, n, k) and a Conv a Conv2dProblemSize. That stands for packed operands, and
                needs no GPU. Unless you give an epilogue's `inputs`, each is then a number. Tensors
                on the meta device need no GPU either, and can describe any call.

        >>> fb.gemm.Gemm("e4m3:row", "e4m3:row", stages=3).kernel((256, 4096, 4096)).stages
        3
        """
        return self._kernels(a, b, c, keywords, with_rivals=False)[0]

    def candidates(
        self,
        a: Matrices | Size | None = None,
        b: Matrices | None = None,
        c: Matrices | None = None,
        **keywords: object,
    ) -> list[Kernel]:
        """Lists the kernels of every family that could run a call, under the plan's own choices.

        The first is the one that the call would run. Those that `tune` has timed come next, the
        fastest first, and then the others, the likeliest first. Nothing is compiled.

        Args:
            a, b, c, keywords: those of `kernel`.

        >>> types = dict(a="e4m3:row", b="e4m3:row", d=torch.bfloat16)
        >>> other = fb.gemm.Gemm(**types).candidates((512, 512, 512))[5]
        >>> fb.gemm.Gemm(**types, **other.choices).kernel((512, 512, 512)) == other
        True
        """
        # Some choices make no difference at some sizes.
        return list(dict.fromkeys(self._kernels(a, b, c, keywords, with_rivals=True)))

    def tune(
        self,
        a: Matrices,
        b: Matrices | None = None,
        c: Matrices | None = None,
        *,
        candidates: int = 32,
        progress: bool | None = None,
        **keywords: object,
    ) -> Kernel:
        """Times the likeliest kernels on these arguments, and returns the fastest.

        From then on, calls of those formats and about that size use it in any process, since the
        winner is kept in the disk store. On the CPU there is nothing to choose.

        Args:
            a, b, c, keywords: the arguments of a call. `out` is left as it is.
            candidates: how many kernels to time. Each keeps its time in `Kernel.seconds`.
            progress: whether to show progress bars. By default they show on a terminal.

        >>> x = torch.randn(64, 64)
        >>> kernel = fb.gemm.Gemm(torch.float32, torch.float32).tune(x, x)
        """
        if b is None:
            raise TypeError("tune: b is missing; it times real tensors, so a size will not do")
        most = integer(candidates, "tune: candidates", 1, _MOST_CANDIDATES)
        shows = None if progress is None else flag(progress, "tune: progress")
        requests = self._requests(a, b, c, **keywords)
        with torch.no_grad():
            if requests[1:]:
                together = _as_list(requests)
                tune(together, together.calls, most, shows)
                requests = [(together.product, each, {}) for each in together.alone()]
            for plan, call in map(planned, requests):
                plan.visit(call, lambda part, own: tune(part, [own], most, shows))
        return self.kernel(a, b, c, **keywords)

    def _kernels(
        self, a: object, b: object, c: object, keywords: Keywords, with_rivals: bool
    ) -> list[Kernel]:
        if b is None:
            if self.epilogue is not None:
                keywords.setdefault("inputs", (1.0,) * (argument_count(self.epilogue) - 1))
            requests = [self._request_for_size(a, c, **keywords)]
        elif not (requests := self._requests(a, b, c, **keywords)):
            raise ValueError(f"{self._product.function}: a is an empty list, so no kernel runs")
        has_stand_ins = b is None or _is_on_meta(requests[0][1].a)
        if requests[1:]:
            if has_stand_ins:
                raise ValueError(
                    f"{self._product.function}: a is on meta, but a list is planned for its device"
                )
            together = _as_list(requests)
            return [each.kernel() for each in (together.rivals() if with_rivals else [together])]
        plan, call = planned(requests[0], has_stand_ins)
        if not isinstance(plan.implementation, OnNvidia):
            return [plan.kernel()]
        product, _, fields = requests[0]
        # A quantized `out` only receives a copy of the result.
        call = call._replace(out=None) if isinstance(call.out, QuantizedTensor) else call
        sizing = self._sizing(product.configured(**fields), call)
        return [_exportable(each, sizing) for each in (plan.rivals() if with_rivals else [plan])]

    def can_implement(
        self,
        a: Matrices | Size | None = None,
        b: Matrices | None = None,
        c: Matrices | None = None,
        **keywords: object,
    ) -> Verdict:
        """Says whether `kernel` would find one. Nothing is compiled.

        If other keywords would let the plan take these arguments, the reason ends with them.

        Args:
            a, b, c, keywords: those of `kernel`.

        >>> plan = fb.gemm.Gemm(torch.float16, torch.float16, stages=1)
        >>> plan.can_implement((512, 512, 512)).reason.rpartition(": ")[2]
        'the pipeline needs 2 stages at least; stages=6 works'
        """
        causes: list[str] = []
        changes: dict[str, Any] = {}
        # A plan may have several faults, so each suggestion is tried until one is accepted.
        for _ in vars(self):
            try:
                plan = type(self)(**self._keywords() | changes) if changes else self
                plan.kernel(a, b, c, **keywords)
            except (TypeError, ValueError) as error:
                if not isinstance(error, Refusal) or not error.changes:
                    return Verdict(causes[0] if causes else str(error))
                causes.append(error.cause.partition(": ")[2] if causes else error.cause)
                changes |= error.changes
            else:
                return Verdict(str(Refusal("; ".join(causes), **changes)) if causes else None)
        return Verdict(causes[0])

    @property
    def source(self) -> str | None:
        """The source of `kernel()`, which is for a GEMM of 4096^3 or a 3 x 3 layer of ResNet-50."""
        return self.kernel().source

    @property
    def registers(self) -> int | None:
        """The registers of a thread of `kernel()`."""
        return self.kernel().registers

    @property
    def shared_bytes(self) -> int | None:
        """The shared memory of a thread block of `kernel()`."""
        return self.kernel().shared_bytes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({keywords_text(self._keywords())})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(self._product.configured(cache=None).text)

    def __deepcopy__(self, memo: object = None) -> "Plan":
        # A plan never changes. Only a pickle of it must do without its cache.
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Callable[[], "Plan"], tuple[()]]:
        return functools.partial(type(self), **self._keywords()), ()

    def _refuse_unknown(self, keywords: Keywords) -> None:
        """Takes the keywords that are left for a `Call`."""
        for name in keywords.keys() - _CALL_KEYWORDS:
            hint = "; it is a keyword of the plan" * (name in self.__dataclass_fields__)
            raise TypeError(f"{self._product.function}: a call takes no keyword {name!r}{hint}")

    def _keywords(self) -> dict[str, Any]:
        """Returns those that differ from their defaults. The cache is no part of what it is."""
        fields = [field for field in dataclasses.fields(self) if field.name != "cache"]
        pairs = ((field, getattr(self, field.name)) for field in fields)
        changed = {field.name: value for field, value in pairs if value is not field.default}
        if self.epilogue is not None:
            changed["epilogue"] = Expression(self.epilogue)
        return changed | self._as_given

    def _settle(self, function: str, enums: dict[str, type[enum.Enum]]) -> dict[str, Any]:
        """Checks the shared keywords and these enums, and returns the fields of the product."""
        fields = vars(self)
        fields["_as_given"] = {}
        for name, members_of in (enums | {"op_class": OpClass}).items():
            default = self.__dataclass_fields__[name].default
            if fields[name] is not default and not isinstance(fields[name], members_of):
                members = ", ".join(map(str, members_of))
                raise TypeError(
                    f"{function}: {name} is {fields[name]!r}; it must be one of {members}"
                )
        if self.epilogue is not None and not callable(self.epilogue):
            kind = type(self.epilogue).__name__
            raise TypeError(f"{function}: epilogue is a {kind}; it must be a function")
        a, b = type_of(self.a, f"{function}: a"), type_of(self.b, f"{function}: b")
        d = natural_result(a, b) if self.d is None else type_of(self.d, f"{function}: d")
        result: dict[str, object] = {"out_scheme" if isinstance(d, Scheme) else "out_dtype": d}
        # A float8 dtype of torch's gives a plain tensor, where the scheme of that name would not.
        if isinstance(self.d, torch.dtype) and isinstance(d, Scheme):
            result, self._as_given["d"] = {"out_dtype": self.d}, self.d
        fields.update(a=a, b=b, d=d)
        if isinstance(getattr(self.accumulator, "dtype", self.accumulator), dtype | torch.dtype):
            result["sum_type"] = sum_type_of(self.accumulator, function)
            fields["accumulator"], self._as_given["accumulator"] = None, result["sum_type"]
        return result | {
            "function": function,
            "activation": self.activation,
            "fast_accum": self.fast_accum,
            "batch_invariant": self.batch_invariant,
            "accumulator": as_text(self.accumulator, function),
            "choices": self._settle_choices(function),
            "cache": token_of(self.cache, f"{function}: cache"),
        }

    def _settle_choices(self, function: str) -> Constraints:
        fields = vars(self)
        if self.op_class is OpClass.SparseTensorOp:
            raise ValueError(
                f"{function}: OpClass.SparseTensorOp has no kernel; OpClass.TensorOp works"
            )
        given = {name: fields[name] for name in KEYWORDS}
        found = constraints_of(given | {"swizzle": self._settle_swizzle(function)}, function)
        fields.update({x: y for x, y in keywords_of(found).items() if x != "swizzle"})
        if self.accumulator is not None and self.op_class not in (None, OpClass.Simt):
            raise ValueError(
                f"{function}: {self.op_class} cannot simulate an accumulator; OpClass.Simt works"
            )
        if self.accumulator is not None and (self.split_k or 1) > 1:
            raise ValueError(f"{function}: an accumulator takes K in order, so split_k must be 1")
        return found._replace(op_class=self.op_class)

    def _in_parallel(self, product: Keywords, setting: str) -> None:
        """Heeds a setting of CUTLASS's that stands for `parallel_split_k=True`."""
        if self.parallel_split_k is False or self.stream_k:
            other = "stream_k" if self.stream_k else "parallel_split_k=False"
            raise ValueError(f"{product['function']}: {other} cannot go with {setting}")
        product["choices"] = product["choices"]._replace(parallel_split_k=True)

    def _settle_swizzle(self, function: str) -> str | None:
        """Returns the name of the order of the tiles."""
        if isinstance(self.swizzle, type) and issubclass(self.swizzle, Swizzle):
            vars(self)["swizzle"] = self.swizzle()  # type: ignore[call-arg]
        if self.swizzle is not None and not isinstance(self.swizzle, Swizzle):
            raise TypeError(
                f"{function}: swizzle is {self.swizzle!r}; it must be like IdentitySwizzle8()"
            )
        return None if self.swizzle is None else self.swizzle._name

    def _request(self, call: Call, fields: dict[str, object], inputs: Inputs) -> Request:
        if (
            self.epilogue is None
            and type(inputs) is tuple
            and not inputs
            and type(call.b) is not tuple
        ):
            return self._product, call, fields
        return fused_request(self._product, call, dict(fields), self.epilogue, inputs)

    def _alpha(self, value: object) -> complex | torch.Tensor:
        is_tensor = isinstance(value, (torch.Tensor, torch.fx.Proxy))
        return value if is_tensor else self._scalar(value, "alpha")  # type: ignore[return-value]

    def _scalar(self, value: object, name: str) -> complex:
        """Returns alpha or beta as a Python number. It may be given as one of fewbits' scalars."""
        if isinstance(value, (int, float)):
            return value
        is_ours = isinstance(getattr(value, "dtype", None), dtype) and hasattr(value, "value")
        number, function = value.value() if is_ours else value, self._product.function  # type: ignore[attr-defined]
        if not isinstance(number, numbers.Complex):
            raise TypeError(f"{function}: {name} is {number!r}; it must be a number")
        if not complex(number).imag:
            return complex(number).real
        if not isinstance(self.d, dtype) or element.part_of(self.d) is self.d:
            raise TypeError(f"{function}: {name} is complex, but the result is {self.d}")
        return complex(number)


def _exportable(plan: AnyPlanned, sizing: Sizing) -> Kernel:
    kernel, own = plan.kernel(), plan.implementation
    assert isinstance(own, OnNvidia) and kernel.source is not None
    choices = constraints_for(own.family, own.config)
    exporter = functools.partial(export, sizing, own.chip, choices, kernel.source)
    return dataclasses.replace(kernel, exporter=exporter)


def _is_on_meta(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == "meta"


def _as_list(requests: Sequence[Request]) -> PlannedList:
    product, _, fields = requests[0]
    return PlannedList(product.configured(**fields), [call for _, call, _ in requests])
