"""Packed codes and their scales, as a tensor."""

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._pytree import tree_map_only

from .._formats import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    Float,
    Format,
    Int,
    Scheme,
    from_text,
    has_signed_codes,
    scheme as parse,
    to_text,
)
from .._quant import (
    BIAS_BUFFERS,
    SCALE_BUFFERS,
    Buffers,
    Grid,
    Packing,
    Shape,
    check_cast,
    codes,
    compacted,
    eager,
    global_scale_in,
    inverse,
    is_float,
    operators,
    packing_of,
    permuted,
)
from .._runtime import (
    DTypeLike,
    check_out,
    constant_when_traced,
    define_composite,
    float_dtype,
    is_compiling,
    is_followed,
    needs_dispatcher,
    records_whole_calls,
    refuse_input_of_jit,
    whole_or_eager,
)
from .contents import Contents, Parts
from .gradients import has_gradient, straight_through
from .read_only import read_only

LEVEL_DTYPES: dict[Format, torch.dtype] = {
    F32: torch.float32,
    F16: torch.float16,
    BF16: torch.bfloat16,
    E4M3: torch.float8_e4m3fn,
    E8M0: torch.float8_e8m0fnu,
    Float(5, 2): torch.float8_e5m2,
    Int(8): torch.int8,
    Int(8, signed=False): torch.uint8,
}

# operations.py fills these: torch's Python functions, and the ATen operators beneath them.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
OPERATORS: dict[Any, Callable[..., Any]] = {}
# fewbits.nn fills this with what runs a function in place of a weight that has a policy.
INTERCEPTORS: dict[Any, Callable[..., Any]] = {}

_make_wrapper = torch.Tensor._make_wrapper_subclass
_BUFFER_NAMES = tuple(f"_{name}" for name in Buffers._fields)


class NeedsValues(ValueError):
    """An operation has no packed result. A model's weight is then decoded, and any other raises."""


def _buffer(name: str) -> Any:
    """Torch's tracers find each buffer as an attribute."""

    def replace(q: "QuantizedTensor", value: torch.Tensor) -> None:
        q._contents.replace(q._packing, q._buffers._replace(**{name: value}))

    return property(attrgetter(f"_contents.buffers.{name}"), replace)


class QuantizedTensor(torch.Tensor):
    """Holds codes at their true width, with their scales. `quantize` and `from_codes` make one.

    Its shape, dtype and device are those of the values that it stands for. It can be moved, copied,
    saved, transposed, and reshaped, sliced or joined where that cuts no block; `F.linear`,
    `torch.matmul`, `F.conv2d` and `F.embedding` take it. In 8 bits it can also be pooled, padded,
    upsampled, added and rectified. For anything else, call `dequantize`.

    >>> q = fb.quantize(torch.randn(8, 64), "mxfp4")
    >>> q.shape, q.dtype, q.nbytes
    (torch.Size([8, 64]), torch.float32, 272)
    """

    __module__ = "fewbits"

    _contents: Contents
    _codes: torch.Tensor = _buffer("codes")
    _scales, _scales_2, _scales_3 = map(_buffer, SCALE_BUFFERS)
    _biases, _biases_2, _biases_3 = map(_buffer, BIAS_BUFFERS)
    _zero_points = _buffer("zero_points")
    # An excerpt looks like a view of another tensor, but has copies of its buffers.
    _is_excerpt = False
    _is_detached = False
    # This is the global scale's reciprocal as a checkpoint had it, which float32 cannot recover.
    _global_divisor: float | None = None
    # nn.Parameter sets the first. The second marks a view, a part or a copy of one.
    _is_param = _is_from_weight = False
    # A converted layer gives its weight a name for errors, and a policy if it has one.
    _layer_name: str | None = None
    _policy: Any = None
    # A tracer's twin of a weight does not get the policy.
    _lacks_its_policy = False

    @staticmethod
    def __new__(
        cls,
        packing: "Packing | QuantizedTensor",
        buffers: Buffers | None = None,
        dtype: torch.dtype | None = None,
        *,
        requires_grad: bool = False,
    ) -> "QuantizedTensor":
        if isinstance(packing, QuantizedTensor):
            # accelerate moves a parameter by calling its class as it would nn.Parameter.
            return torch.nn.Parameter(packing, requires_grad)  # type: ignore[return-value]
        if not isinstance(packing, Packing) or buffers is None:
            raise TypeError("make a QuantizedTensor with fewbits.quantize or fewbits.from_codes")
        # Torch reads these sooner by position. The Nones are an offset and a memory format.
        tensor = _make_wrapper(
            cls,
            packing.shape,
            packing.strides,
            None,
            None,
            dtype,
            torch.strided,
            buffers.codes.device,
        )
        tensor._contents = Contents(packing, buffers)
        return tensor

    def __init__(self, *_: object, **__: object) -> None:
        pass

    @property
    def _packing(self) -> Packing:
        return self._contents.packing

    @property
    def _buffers(self) -> Buffers:
        return self._contents.buffers

    @property
    def _parts(self) -> Parts:
        """Gives what `from_parts` takes. Compiled code reads these in place of the subclass."""
        packing, buffers = self._packing, self._buffers.present()
        described = str(packing.scheme), packing.shape, packing.order, self.dtype
        parts: Parts = dict(enumerate(buffers))
        parts["text"] = to_text((len(buffers), *described))
        self._contents.parts = parts
        return parts

    @property
    def _own_buffers(self) -> Buffers:
        """Gives buffers of the packing's own sizes, which those of a slice may not have."""
        packing, buffers = self._packing, self._buffers
        shapes = [buffer.shape for buffer in buffers if buffer is not None]
        is_whole = self._contents.shared is None and shapes == packing.buffer_shapes
        return buffers if is_whole else compacted(packing, buffers)

    @property
    def _is_weight(self) -> bool:
        """A model's code cannot be told to call `dequantize`, so its weights decode when asked."""
        return self._is_param or self._is_from_weight

    @property
    def _advice(self) -> str:
        """Ends an error's message, by saying how to leave this weight's layer unpacked."""
        if (name := self._layer_name) is None:
            return ""
        return (
            f". It is the weight of {name!r}: to keep that in floats, convert with skip=[{name!r}]"
        )

    def _guarded(self, part: torch.Tensor, is_view: bool = True) -> torch.Tensor:
        """Returns a part of the buffers, read-only if a write to it would be lost."""
        return part if is_view and not self._is_excerpt else read_only(part)

    def _held(self, name: str, part: torch.Tensor) -> torch.Tensor:
        """Dynamo's guards tell tensors apart by address, which a freed one hands to the next."""
        vars(self)[f"_last_{name}"] = part
        return part

    @property
    def scheme(self) -> Scheme:
        """Gives the scheme that the values are quantized with."""
        return self._packing.scheme

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Counts the bytes of the codes, every level and the zero points together."""
        return self._packing.nbytes

    @property
    @whole_or_eager
    def scale(self) -> torch.Tensor | None:
        """Views the finest level of scales in its own dtype, or is None for a plain cast.

        Each of its axes counts the blocks along that axis of the tensor. A format that torch has no
        dtype for is decoded to float32, and the result is then read-only.

        >>> fb.quantize(torch.randn(8, 64), "int4:32").scale.shape
        torch.Size([8, 2])
        """
        if self._packing.scheme.block is None:
            return None
        return self._level(0)

    @property
    @whole_or_eager
    def scales(self) -> tuple[torch.Tensor, ...]:
        """Gives each level of scales as `scale` does, from the finest to the global one.

        >>> [level.shape for level in fb.quantize(torch.randn(8, 512), "q6_k").scales]
        [torch.Size([8, 32]), torch.Size([8, 2])]
        """
        levels = [self._level(index) for index in range(len(self._packing.scale_grids))]
        top = self.global_scale
        return (*levels, *([] if top is None else [top]))

    @property
    @whole_or_eager
    def biases(self) -> tuple[torch.Tensor, ...]:
        """Gives each level of biases in the same way. Most schemes have none."""
        first, count = len(self._packing.scale_grids), len(self._packing.bias_grids)
        return tuple([self._level(first + index) for index in range(count)])

    def _level(self, index: int) -> torch.Tensor:
        if is_followed(self):
            return _level(self, index)
        grid = self._packing.grids[index]
        return self._held(
            grid.buffer, self._guarded(level_of(self, index), grid.format in LEVEL_DTYPES)
        )

    @property
    @whole_or_eager
    def zero_point(self) -> torch.Tensor | None:
        """Gives the zero points in the shape of `scale`, or None if the scheme has none.

        They are integers, or float32 if they were given as floats. Integers of under 8 bits are
        unpacked, and the result is then read-only.
        """
        if not self._packing.scheme.zero_point:
            return None
        if is_followed(self):
            return _zero_point(self)
        is_view = self._packing.float_zero_points or self.scheme.element.bits == 8
        return self._held("zero_point", self._guarded(zero_point_of(self), is_view))

    @property
    @whole_or_eager
    def global_scale(self) -> torch.Tensor | None:
        """Views the one float32 scale above the others, or is None if the scheme has none."""
        if not self._packing.scheme.global_scale:
            return None
        if is_followed(self):
            return _global_scale(self)
        return self._held("global_scale", self._guarded(global_scale_of(self)))

    def codes(self) -> torch.Tensor:
        """Returns one integer for each element. For 8-bit formats the result is a view.

        The integers are signed for signed integer formats and fixed point. Otherwise each is a bit
        pattern, or an index into a table.

        >>> fb.quantize(torch.tensor([1.0, -3.0]), "int4", scale=0.5).codes().tolist()
        [2, -6]
        """
        if is_followed(self):
            return _codes(self)
        return self._guarded(codes_of(self)) if self.scheme.element.bits == 8 else codes_of(self)

    def dequantize(
        self, dtype: DTypeLike | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns the values that the codes stand for, as a plain tensor.

        Args:
            dtype: a float dtype. By default it is that of `out`, or else this tensor's own.
            out: where to write the values.

        >>> fb.quantize(torch.tensor([1.2, -3.0]), "int4", scale=0.5).dequantize().tolist()
        [1.0, -3.0]
        """
        if out is not None:
            dtype = check_out("dequantize", out, self, dtype)
        if is_followed(self):
            dtype = None if dtype is None else float_dtype(dtype, "dequantize: dtype")
            values = _dequantize(self, dtype)
            return values if out is None else out.copy_(values)
        if out is None:
            return differentiable_values(self, dtype)
        return (
            out.copy_(differentiable_values(self, dtype))
            if has_gradient(self)
            else values_of(self, dtype, out)
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor({str(self.scheme)!r}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device={str(self.device)!r})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        if id(self) not in memo:
            twin = QuantizedTensor(self._packing, copy.deepcopy(self._buffers, memo), self.dtype)
            twin._global_divisor, twin._layer_name = self._global_divisor, self._layer_name
            twin._contents.shared = self._contents.shared
            if (family := self._contents.family) is not None:
                twin._contents.join(memo.setdefault(id(family), twin._contents))
            memo[id(self)] = torch.nn.Parameter(twin, False) if self._is_param else twin
        return memo[id(self)]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _BUFFER_NAMES if getattr(self, name) is not None]
        flags = (
            self._is_weight,
            self._policy is not None or self._lacks_its_policy,
            self._contents.shared,
        )
        return names, (str(self._packing.scheme), self._packing.order, self.dtype, *flags)

    def _stable_hash_for_caching(self) -> str:
        """Returns what torch.compile's cache knows it by, in any process."""
        names, context = self.__tensor_flatten__()
        tensors = (self, *(getattr(self, name) for name in names))
        forms = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
        return repr((names, context, forms))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: tuple[Any, ...], shape: Sequence[int], _: object
    ) -> "QuantizedTensor":
        scheme, order, dtype, is_weight, has_policy, shared = context
        buffers = Buffers._make(inner.get(name) for name in _BUFFER_NAMES)
        packing = packing_of(parse(scheme), shape, order, is_float(buffers.zero_points))
        q = QuantizedTensor(packing, buffers, dtype)
        q._is_from_weight, q._contents.shared = is_weight, shared
        q._lacks_its_policy = has_policy and type(buffers.codes) is not torch.Tensor
        return q

    @classmethod
    @whole_or_eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for x in tensors_among(args, kwargs or {}) if func in INTERCEPTORS else ():
            if isinstance(x, QuantizedTensor) and x._policy is not None:
                return INTERCEPTORS[func](func, args, kwargs or {})
            if isinstance(x, QuantizedTensor) and x._lacks_its_policy:
                # Dynamo takes this for a graph break, and makes the call on the real weight.
                raise DataDependentOutputException(func)
        if not is_compiling() and torch._C._is_tracing():
            tree_map_only(QuantizedTensor, refuse_input_of_jit, (args, kwargs))
        if not is_compiling() and records_whole_calls() and _makes_a_tensor(func):
            args = tree_map_only(QuantizedTensor, followed, args)
        if func in FUNCTIONS:
            return FUNCTIONS[func](*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # A view shares its base's version counter, which an inference tensor cannot.
            with torch.inference_mode(False):
                return _dispatch(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})


def check_writable(q: QuantizedTensor, function: str) -> None:
    """Refuses a write that would be lost, and tells autograd of any other."""
    if q._is_excerpt:
        raise ValueError(
            f"{function}: {q!r} is a copy of a part of another tensor, so a write "
            "would not reach that one: write to the whole, or to a .clone()"
        )
    q._contents.mark_written()


def _makes_a_tensor(func: Callable[..., object]) -> bool:
    """Torch asks for attributes through functions too, and only the transposes make a tensor."""
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    return not is_attribute or func in (torch.Tensor.T.__get__, torch.Tensor.mT.__get__)  # type: ignore[attr-defined]


def tensors_among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the tensors of a call, those in its lists too."""
    found = []
    for value in (*args, *kwargs.values()):
        for x in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(x, torch.Tensor):
                found.append(x)
    return found


def _dispatch(operator: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        # Under inference_mode, operators made of others arrive here whole.
        result = OPERATORS.get(operator, operator.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError(
                f"a QuantizedTensor cannot do {operator}: call .dequantize() for its values, or "
                ".codes() for its codes"
            )
    except (NotImplementedError, TypeError, ValueError) as error:
        operands = [x for x in tensors_among(args, kwargs) if isinstance(x, QuantizedTensor)]
        only_reads = not operator._schema.is_mutable and all(q._is_weight for q in operands)
        if only_reads and isinstance(error, NotImplementedError | NeedsValues):
            return _on_values(operator, args, kwargs)
        advice = next((q._advice for q in operands if q._advice), "")
        if advice not in str(error):
            error.args = (f"{error}{advice}",)
        raise
    if isinstance(args[0], QuantizedTensor) and (args[0]._is_weight or args[0]._layer_name):
        for part in result if isinstance(result, list | tuple) else (result,):
            if isinstance(part, QuantizedTensor):
                part._is_from_weight, part._layer_name = True, args[0]._layer_name
    return result


def _on_values(operator: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(QuantizedTensor, values_of, (args, kwargs))
    if operator in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        args = (args[0].contiguous(), *args[1:])
    result = operator(*args, **kwargs)
    return tree_map_only(torch.Tensor, read_only, result) if operator.is_view else result


def on_grid(flat: torch.Tensor, grid: Grid, order: Shape) -> torch.Tensor:
    """Views a buffer that has one entry for each block on the tensor's own axes."""
    return flat.view(permuted(grid.shape, order)).permute(inverse(order))


def level_of(q: QuantizedTensor, index: int) -> torch.Tensor:
    """Returns the numbers of one level. The index counts the packing's grids."""
    grid = q._packing.grids[index]
    stream = grid.stream_in(q._buffers)
    if grid.format in LEVEL_DTYPES:
        flat = stream.view(LEVEL_DTYPES[grid.format])
    else:
        cast = packing_of(Scheme(grid.format), (grid.blocks,), (0,))
        flat = operators.dequantize(cast, Buffers(stream), torch.float32)
    return on_grid(flat, grid, q._packing.order)


def zero_point_of(q: QuantizedTensor) -> torch.Tensor:
    packing, grid, flat = q._packing, q._packing.zero_point_grid, q._zero_points
    assert grid is not None
    if not packing.float_zero_points:
        stream, signed = grid.stream_in(q._buffers), has_signed_codes(grid.format)
        flat = codes.unpack(stream, (grid.blocks,), (0,), grid.format.bits, signed)
    return on_grid(flat, grid, packing.order)


def global_scale_of(q: QuantizedTensor) -> torch.Tensor:
    return global_scale_in(q._scales)


def codes_of(q: QuantizedTensor) -> torch.Tensor:
    packing, element = q._packing, q._packing.scheme.element
    return codes.unpack(
        q._codes, packing.shape, packing.order, element.bits, has_signed_codes(element)
    )


def values_of(
    q: QuantizedTensor, dtype: DTypeLike | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    own_dtype, packing = q.dtype, q._packing
    dtype = own_dtype if dtype is None else float_dtype(dtype, "dequantize: dtype")
    if packing.scheme.block is None:
        check_cast("dequantize", "dtype", dtype, packing.scheme.element, own_dtype)
    if out is None:
        return operators.dequantize(packing, q._buffers, dtype)
    if needs_dispatcher(q._codes, out):
        return out.copy_(operators.dequantize(packing, q._buffers, dtype))
    return eager.dequantize(packing, q._buffers, dtype, out)


def differentiable_values(q: QuantizedTensor, dtype: DTypeLike | None = None) -> torch.Tensor:
    return straight_through(q, lambda: values_of(q, dtype))


def followed(q: QuantizedTensor) -> QuantizedTensor:
    """Returns q in a form that a tracer of whole calls knows, if one is recording."""
    if not records_whole_calls() or is_followed(q):
        return q
    packing = q._packing
    scheme, shape, order = str(packing.scheme), packing.shape, packing.order
    return _assemble(q._buffers.present(), scheme, shape, order, q.dtype)


def from_parts(parts: Parts) -> QuantizedTensor:
    """Puts a tensor together again, inside the graph that Dynamo is building."""
    count, *described = _described(parts["text"])
    return _assemble([parts[index] for index in range(count)], *described)


@constant_when_traced
def _described(text: str) -> tuple[int, str, Shape, Shape, torch.dtype]:
    return from_text(text)


def _assembled(
    buffers: Sequence[torch.Tensor],
    scheme: str,
    shape: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
) -> QuantizedTensor:
    packing = packing_of(parse(scheme), shape, order, any(map(is_float, buffers)))
    return QuantizedTensor(packing, packing.buffers_from(buffers), dtype)


_assemble = define_composite(
    "_assemble(Tensor[] buffers, str scheme, SymInt[] shape, int[] order, ScalarType dtype) "
    "-> Tensor",
    _assembled,
)
_level = define_composite("_level(Tensor(a) q, int index) -> Tensor(a)", level_of)
_zero_point = define_composite("_zero_point(Tensor(a) q) -> Tensor(a)", zero_point_of)
_global_scale = define_composite("_global_scale_of(Tensor(a) q) -> Tensor(a)", global_scale_of)
_codes = define_composite("_codes(Tensor(a) q) -> Tensor(a)", codes_of)
_dequantize = define_composite(
    "dequantize(Tensor q, ScalarType? dtype=None) -> Tensor", differentiable_values
)
