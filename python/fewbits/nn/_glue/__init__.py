"""Teaches transformers about converted models. Nothing else in fewbits imports this package."""
