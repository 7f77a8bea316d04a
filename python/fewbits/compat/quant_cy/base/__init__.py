from . import QTensor, QType

__all__ = ["QTensor", "QType"]
