"""Traces a user's torch function, and turns it into a program for the CPU and source for NVRTC."""

from .expression import Expression, Function, text_of
from .graph import graph_of
from .lowering import lowered
from .program import Op, Program, is_relu
from .reductions import ALONG_ROWS
from .replay import replay
from .source import source_of
from .tracing import traced
