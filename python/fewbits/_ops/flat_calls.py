"""Puts a call together again from the arguments of the operator `fewbits::_product`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._formats import from_text
from .._tensor import assembled, packings_of
from .call import Call
from .product import Product

_TUPLES = slice(Call._fields.index("inputs"), None)
_SHAPE, _ALPHA, _BETA = map(Call._fields.index, ("shape", "alpha", "beta"))


class _Site:
    """Holds what all the calls from one place in a graph share. A compiled model has many."""

    def __init__(self, text: str, forms_text: str, sizes: Sequence[int]) -> None:
        self.product: Product = from_text(text)
        forms = from_text(forms_text)
        self._blank = Call.of_leaves(dict.fromkeys(form.name for form in forms))
        self._has_tuples = bool(self._blank.inputs or self._blank.more_b)
        self._leaves = []
        for form, packing in zip(forms, packings_of(forms, sizes), strict=True):
            field, _, entry = form.name.partition(".")
            place = Call._fields.index(field), int(entry) if entry else None
            self._leaves.append((*place, form, packing))

    def call(
        self,
        tensors: Sequence[torch.Tensor],
        shape: Sequence[int] | None,
        alpha: complex,
        beta: complex,
    ) -> Call:
        fields: list[Any] = list(self._blank)
        fields[_SHAPE], fields[_ALPHA], fields[_BETA] = tuple(shape) if shape else None, alpha, beta
        if self._has_tuples:
            fields[_TUPLES] = map(list, fields[_TUPLES])
        rest = iter(tensors)
        for field, entry, form, packing in self._leaves:
            x = next(rest) if packing is None else assembled(form, packing, rest)
            if entry is None:
                fields[field] = x
            else:
                fields[field][entry] = x
        if self._has_tuples:
            fields[_TUPLES] = map(tuple, fields[_TUPLES])
        return tuple.__new__(Call, fields)


_known_site = functools.lru_cache(maxsize=4096)(_Site)


def unflattened(
    text: str,
    forms: str,
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int] | None,
    shape: Sequence[int] | None,
    alpha: complex,
    beta: complex,
) -> tuple[Product, Call]:
    try:
        site = _known_site(text, forms, tuple(sizes or ()))
    except TypeError:
        # The symbolic sizes of torch.compile have no hash.
        site = _Site(text, forms, sizes or ())
    return site.product, site.call(tensors, shape, alpha, beta)
