import copy
import re

import torch

PLAIN_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class QType:
    """A format, given by its name.

    Args:
        desc: "hif8", or one of "fp16", "bf16" and "fp32", which leave a tensor as it is.

    >>> fb.compat.quant_cy.QType("hif8").desc
    'hif8'
    """

    def __init__(self, desc: str) -> None:
        if desc != "hif8" and desc not in PLAIN_DTYPES:
            raise _refusal(str(desc))
        self.desc, self.q_dim, self.exp_offset = desc, -1, 0

    def dim_(self, dim: int) -> "QType":
        self.q_dim = dim
        return self

    def dim(self, dim: int) -> "QType":
        return self.copy().dim_(dim)

    def copy(self) -> "QType":
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"QType: {self.desc}   Dim: {self.q_dim}  ExpOffset: {self.exp_offset}"


def _refusal(desc: str) -> Exception:
    if found := re.fullmatch(r"e(\d+)m(\d+)[kK]\w*?[bB](\d+)\w*", desc):
        exp, man, block = found.groups()
        element = f"e{exp}m{man}" if int(exp) else f"int{int(man) + 1}"
        nearest = f"{element}:{block}:e8m0"
    elif found := re.fullmatch(r"hifx([2-5])", desc):
        nearest = "nvfp4" if found[1] == "4" else f"int{found[1]}:16:e4m3:global"
    else:
        return ValueError(f"QType: desc is {desc!r}, but must be hif8, {', '.join(PLAIN_DTYPES)}")
    return NotImplementedError(
        f"QType: {desc!r} has scale rules of its own. The nearest scheme is "
        f"fewbits.fake_quantize(x, {nearest!r}), whose bits differ"
    )
