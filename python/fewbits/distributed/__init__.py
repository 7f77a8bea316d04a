"""Sends packed weights and gradients between the devices of a torch.distributed run."""

from ._fsdp import gather_packed
from ._hook import packed_hook

__all__ = ["gather_packed", "packed_hook"]
