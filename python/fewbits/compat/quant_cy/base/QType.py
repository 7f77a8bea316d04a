from numbers import Integral

import torch

from .._blocks import NAMES, block_format

PLAIN_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class QType:
    """A format, given by its name. Blocks lie along the last axis, unless `dim` names another.

    Args:
        desc: "hif8"; a block type, such as "hifx4", "mxfp4", "e4m3k8b32" or "e0m4K7k1B8b2"; or one
            of "fp16", "bf16" and "fp32", which leave a tensor as it is.

    >>> fb.compat.quant_cy.QType("e2m1k8b32").dim(0)
    QType: e2m1k8b32   Dim: 0  ExpOffset: 2
    """

    def __init__(self, desc: str) -> None:
        if not isinstance(desc, str):
            raise TypeError(f"QType: desc must be a string, such as 'hif8', not {desc!r}")
        if desc != "hif8" and desc not in PLAIN_DTYPES and block_format(desc) is None:
            raise ValueError(
                f"QType: desc is {desc!r}, but must be hif8, {', '.join(PLAIN_DTYPES)}, {NAMES}"
            )
        self.desc, self.q_dim = desc, -1

    @property
    def exp_offset(self) -> int:
        """The offset of the shared exponents. It follows from the name, and cannot be set."""
        format = block_format(self.desc)
        return 0 if format is None else format.exponent_offset

    def dim_(self, dim: int) -> "QType":
        if not isinstance(dim, Integral) or isinstance(dim, bool):
            raise TypeError(f"QType: dim must be an integer, not {dim!r}")
        self.q_dim = int(dim)
        return self

    def dim(self, dim: int) -> "QType":
        return self.copy().dim_(dim)

    def copy(self) -> "QType":
        return QType(self.desc).dim_(self.q_dim)

    def __repr__(self) -> str:
        return f"QType: {self.desc}   Dim: {self.q_dim}  ExpOffset: {self.exp_offset}"


def as_qtype(Q: QType | str) -> QType:
    """Returns a new QType, so that a later `dim_` on either leaves the other as it is."""
    if not isinstance(Q, QType | str):
        raise TypeError(f"a format must be a QType or a string, such as 'hif8', not {Q!r}")
    return QType(Q) if isinstance(Q, str) else Q.copy()
