"""Lets DistributedDataParallel send its gradients packed."""

import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist

from .._formats import SchemeLike, scheme as parse
from .._quant import RANDOM_BITS, Packing, ceil_div, checked_random_bits, packing_of, round_up
from .._quant.scheme_arguments import completed, rounding_text, scheme_text
from .._runtime import integer
from .._tensor import QuantizedTensor
from .._tensor.gradient_casts import gradient_overflow, packed_scheme, quantize_reporting

_ALIGNMENT = 16


def packed_hook(
    scheme: SchemeLike,
    *,
    rounding: str | None = None,
    seed: int = 0,
    random_bits: int = RANDOM_BITS,
) -> Callable[[dist.ProcessGroup | None, dist.GradBucket], torch.futures.Future[torch.Tensor]]:
    """Returns a hook that makes DistributedDataParallel send its gradients packed.

    Each rank averages one share of the gradients in float32. So a value is rounded twice however
    many ranks there are, and all ranks get the same bits.

    Args:
        scheme: how the gradients are packed. It applies to a flat run of many parameters'
            gradients, so short blocks suit it best.
        rounding, random_bits: as in `quantize`.
        seed: the seed of stochastic rounding. Every message gets random bits of its own.

    Example:
        Register it on a DistributedDataParallel model. The first argument there is the process
        group, or None for the default one.

        >>> hook = fb.distributed.packed_hook("e4m3:128", rounding="stochastic")
        >>> model.register_comm_hook(None, hook)  # doctest: +SKIP
    """
    name = "packed_hook: scheme"
    parsed = completed(parse(scheme_text(scheme, name) or scheme), name)
    rounding = rounding_text(rounding, "packed_hook: rounding")
    random_bits = checked_random_bits("packed_hook", random_bits, rounding == "stochastic")
    first_seed = integer(seed, "packed_hook: seed", -(2**63), 2**64 - 1)
    packing_of(parsed, (1,), (0,)).grids  # noqa: B018 (it refuses what needs more axes)
    calls, overflow = itertools.count(), gradient_overflow(parsed, None)

    def hook(
        group: dist.ProcessGroup | None, bucket: dist.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        flat, ranks, rank = bucket.buffer(), dist.get_world_size(group), dist.get_rank(group)
        length = ceil_div(flat.numel(), ranks)
        packing, key = (
            packing_of(packed_scheme(parsed), (length,), (0,)),
            (first_seed + (next(calls) << 32)) % 2**64,
        )

        def pack(x: torch.Tensor, message: torch.Tensor, turn: int) -> None:
            if len(x) < length:
                x = torch.nn.functional.pad(x, (0, length - len(x)))
            offset, out = (rank * (ranks + 1) + turn) * length, _in_message(message, packing)
            random = {"seed": key, "offset": offset, "random_bits": random_bits}
            # An overflow must stay visible to a loss scaler.
            quantize_reporting(x, parsed, overflow, out, rounding=rounding, **random)

        shares = [flat[turn * length : (turn + 1) * length] for turn in range(ranks)]
        sent = flat.new_zeros((ranks, sum(_sizes(packing))), dtype=torch.uint8)
        for turn, share in enumerate(shares):
            pack(share, sent[turn], turn)
        received = torch.empty_like(sent)
        # This waits, since collectives that start from callbacks could fall out of order.
        dist.all_to_all_single(received, sent, group=group)
        wide = torch.promote_types(flat.dtype, torch.float32)
        total = flat.new_zeros(length, dtype=wide)
        for message in received:
            total += _in_message(message, packing).dequantize(wide)
        pack(total / ranks, sent[0], ranks)

        def unpack(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
            done.value()  # This raises if the collective failed.
            # A scaled value stops at the end of the dtype that it is decoded to.
            dtype = wide if parsed.block is None else flat.dtype
            for share, message in zip(shares, received, strict=True):
                share.copy_(_in_message(message, packing).dequantize(dtype)[: len(share)])
            return flat

        gathering = dist.all_gather(list(received), sent[0], group=group, async_op=True)
        return gathering.get_future().then(unpack)

    return hook


def _sizes(packing: Packing) -> list[int]:
    """Returns the bytes that each buffer takes in a message."""
    return [round_up(kind.shape[0], _ALIGNMENT) for kind in packing.buffer_types.values()]


def _in_message(message: torch.Tensor, packing: Packing) -> QuantizedTensor:
    """Returns a packed tensor whose buffers are parts of `message`."""
    pairs = zip(message.split(_sizes(packing)), packing.buffer_types.values(), strict=True)
    buffers = packing.buffers_from(room[: kind.shape[0]] for room, kind in pairs)
    return QuantizedTensor(packing, buffers, torch.float32)
