"""Measures a language model's perplexity, and how far rounding moves its predictions."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._checkpoints import pretrained
from .._checkpoints.reading import Checkpoint
from .._extras import first_line, require
from .layers import Choice, Layer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Quality(NamedTuple):
    """A model's perplexity, and its KL divergence from the float model in nats per token.

    Each error is the standard error of a mean over tokens.
    """

    perplexity: float
    perplexity_error: float
    kl: float
    kl_error: float


def load(
    checkpoint: Checkpoint, text: str, tokens: int, window: int, device: str
) -> tuple["PreTrainedModel", list[torch.Tensor]]:
    """Returns the model in float32, and the start of the text cut into windows."""
    empty = pretrained.empty_model(checkpoint.source)
    config = empty.config
    if not empty.can_generate() or config.is_encoder_decoder:
        raise ValueError(f"--text needs a causal language model, not a {type(empty).__name__}")
    ids = _tokenized(checkpoint, text)[:tokens]
    if len(ids) < 3:
        raise ValueError(f"--text gives {len(ids)} tokens, but at least 3 are needed")
    model = pretrained.built(empty, checkpoint, dtype=torch.float32)
    # The baseline of a simulated checkpoint is its floats.
    pretrained.settings_for(model, checkpoint)._replace(simulated={}).apply(model)
    if max(ids) >= len(model.get_input_embeddings().get_parameter("weight")):
        raise ValueError(f"the tokenizer in {checkpoint.title} has tokens that the model lacks")
    window = min(
        window, getattr(config.get_text_config(), "max_position_embeddings", None) or window
    )
    windows = [part for part in torch.tensor(ids, device=device).split(window) if len(part) > 1]
    return model.to(device).requires_grad_(False), windows


def _tokenized(checkpoint: Checkpoint, text: str) -> list[int]:
    transformers, folder = require("transformers", "--text", "models"), checkpoint.source.folder
    assert folder is not None
    if not any(
        path.match(name) for path in folder.iterdir() for name in ("*token*", "vocab*", "*.model")
    ):
        raise ValueError(f"--text needs a tokenizer, and {checkpoint.title} has none")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    except Exception as error:
        raise ValueError(f"{checkpoint.title}: its tokenizer fails: {first_line(error)}") from error


def measure(
    model: "PreTrainedModel",
    layers: Sequence[Layer],
    plans: Sequence[Sequence[Choice]],
    windows: Sequence[torch.Tensor],
    advance: Callable[[], object],
) -> list[Quality]:
    """Returns the quality of the float model, and then that of each plan.

    It works through one window at a time, so that only that window's predictions are in memory.
    """
    surprises: list[list[torch.Tensor]] = [[] for _ in range(1 + len(plans))]
    divergences: list[list[torch.Tensor]] = [[] for _ in surprises]
    with torch.no_grad():
        for window in windows:
            reference = _log_probabilities(model, window)
            for row, plan in enumerate([(), *plans]):
                with _converted(layers, plan):
                    found = _log_probabilities(model, window) if row else reference
                surprises[row].append(-found.gather(1, window[1:, None])[:, 0])
                terms = (reference - found).mul_(reference.exp())
                divergences[row].append(terms.masked_fill_(reference.isneginf(), 0).sum(1))
                advance()
    qualities = []
    for surprise, divergence in zip(surprises, divergences, strict=True):
        mean, error = _mean_and_error(surprise)
        perplexity = math.inf if mean > 700 else math.exp(mean)
        qualities.append(Quality(perplexity, perplexity * error, *_mean_and_error(divergence)))
    return qualities


def expected_divergences(
    model: "PreTrainedModel",
    layers: Sequence[Layer],
    plans: Sequence[Sequence[Choice]],
    window: torch.Tensor,
) -> list[list[float]]:
    """Estimates the divergence that rounding each layer alone would add, up to a common factor.

    The estimate is the layer's squared errors, weighted by the diagonal of the Fisher information.
    The labels for that are sampled from the model, and do not come from the text.
    """
    losses = [[0.0] * len(plans) for _ in layers]

    def weigh(index: int, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        fisher, parameter.grad = parameter.grad.square_(), None
        errors = (layers[index].squared_errors(parameter.detach(), plan[index]) for plan in plans)
        losses[index] = [float(error.mul_(fisher).sum()) for error in errors]

    with contextlib.ExitStack() as undo, torch.enable_grad():
        for index, layer in enumerate(layers):
            assert layer.weight is not None
            parameter = layer.weight.tensor.requires_grad_(True)
            undo.callback(parameter.requires_grad_, False)
            hook = functools.partial(weigh, index)
            undo.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        predicted = _log_probabilities(model, window)
        generator = torch.Generator(window.device).manual_seed(0)
        labels = torch.multinomial(predicted.detach().exp(), 1, generator=generator)
        predicted.gather(1, labels).sum().backward()
    return losses


def _log_probabilities(model: "PreTrainedModel", window: torch.Tensor) -> torch.Tensor:
    return model(window[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)


@contextlib.contextmanager
def _converted(layers: Sequence[Layer], plan: Sequence[Choice]) -> Iterator[None]:
    """Rounds the layers by a plan for the length of a `with` block."""
    with contextlib.ExitStack() as undo:
        for layer, choice in zip(layers, plan, strict=False):
            assert layer.weight is not None
            values = layer.read()
            undo.callback(layer.weight.replace, values)
            layer.weight.replace(layer.rounded(values, *choice))
        yield


def _mean_and_error(parts: Sequence[torch.Tensor]) -> tuple[float, float]:
    values = torch.cat(list(parts)).double()
    error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return float(values.mean()), error
