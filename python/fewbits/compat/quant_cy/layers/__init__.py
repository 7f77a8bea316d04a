from . import QConv, QLinear, QSLinear, SLinear

__all__ = ["QConv", "QLinear", "QSLinear", "SLinear"]
