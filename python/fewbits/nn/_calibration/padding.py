"""Keeps a batch's padding out of what calibration learns."""

import re
from collections.abc import Mapping

import torch
from torch import nn

# These are 1 where there is a token, as in transformers.
_KEEPING = ("attention_mask", "decoder_attention_mask", "encoder_attention_mask")
# These are True, or minus infinity, where there is none, as in torch's own layers.
_DROPPING = (
    *("key_padding_mask", "src_key_padding_mask"),
    *("tgt_key_padding_mask", "memory_key_padding_mask"),
)
_OF_TARGETS = ("decoder_attention_mask", "tgt_key_padding_mask")
# These layers multiply the source: the encoder's, and the keys and values of cross-attention.
_READS_SOURCE = re.compile(
    r"(^|\.)encoder\.|(encoder_attn|encdecattention|cross_?att\w*)\.(self\.)?(k|v|key|value|c_attn)(_proj)?$",
    re.IGNORECASE,
)


def is_sequence_to_sequence(model: nn.Module) -> bool:
    return any({"encoder", "decoder"} <= module._modules.keys() for module in model.modules())


class Padding:
    """The padded places of one batch, from the masks among the model's arguments."""

    def __init__(
        self, arguments: Mapping[str, object], is_batch_first: bool, is_encoder_decoder: bool
    ) -> None:
        self._masks = [
            (name in _OF_TARGETS, mask == 0 if name in _KEEPING else mask != 0)
            for name, mask in arguments.items()
            if name in (*_KEEPING, *_DROPPING)
            and isinstance(mask, torch.Tensor)
            and mask.dim() == 2
        ]
        self._is_batch_first, self._is_encoder_decoder = is_batch_first, is_encoder_decoder

    def zeroed(self, layer: str, x: torch.Tensor, is_convolved: bool) -> torch.Tensor:
        """Returns a layer's input with zeros in the padded places, if its shape shows them.

        Zeros add nothing to a range, which always includes zero, or to a sum of products.
        """
        for is_of_targets, mask in self._masks:
            # A source and a target may have one length.
            if self._is_encoder_decoder and is_of_targets == bool(_READS_SOURCE.search(layer)):
                continue
            if (padded := self._broadcastable(mask, x, is_convolved)) is not None:
                x = x.masked_fill(padded.to(x.device), 0)
        return x

    def _broadcastable(
        self, mask: torch.Tensor, x: torch.Tensor, is_convolved: bool
    ) -> torch.Tensor | None:
        """Returns the mask in a shape that broadcasts over `x`, or None if it does not fit."""
        if is_convolved:
            fits = x.dim() == 3 and (x.shape[0], x.shape[2]) == mask.shape
            return mask[:, None] if fits else None
        orders = (mask, mask.t()) if self._is_batch_first else (mask.t(), mask)
        if x.dim() == 2:
            return orders[0].reshape(-1, 1) if len(x) == mask.numel() else None
        fitting = next((each for each in orders if x.shape[:2] == each.shape), None)
        return None if fitting is None else fitting.reshape(*fitting.shape, *[1] * (x.dim() - 2))
