"""Whole models of transformers that were pickled with format version 1 name these two classes."""

from .._glue.transformers_plugin import Config, Quantizer

__all__ = ["Config", "Quantizer"]
