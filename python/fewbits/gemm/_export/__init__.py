"""Writes a kernel as a C library, which CMake and nvcc build with no Python.

sizing     says which sizes the launcher takes, and what the call is at any of them
buffers    names its other parameters
launches   writes the statements that launch the kernels
tracing    finds the formulas of those, and the sizes for which they hold
files      writes the header, the sources and the CMake file
"""
