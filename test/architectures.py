"""Tiny, seeded models of many architectures, each with an input."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn


class Case(NamedTuple):
    build: object
    inputs: dict


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.down = nn.Conv2d(16, 32, 3, stride=2, padding=1, padding_mode="reflect")
        self.time, self.norm = nn.Linear(16, 32), nn.GroupNorm(4, 32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.up, self.out = nn.ConvTranspose2d(32, 16, 2, stride=2), nn.Conv2d(32, 3, 1)

    def forward(self, image, time):
        skip = F.silu(self.stem(image))
        x = self.norm(self.down(skip) + self.time(time)[:, :, None, None])
        tokens = x.view(len(x), 32, -1).mT
        x = x + self.attention(tokens, tokens, tokens)[0].mT.reshape(x.shape)
        return self.out(torch.cat([self.up(x), skip], 1)).view(len(x), -1)


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


_TOKENS = torch.randint(3, 90, (2, 8), generator=torch.Generator().manual_seed(1))
_TEXT = {"input_ids": _TOKENS}
_PAIR = {"input_ids": _TOKENS, "decoder_input_ids": _TOKENS[:, :5]}
_IMAGE = {"pixel_values": _random(2, 3, 8, 8)}
_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENCODER = {**_LAYER, "intermediate_size": 48, "initializer_range": 0.2}
_SPECIAL = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_ENCODER, **_SPECIAL, "num_key_value_heads": 1}
_VISION = {**_ENCODER, "image_size": 8, "patch_size": 4}
_SEQUENCES = {
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.2, **_SPECIAL},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1},
    # The Dynamo of torch 2.11 cannot read how a model with an encoder makes its cache.
    **{"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "use_cache": False},
}
_STAGES = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}


def _of_transformers(name, inputs, **config):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**config))

    return Case(build, inputs)


def _t5_with_its_own_head():
    """flan-t5 is like this: its config ties the head, and its checkpoint does not."""
    model = ARCHITECTURES["t5"].build()
    model.lm_head.weight = nn.Parameter(torch.randn(96, 32))
    return model


ARCHITECTURES = {
    "llama": _of_transformers("LlamaForCausalLM", _TEXT, **_DECODER),
    "gpt2": _of_transformers("GPT2LMHeadModel", _TEXT, **_LAYER, **_SPECIAL, n_positions=16),
    "gemma": _of_transformers("Gemma2ForCausalLM", _TEXT, **_DECODER, head_dim=16),
    "falcon": _of_transformers("FalconForCausalLM", _TEXT, **_LAYER, **_SPECIAL),
    "mamba": _of_transformers(
        "MambaForCausalLM",
        _TEXT,
        **{"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4, "time_step_rank": 16},
        **{"initializer_range": 0.3, "use_cache": False, **_SPECIAL},
    ),
    "mixtral": _of_transformers(
        "MixtralForCausalLM", _TEXT, **_DECODER, num_local_experts=3, num_experts_per_tok=2
    ),
    "bert": _of_transformers(
        "BertForMaskedLM", _TEXT, **_ENCODER, vocab_size=96, max_position_embeddings=16
    ),
    "t5": _of_transformers(
        "T5ForConditionalGeneration",
        _PAIR,
        **{"vocab_size": 96, "d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 1},
        **{"num_heads": 2, "feed_forward_proj": "gated-gelu", "use_cache": False},
    ),
    "flan-t5": Case(_t5_with_its_own_head, _PAIR),
    "bart": _of_transformers(
        "BartForConditionalGeneration", _PAIR, **_SEQUENCES, max_position_embeddings=16
    ),
    "whisper": _of_transformers(
        "WhisperForConditionalGeneration",
        {"input_features": _random(2, 16, 12), "decoder_input_ids": _TOKENS},
        **{"num_mel_bins": 16, "max_source_positions": 6, "max_target_positions": 16, **_SEQUENCES},
        **{"begin_suppress_tokens": None},
    ),
    "llava": _of_transformers(
        "LlavaForConditionalGeneration",
        {"input_ids": _TOKENS.index_fill(1, torch.arange(4), 95), **_IMAGE},
        vision_config={"model_type": "clip_vision_model", **_VISION},
        text_config={"model_type": "llama", **_DECODER},
        **{"image_token_index": 95, "vision_feature_layer": -1},
    ),
    "vit": _of_transformers("ViTForImageClassification", _IMAGE, **_VISION),
    "resnet": _of_transformers("ResNetForImageClassification", _IMAGE, **_STAGES),
    "bit": _of_transformers("BitForImageClassification", _IMAGE, **_STAGES, num_groups=2),
    "unet": Case(UNet, {"image": _random(2, 3, 8, 8), "time": _random(2, 16)}),
    "transformer": Case(
        lambda: nn.Transformer(32, 2, 1, 1, 48, batch_first=True),
        {
            **{"src": _random(2, 5, 32), "tgt": _random(2, 3, 32)},
            "src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]]),
        },
    ),
}


def build(name):
    torch.manual_seed(0)
    return ARCHITECTURES[name].build().eval()


def output(model, name, device="cpu"):
    with torch.no_grad():
        y = model(**{key: x.to(device) for key, x in ARCHITECTURES[name].inputs.items()})
    return y if isinstance(y, torch.Tensor) else y.logits
