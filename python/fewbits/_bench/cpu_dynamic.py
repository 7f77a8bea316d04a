"""Times eager encoders in dynamic int8, beside torch's `quantize_dynamic`.

The models have their public shapes and random weights, and need transformers.
"""

import copy
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._runtime.timing import Side
from ..nn import convert
from .harness import Result, compare

DEVICES = ("cpu",)
EVERY_LENGTH = (16, 64, 256)
_FLAN_T5_SMALL = {"d_model": 512, "d_ff": 1024, "num_heads": 6, "num_layers": 8}


def run(device: str) -> Iterator[Result]:
    if not importlib.util.find_spec("transformers"):
        return
    import transformers

    t5 = transformers.T5Config.from_dict(_FLAN_T5_SMALL | {"feed_forward_proj": "gated-gelu"})
    yield from rows("DistilBERT", transformers.DistilBertModel(transformers.DistilBertConfig()))
    yield from rows("flan-t5-small", transformers.T5Model(t5))


def rows(name: str, model: Any) -> Iterator[Result]:
    ours = copy.deepcopy(model.eval())
    convert(ours, "int8:row", "int8:row")
    with warnings.catch_warnings():
        # torch has deprecated it.
        warnings.simplefilter("ignore")
        theirs = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    for length in EVERY_LENGTH:
        yield _row(f"{name}, {length} tokens", model, ours, theirs, length)


def _row(work: str, model: Any, ours: Any, theirs: Any, length: int) -> Result:
    tokens = torch.randint(model.config.vocab_size, (1, length))
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}

    def output(each: Any) -> Any:
        return each(tokens, **more).last_hidden_state

    return compare(
        work,
        Side("fewbits", lambda _: output(ours)),
        [Side("quantize_dynamic", lambda _: output(theirs))],
        device="cpu",
        check=lambda: bool((output(ours) - output(model)).norm() < 0.1 * output(model).norm()),
    )
