"""Makes Llamas with random weights: transformers' own, and one decoding step of ours.

Our step has a fixed position, so that a graph can replay it for ever.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT = 128


class Shape(NamedTuple):
    vocabulary: int
    width: int
    inner: int
    blocks: int
    heads: int
    key_heads: int


SMOLLM2_135M = Shape(49152, 576, 1536, 30, 9, 3)
LLAMA_3_8B = Shape(128256, 4096, 14336, 32, 32, 8)


class Block(nn.Module):
    past: torch.Tensor  # The keys and values have the shape (2, 1, key heads, CONTEXT, features).
    angles: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.features = shape.width, shape.width // shape.heads
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        narrow = shape.key_heads * self.features
        self.key, self.value = (nn.Linear(width, narrow, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, shape.inner, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.inner, width, bias=False)
        self.register_buffer("past", torch.empty(2, 1, shape.key_heads, CONTEXT, self.features))
        self.register_buffer("angles", torch.empty(self.features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.first_norm(x)
        query, key, value = (
            layer(normed).view(1, -1, 1, self.features)
            for layer in (self.query, self.key, self.value)
        )
        self.past[..., -1:, :] = torch.stack([self._rotated(key), value])
        seen = F.scaled_dot_product_attention(
            self._rotated(query), self.past[0], self.past[1], enable_gqa=True
        )
        x = x + self.output(seen.reshape(1, -1))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.angles.cos() + torch.cat([-second, first], -1) * self.angles.sin()


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.blocks)))
        self.norm = nn.RMSNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.embedding(token))))


def random_model(shape: Shape, device: str) -> Model:
    """Returns a model with random bfloat16 weights. It never allocates float32 ones."""
    with torch.device("meta"):
        model = Model(shape)
    model = model.bfloat16().to_empty(device=device).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm" in name), 0.02)
    return model


def from_transformers(shape: Shape, device: str, dtype: torch.dtype, is_tied: bool) -> Any:
    config = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.blocks,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "tie_word_embeddings": is_tied,
    }
    return random_language_model("llama", config, device, dtype)


def random_language_model(
    model_type: str, config: Mapping[str, int], device: str, dtype: torch.dtype
) -> Any:
    """It has no token that ends a text, so it generates as many as it is asked for."""
    import transformers

    own = transformers.AutoConfig.for_model(model_type, **config, eos_token_id=None, pad_token_id=0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(own, dtype=dtype)
    return model.eval().requires_grad_(False)
