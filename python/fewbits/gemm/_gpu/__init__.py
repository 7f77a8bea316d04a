"""Chooses, configures and writes the GPU's GEMM kernels. Only running and tuning need a GPU.

The kernels are templates in cpp/gemm/cuda/. Each module here imports only those above it:

    constants        declares every constant of a kernel's `Config`
    shared_memory    declares every kernel's layout in shared memory
    source           writes both, with the problem's formats, as the text that NVRTC compiles
    family           says what a family of kernels must answer, and what a launch is
    staging          has the kernels that rewrite an operand before a product
    general, direct, accumulate    are the families that use no tensor cores
    tensor_cores/    has the main loops, and the ways to read operands that they combine with
    choice           lists the families, and picks one and its configuration for a problem
    running, tuning  launch that choice, and time its rivals
"""
