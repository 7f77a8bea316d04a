"""The host's check of a grouped product's offsets. To read a GPU's would wait for it, so
cpp/gemm/cuda/check_offsets.cuh checks those on the device."""

import itertools

import torch


def checked_ends(offsets: torch.Tensor, rows: int, function: str) -> list[int]:
    ends = offsets.tolist()
    if any(earlier > later for earlier, later in itertools.pairwise([0, *ends, rows])):
        raise ValueError(
            f"{function}: offsets is {ends!r:.200}, but must rise from 0 to at most {rows}"
        )
    return ends
