"""Seeded models of transformers, small enough to build in a few milliseconds."""

import copy

import torch
import transformers

import fewbits as fb

VOCABULARY = 96
TOKENS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
_SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.1},
}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": _EXPERTS,
    "gpt_oss": {**_EXPERTS, "head_dim": 32},
}


def tiny(name, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **(_SIZES | _OPTIONS.get(name, {}) | options))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


def decoded(model):
    """A copy in plain floats, for torch's own kernels to run."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for name, value in module._parameters.items():
            if isinstance(value, fb.QuantizedTensor):
                module._parameters[name] = torch.nn.Parameter(value.dequantize().contiguous())
    return twin


def schemes_of(tensors):
    return {k: str(v.scheme) for k, v in tensors.items() if isinstance(v, fb.QuantizedTensor)}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
