"""Turns a cubin into its assembly text, with NVIDIA's disassembler."""

import subprocess
import tempfile


def disassembled(cubin: bytes) -> str:
    # The package exists only on Linux.
    from cuda.pathfinder import find_nvidia_binary_utility

    program = find_nvidia_binary_utility("nvdisasm")
    if program is None:
        raise RuntimeError(
            "SASS needs nvdisasm: `pip install nvidia-cuda-nvdisasm`, or set CUDA_HOME to a CUDA "
            "toolkit"
        )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([program, "--print-code", file.name], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{program} could not read the kernel: {done.stderr.strip()}")
    return done.stdout
