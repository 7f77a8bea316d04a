"""Describes a node of the operator `fewbits::_product` by its named operands."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._formats import Scheme, from_text, scheme as parse, to_text
from ..._ops import IN_SCALES, Call, Product, Quantization, role_of
from ..._quant import Packing, eager, packing_of
from ..._tensor import Form, packings_of
from ...conv._convolution import Convolution
from ...gemm._matmul import Matmul
from .nodes import FLOATS, layer_of, unrestored, value

OPERATOR = torch.ops.fewbits._product.default


class Packed(NamedTuple):
    """A quantized operand. Each size is a number, or the node that computes it."""

    form: Form
    buffers: tuple[Node, ...]
    sizes: tuple[int | Node, ...]

    @property
    def packing(self) -> Packing:
        assert self.form.scheme is not None
        shape = [value(size) for size in self.sizes]
        scheme = parse(self.form.scheme)
        return packing_of(scheme, shape, self.form.order, self.form.float_zero_points)


Operand = Node | Packed


def shape_of(x: Operand) -> tuple[Any, ...]:
    return tuple(map(value, x.sizes)) if isinstance(x, Packed) else tuple(value(x).shape)


def scheme_of(x: Operand) -> Scheme | None:
    return x.packing.scheme if isinstance(x, Packed) else None


@dataclasses.dataclass
class Notes:
    """Holds what the report says of one product."""

    layers: list[str]
    fused: list[str] = dataclasses.field(default_factory=list)
    # These say why no more was fused: one for its input, and one for its result.
    before: str = ""
    after: str = ""


@dataclasses.dataclass(frozen=True)
class ProductNode:
    """The operands have the names of a call's leaves, such as "a" and "inputs.0"."""

    node: Node
    product: Product
    operands: Mapping[str, Operand]

    @staticmethod
    def of(node: Node) -> "ProductNode":
        arguments: Any = node.args
        text, forms_text, tensors, sizes = arguments[:4]
        forms, rest, own = from_text(forms_text), iter(tensors), iter(sizes or ())
        packings = packings_of(forms, [value(size) for size in sizes or ()])
        operands: dict[str, Operand] = {}
        for form, packing in zip(forms, packings, strict=True):
            if packing is None:
                operands[form.name] = next(rest)
            else:
                buffers = tuple(next(rest) for _ in packing.buffer_types)
                operands[form.name] = Packed(form, buffers, tuple(next(own) for _ in form.order))
        return ProductNode(node, from_text(text), operands)

    def changed(self, operands: Mapping[str, Operand | None] = {}, **fields: Any) -> "ProductNode":
        """Returns a description that is not in the graph yet. None removes an operand."""
        kept = {name: x for name, x in {**self.operands, **operands}.items() if x is not None}
        return ProductNode(self.node, self.product.configured(**fields), kept)

    def arguments(self) -> tuple[Any, ...]:
        forms, tensors, sizes = [], list[Node](), list[int | Node]()
        for name, x in sorted(self.operands.items()):
            forms.append(x.form._replace(name=name) if isinstance(x, Packed) else Form(name))
            tensors += x.buffers if isinstance(x, Packed) else [x]
            sizes += x.sizes if isinstance(x, Packed) else []
        text = self.product.text
        return text, to_text(tuple(forms)), tensors, sizes or None, *self.node.args[4:]

    @property
    def notes(self) -> Notes:
        return self.node.meta.setdefault("fewbits", Notes([layer_of(self.node)]))

    @property
    def outputs(self) -> dict[int, Node]:
        """Gives the nodes of those outputs that are read."""
        readers = [x for x in self.node.users if x.target is operator.getitem]
        return {int(x.args[1]): x for x in readers}  # type: ignore[arg-type]

    @property
    def result(self) -> Node | None:
        """Gives its result, if it has only one and that holds floats."""
        is_single = len(value(self.node)) == 1 and not self.product.quantizes
        return self.outputs.get(0) if is_single else None

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.product, Convolution)

    @property
    def is_layer(self) -> bool:
        """Says whether it takes rows or samples through a weight, as the rewrites assume."""
        product, operands = self.product, self.operands
        ranks = len(shape_of(operands["a"])), len(shape_of(operands["b"]))
        if isinstance(product, Convolution):
            has_shapes = product.operator != "wgrad" and ranks[0] == ranks[1]
        else:
            has_shapes = isinstance(product, Matmul) and ranks[0] >= 2 == ranks[1]
        return (
            has_shapes
            and not (product.kinds or product.accumulator or product.list_length)
            and not {"offsets", "alpha"} & {*operands}
            and product.out_dtype in FLOATS
            and eager.has_kernels(value(self.node)[0])
        )

    @property
    def is_bare(self) -> bool:
        """Says whether it is a layer with one weight, which stores its sums and its bias."""
        product = self.product
        has_steps = product.epilogue or product.activation or "c" in self.operands
        return self.is_layer and self.result is not None and not has_steps

    def entries(self, field: str) -> list[Operand]:
        """Returns one of the call's tuples that has no gaps."""
        count = sum(name.startswith(f"{field}.") for name in self.operands)
        return [self.operands[f"{field}.{index}"] for index in range(count)]

    @property
    def argument_count(self) -> int:
        """Counts the products and the inputs that its epilogue gets."""
        return 1 + len(self.entries("more_b")) + len(self.entries("inputs"))

    @property
    def activations(self) -> dict[str, Operand]:
        """Gives its input, its residual and its epilogue's inputs."""
        return {name: x for name, x in self.operands.items() if role_of(name) in ("a", "c")}

    @property
    def input_key(self) -> tuple[object, ...]:
        """Is equal for two products that quantize the same tensor in the same way."""
        a, product = self.operands["a"], self.product
        scales = [self.operands.get(name) for name in IN_SCALES]
        source = unrestored(a) if isinstance(a, Node) else a
        return source, product.in_scheme, product.in_overflow, *scales

    def quantization(self, x: torch.Tensor, scheme: str, overflow: str | None) -> Quantization:
        """Describes the quantizing of x under the scales that this product's input has."""
        given = {name: value(self.operands.get(name)) for name in IN_SCALES}
        call = Call(x, x, **given)
        return Quantization.of(x, scheme, overflow, self.product.function, "in_", call)

    @property
    def input_quantization(self) -> Quantization:
        assert self.product.in_scheme is not None
        x = value(self.operands["a"])
        return self.quantization(x, self.product.in_scheme, self.product.in_overflow)

    def reading(self, a: Packed) -> "ProductNode":
        """Returns the product that gets its input quantized already."""
        operands = {"a": a, **dict.fromkeys(IN_SCALES)}
        return self.changed(operands, in_scheme=None, in_overflow=None)


def readers_of(layer: ProductNode, y: Node) -> list[ProductNode]:
    """Returns the layers of the same kind and rank that read y as an activation, and only so."""
    found = [ProductNode.of(node) for node in sorted(y.users) if node.target is OPERATOR]
    return [
        each
        for each in found
        if each.is_layer
        and not each.product.quantizes
        and each.is_convolution == layer.is_convolution
        and value(each.node)[0].dim() == value(y).dim()
        and all(name in each.activations for name, x in each.operands.items() if x is y)
    ]
