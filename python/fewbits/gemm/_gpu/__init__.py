"""Chooses, configures and writes the GPU's GEMM kernels. None of it needs a GPU, but for tuning."""
