"""Chooses, configures and writes the GPU's GEMM kernels. None of this needs a GPU.

The kernels are templates in cpp/gemm/cuda/. Each module here imports only those above it:

    sizes            has the integers that remember their formulas, for an exported launcher
    constants        declares every constant of a kernel's `Config`
    shared_memory    declares every kernel's layout in shared memory
    source           writes both, with the problem's formats, as a launch for NVRTC to compile
    reader           says how a thread reads an operand of any format and layout
    staging          has the kernel that rewrites an operand before a product
    pieces           cuts a product, so that its staged operands fit in the scratch memory
    family           says what a family of kernels must answer
    scalar, gemv     have the families that use no tensor cores
    tensor_cores/    has the main loops, and the ways to read operands that they combine with
    choice           lists the families, and picks one and its configuration for a problem
    keywords         checks a plan's choices, and writes a kernel's own as keywords or as JSON
    ranges           divides M into ranges, each of which is planned once
    records          keeps what tuning chose, and prefers that to the cost model's choice
"""
