"""The derivatives of every product, which are products too.

With Y = alpha A B + beta C + bias for each weight, the results are expression(Y, inputs).
Quantizing the input or a result, and an accumulator's roundings, pass derivatives straight through.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._tensor import fake_quantize
from .call import IN_SCALES, OUT_SCALES, Call, leaf_of, role_of
from .epilogues import as_argument, evaluated
from .problem import Shape
from .product import Like, Product

Multiply = Callable[[Product, Call], Any]
_LINEAR_FIELDS = ("a", "b", "c", "bias", "alpha", *IN_SCALES)


def is_needed(product: Product, wanted: Collection[str], name: str) -> bool:
    """Says whether the gradients of these leaves of a call need the leaf of that name."""
    if product.activation or product.epilogue or {*IN_SCALES, "alpha"} & {*wanted}:
        return name not in OUT_SCALES
    of_weights = {"a", *IN_SCALES} if "b" in map(role_of, wanted) else set()
    return role_of(name) in {"offsets", "alpha", *["b"] * ("a" in wanted), *of_weights}


class Derivatives(NamedTuple):
    """Takes the derivatives of one call. Only the leaves that `is_needed` names need be there."""

    multiply: Multiply
    product: Product
    call: Call
    likes: Mapping[str, Like]  # It has one for each tensor of the call.
    results: Sequence[Like]

    def gradients(
        self, of_results: Sequence[torch.Tensor | None], wanted: Collection[str]
    ) -> dict[str, torch.Tensor]:
        self._check()
        of_products, found = of_results, {}
        if self.product.activation or self.product.epilogue:
            inputs = [name for name in wanted if name.startswith("inputs.")]
            narrow = next(each.dtype for each in of_results if each is not None)
            befores, pull_back = self._linearised(inputs, narrow)
            of_products, found = pull_back(self._padded(of_results, befores[0]))
            of_products = [each.to(narrow) for each in of_products]
            found = {name: x.to(self.likes[name].dtype) for name, x in found.items()}
        for index, gradient in enumerate(of_products):
            own = [name for name in _LINEAR_FIELDS if leaf_of(index, name) in wanted]
            more = {} if gradient is None else self._member(index).gradients(gradient, own)
            for name, x in more.items():
                leaf = leaf_of(index, name)
                found[leaf] = found[leaf] + x if leaf in found else x
        return found

    def tangents(self, given: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        self._check()
        wide = torch.promote_types(self.results[0].dtype, torch.float32)
        totals = []
        for index in range(1 + len(self.call.more_b)):
            own = {
                x: given[leaf_of(index, x)] for x in _LINEAR_FIELDS if leaf_of(index, x) in given
            }
            shape = self.results[0 if self.product.epilogue else index].shape
            totals.append(self._member(index).tangent(own, Like(shape, wide)))
        if self.product.activation or self.product.epilogue:
            inputs = {name: x.to(wide) for name, x in given.items() if name.startswith("inputs.")}
            _, pull_back = self._linearised(inputs, wide)
            # The transpose of a pull-back pushes forward, and forward mode cannot be nested.
            zeros = tuple(totals[0].new_zeros(each.shape) for each in self.results)
            (pushed,) = torch.func.vjp(pull_back, zeros)[1]((totals, inputs))
            totals = [self._within_groups(each) for each in pushed]
        return [x.to(like.dtype) for x, like in zip(totals, self.results, strict=True)]

    def _check(self) -> None:
        function = self.product.function
        if any(like.dtype.is_complex for like in (*self.likes.values(), *self.results)):
            raise NotImplementedError(f"{function}: a complex product has no derivative")
        names = {role_of(name) for name in self.likes if not name.startswith("inputs.")}
        if self.call.groups_rows(len(self.results[0].shape)) and {"c", "bias"} & names:
            raise NotImplementedError(
                f"{function}: a grouped product with c or a bias has no derivative"
            )

    def _member(self, index: int) -> "_Linear":
        names = {name: leaf_of(index, name) for name in _LINEAR_FIELDS}
        likes = {name: self.likes[leaf] for name, leaf in names.items() if leaf in self.likes}
        call = self.call.members()[index]._replace(inputs=()).changed(dict.fromkeys(OUT_SCALES))
        return _Linear(self.multiply, self.product, call, likes)

    def _linearised(
        self, inputs: Collection[str], dtype: torch.dtype
    ) -> tuple[list[torch.Tensor], Callable[..., Any]]:
        """Returns each Y, and the function that takes the results' gradients to theirs and to
        those of these inputs. Y is worked out again, so that the forward pass keeps nothing."""
        wide = torch.promote_types(dtype, torch.float32)
        befores = [self._member(i).again(wide) for i in range(1 + len(self.call.more_b))]
        given = {f"inputs.{i}": as_argument(x, befores[0]) for i, x in enumerate(self.call.inputs)}
        expression = self.product.expression(self.call)
        assert expression is not None

        def results(ys: list[torch.Tensor], varying: dict[str, torch.Tensor]) -> Any:
            if self.product.epilogue:
                return evaluated(expression.text, [*ys, *(given | varying).values()])
            return tuple(evaluated(expression.text, [y])[0] for y in ys)

        return befores, torch.func.vjp(results, befores, {name: given[name] for name in inputs})[1]

    def _padded(
        self, gradients: Sequence[torch.Tensor | None], like: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        return tuple(
            like.new_zeros(own.shape) if x is None else self._within_groups(x.to(like.dtype))
            for x, own in zip(gradients, self.results, strict=True)
        )

    def _within_groups(self, x: torch.Tensor) -> torch.Tensor:
        """Clears the rows after the last group, which no expression has touched."""
        if self.call.offsets is None or not self.call.groups_rows(x.dim()):
            return x
        return x.where(torch.arange(len(x), device=x.device)[:, None] < self.call.offsets[-1], 0)


class _Linear(NamedTuple):
    """Takes the derivatives of one weight's Y."""

    multiply: Multiply
    product: Product
    call: Call
    likes: Mapping[str, Like]

    def again(self, dtype: torch.dtype, **changes: Any) -> torch.Tensor:
        kept = ("in_scheme", "in_overflow", "accumulator", "kinds")
        wide = self.product.bare(dtype, **{name: getattr(self.product, name) for name in kept})
        return self.multiply(wide, self.call._replace(**changes))

    def gradients(self, gradient: torch.Tensor, wanted: Collection[str]) -> dict[str, torch.Tensor]:
        product, call, likes, found = self.product, self.call, self.likes, {}
        if "c" in wanted:
            found["c"] = _summed(gradient * call.beta if call.beta != 1 else gradient, likes["c"])
        if "bias" in wanted:
            spread = likes["bias"]._replace(shape=self._bias_shape())
            found["bias"] = _summed(gradient, spread).reshape(likes["bias"].shape)
        if "alpha" in wanted:
            sums = self._sums(torch.promote_types(gradient.dtype, torch.float32))
            found["alpha"] = _summed(gradient * sums, likes["alpha"])
        if (scales := [name for name in IN_SCALES if name in wanted]) or "a" in wanted:
            found["a"] = product.gradient_of("a", likes["a"], call.b, gradient, call)
        if scales:
            found |= self._scales_pull_back(scales)(found["a"])[0]
        if "b" in wanted:
            found["b"] = product.gradient_of(
                "b", likes["b"], _a_as_read(product, call), gradient, call
            )
        return found

    def tangent(self, tangents: Mapping[str, torch.Tensor], result: Like) -> torch.Tensor:
        call, bare = self.call, self.product.bare(result.dtype)
        linear = Call(call.a, call.b, offsets=call.offsets, shape=call.shape, alpha=call.alpha)
        total = torch.zeros(result.shape, dtype=result.dtype, device=call.a.device)
        if "a" in tangents:
            total = total + self.multiply(bare, linear._replace(a=tangents["a"]))
        if of_scales := {name: tangents[name] for name in IN_SCALES if name in tangents}:
            push = torch.func.vjp(self._scales_pull_back(of_scales), torch.zeros_like(call.a))[1]
            total = total + self.multiply(bare, linear._replace(a=push((of_scales,))[0]))
        if "b" in tangents:
            total = total + self.multiply(
                bare, linear._replace(a=_a_as_read(self.product, call), b=tangents["b"])
            )
        if "alpha" in tangents:
            total = total + tangents["alpha"] * self._sums(result.dtype)
        if "c" in tangents:
            total = total + call.beta * tangents["c"]
        if "bias" in tangents:
            total = total + tangents["bias"].reshape(self._bias_shape())
        return total

    def _sums(self, dtype: torch.dtype) -> torch.Tensor:
        return self.again(dtype, c=None, bias=None, alpha=1)

    def _bias_shape(self) -> Shape:
        return self.product.bias_shape(*(self.likes[name].shape for name in ("bias", "a", "b")))

    def _scales_pull_back(
        self, names: Collection[str]
    ) -> Callable[[torch.Tensor], tuple[dict[str, torch.Tensor]]]:
        """Returns the function that takes the rounded A's gradient to those of these scales."""
        given = {name: getattr(self.call, name) for name in names}
        return torch.func.vjp(lambda x: _a_as_read(self.product, self.call.changed(x)), given)[1]


def _a_as_read(product: Product, call: Call) -> torch.Tensor:
    """Returns A with the values that the kernel multiplied."""
    if product.in_scheme is None:
        return call.a
    return fake_quantize(
        call.a,
        product.in_scheme,
        scale=call.in_scale,
        zero_point=call.in_zero_point,
        global_scale=call.in_global_scale,
        overflow=product.in_overflow,
    )


def _summed(gradient: torch.Tensor, like: Like) -> torch.Tensor:
    """Adds a gradient up over the axes that an addend was broadcast along."""
    shape = (1,) * (gradient.dim() - len(like.shape)) + tuple(like.shape)
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    wide = torch.promote_types(gradient.dtype, torch.float32)
    sums = gradient.sum(axes, keepdim=True, dtype=wide) if axes else gradient
    return sums.reshape(like.shape).to(like.dtype)
