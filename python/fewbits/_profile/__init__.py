"""Checks and times the kernels of a workload, and places them under the device's roofline."""
