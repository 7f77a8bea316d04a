"""Checks a grouped product's offsets on the host.

Reading a GPU's offsets would wait for it, so cpp/gemm/cuda/check_offsets.cuh checks those there.
"""

import itertools

import torch


def checked_ends(offsets: torch.Tensor, rows: int, function: str) -> list[int]:
    ends = offsets.tolist()
    if any(earlier > later for earlier, later in itertools.pairwise([0, *ends, rows])):
        raise ValueError(
            f"{function}: offsets is {ends!r:.200}, but must rise from 0 to at most {rows}"
        )
    return ends
