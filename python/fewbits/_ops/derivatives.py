"""The derivatives of every product, which are products too.

With Z = alpha A B + beta C + bias, the result is activation(Z). Quantizing the input or the result,
and an accumulator's roundings, pass derivatives straight through.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch

from .._tensor import fake_quantize
from .call import IN_SCALES, OPERANDS, Call
from .problem import Shape
from .product import ACTIVATIONS, Like, Product

Multiply = Callable[[Product, Call], torch.Tensor]


def needed_for(product: Product, wanted: Collection[str]) -> set[str]:
    """Returns the fields of a call that the gradients of these fields are computed from."""
    if product.activation or {*IN_SCALES} & {*wanted}:
        return {*OPERANDS, *IN_SCALES, "offsets", "seed"}
    return {"offsets", *["b"] * ("a" in wanted), *["a", *IN_SCALES] * ("b" in wanted)}


class Derivatives(NamedTuple):
    """Takes the derivatives of one call. Only the fields that `needed_for` names need be there."""

    multiply: Multiply
    product: Product
    call: Call
    likes: Mapping[str, Like]  # It has one for each operand, and one for the result as "d".

    def gradients(self, gradient: torch.Tensor, wanted: Collection[str]) -> dict[str, torch.Tensor]:
        product, call, likes = self.product, self.call, self.likes
        gradient, found = self._through_activation(gradient), {}
        if "c" in wanted:
            found["c"] = _summed(gradient * call.beta if call.beta != 1 else gradient, likes["c"])
        if "bias" in wanted:
            spread = likes["bias"]._replace(shape=self._bias_shape())
            found["bias"] = _summed(gradient, spread).reshape(likes["bias"].shape)
        if (scales := [name for name in IN_SCALES if name in wanted]) or "a" in wanted:
            found["a"] = product.gradient_of("a", likes["a"], call.b, gradient, call)
        if scales:
            found |= self._scales_pull_back(scales)(found["a"])[0]
        if "b" in wanted:
            found["b"] = product.gradient_of(
                "b", likes["b"], _a_as_read(product, call), gradient, call
            )
        return found

    def tangent(self, tangents: Mapping[str, torch.Tensor]) -> torch.Tensor:
        call, result = self.call, self.likes["d"]
        wide = torch.promote_types(result.dtype, torch.float32)
        bare = self.product.bare(wide)
        linear = Call(call.a, call.b, offsets=call.offsets, shape=call.shape, alpha=call.alpha)
        total = torch.zeros(result.shape, dtype=wide, device=call.a.device)
        if "a" in tangents:
            total = total + self.multiply(bare, linear._replace(a=tangents["a"]))
        if of_scales := {name: tangents[name] for name in IN_SCALES if name in tangents}:
            # The transpose of a pull-back pushes forward, and forward mode cannot be nested.
            push = torch.func.vjp(self._scales_pull_back(of_scales), torch.zeros_like(call.a))[1]
            total = total + self.multiply(bare, linear._replace(a=push((of_scales,))[0]))
        if "b" in tangents:
            total = total + self.multiply(
                bare, linear._replace(a=_a_as_read(self.product, call), b=tangents["b"])
            )
        if "c" in tangents:
            total = total + call.beta * tangents["c"]
        if "bias" in tangents:
            total = total + tangents["bias"].reshape(self._bias_shape())
        return self._through_activation(total).to(result.dtype)

    def _through_activation(self, derivative: torch.Tensor) -> torch.Tensor:
        # An activation scales each element's derivative, whichever way that travels.
        product, likes = self.product, self.likes
        if any(like.dtype.is_complex for like in likes.values()):
            raise NotImplementedError(f"{product.function}: a complex product has no derivative")
        if self.call.offsets is not None and {"c", "bias"} & likes.keys():
            raise NotImplementedError(
                f"{product.function}: a grouped product with c or a bias has no derivative"
            )
        if product.activation is None:
            return derivative
        # Z is worked out again, so that the forward pass writes one tensor and keeps none.
        kept = {
            name: getattr(product, name)
            for name in ("in_scheme", "in_overflow", "accumulator", "kinds")
        }
        wide = product.bare(torch.promote_types(derivative.dtype, torch.float32), **kept)
        call = self.call._replace(out_scale=None, out_zero_point=None, out_global_scale=None)
        before = self.multiply(wide, call)
        _, pull_back = torch.func.vjp(ACTIVATIONS[product.activation], before)[:2]
        return pull_back(derivative.to(before.dtype))[0].to(derivative.dtype)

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
