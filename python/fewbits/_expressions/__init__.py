"""Traces a user's torch function, and turns it into a program for the CPU and source for NVRTC."""

from .definitions import DEFINITIONS
from .expression import Expression, Function, argument_count, text_of
from .graph import Graph, Ref, Step, graph_of
from .lowering import BITWISE, check_types, lowered
from .program import Op, Program, is_relu
from .reductions import ALONG_ROWS
from .replay import replay, run_step
from .source import source_of
from .tracing import traced
