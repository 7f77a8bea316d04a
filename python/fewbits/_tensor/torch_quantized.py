"""Takes one of torch's own quantized tensors apart."""

import torch

from .._formats import Scheme, SchemeLike, changed, scheme as parse

_ELEMENTS = {torch.qint8: "int8", torch.quint8: "uint8"}
Numbers = torch.Tensor | float


def parts_of(
    x: torch.Tensor, wanted: SchemeLike | None
) -> tuple[torch.Tensor, Scheme, Numbers, Numbers | None]:
    """Returns its codes, scheme, scales and zero points. Zero points that are all 0 are left out.

    A `wanted` scheme must be that one, though it may have zero points all the same.
    """
    if x.dtype not in _ELEMENTS:
        raise TypeError(f"from_codes: codes is {x.dtype}; it must be torch.qint8 or torch.quint8")
    scale: Numbers
    zero: Numbers
    if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        block, scale, zero = "tensor", x.q_scale(), x.q_zero_point()
    else:
        block = f"axis{x.q_per_channel_axis()}"
        scale, zero = x.q_per_channel_scales().float(), x.q_per_channel_zero_points()
    scheme = parse(f"{_ELEMENTS[x.dtype]}:{block}")
    named = scheme if wanted is None else parse(wanted)
    own = changed(scheme, zero_point=bool(torch.as_tensor(zero).any()))
    if changed(named, zero_point=False) not in (scheme, parse(_ELEMENTS[x.dtype])):
        scales = "one scale" if block == "tensor" else f"scales along axis {block[4:]}"
        raise ValueError(
            f"from_codes: scheme is {named}, but codes is a {x.dtype} tensor with {scales}, which "
            f"makes it {own}: leave scheme out, and then call fewbits.quantize on the result to "
            "convert it"
        )
    has_zero = named.zero_point or own.zero_point
    return x.int_repr(), changed(own, zero_point=has_zero), scale, zero if has_zero else None
