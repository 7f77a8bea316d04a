"""Runs a comparison, and returns what `fewbits compare --json` prints."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypedDict

import torch

from ..._formats import Scheme
from ..._runtime import progress_bar
from ..._tensor.snr import decibels
from .._checkpoints.reading import Checkpoint
from .._conversion.patterns import Rules
from . import budget, language, layers
from .layers import Choice, Layer
from .speed import Timing

VERSION = 1
_WORST_SHOWN = 3


class Row(TypedDict, total=False):
    """What was measured of one scheme, or of the model as it is stored."""

    scheme: str
    dtype: str
    bits: float
    bytes: int
    snr_db: float
    worst_layers: list[str]
    layer_snr_db: dict[str, float]
    speed: float | None
    perplexity: float
    perplexity_error: float
    kl: float
    kl_error: float


class Report(TypedDict, total=False):
    """The whole comparison. It has a plan only if there was a budget."""

    model: str
    version: int
    layers: int
    weights: int
    device: str
    speed_over: str | None
    batch: int
    tokens: int
    original: Row
    schemes: list[Row]
    plan: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `fewbits compare`."""

    schemes: Sequence[Scheme]
    skip: Rules
    with_embeddings: bool
    budget: float | None
    text: str | None
    tokens: int
    window: int
    batch: int
    device: str


@dataclasses.dataclass
class _Errors:
    """The energy of each layer, and that of its error under each plan."""

    layers: Sequence[Layer]
    signals: list[float] = dataclasses.field(default_factory=list)
    noises: list[list[float]] = dataclasses.field(default_factory=list)


def compare(checkpoint: Checkpoint, request: Request) -> Report:
    schemes, model, windows = request.schemes, None, list[torch.Tensor]()
    if request.text is None:
        found = layers.of_checkpoint(checkpoint, request.skip, request.with_embeddings)
    else:
        model, windows = language.load(
            checkpoint, request.text, request.tokens, request.window, request.device
        )
        found = layers.of_model(model, checkpoint, request.skip, request.with_embeddings)
    count = sum(layer.outline.numel() for layer in found)
    sizes = [[layer.nbytes(scheme) for scheme in schemes] for layer in found]
    least = 8 * sum(map(min, sizes)) / count
    if request.budget is not None and request.budget < least:
        raise ValueError(f"--budget is {request.budget:g}, but these schemes need {least:.4f} bits")

    choices = layers.choices(found, [[scheme] * len(found) for scheme in schemes])
    errors = _errors(found, choices, request.device)
    ratios = [_ratios(errors, at) for at in range(len(schemes))]
    plans = {str(scheme): [at] * len(found) for at, scheme in enumerate(schemes)}
    if request.budget is not None:
        if model is None:
            pairs = zip(errors.signals, errors.noises, strict=True)
            losses = [[noise / (signal or 1) for noise in noises] for signal, noises in pairs]
        else:
            losses = language.expected_divergences(model, found, choices, windows[0])
        mixed = budget.choose(sizes, losses, request.budget * count / 8)
        plans[f"budget {request.budget:g}"] = mixed
        # Fewer siblings may now share a global scale, so the errors are measured again.
        choices += layers.choices(found, [[schemes[at] for at in mixed]])
        ratios.append(_ratios(_errors(found, choices[-1:], request.device), 0))
    as_schemes = [[schemes[at] for at in plan] for plan in plans.values()]

    stored = sum(layer.outline.nbytes for layer in found)
    whole = sum(
        {checkpoint.tie_of(k): i.outline.nbytes for k, i in checkpoint.unread.items()}.values()
    )
    dtype = str(found[0].outline.dtype).removeprefix("torch.")
    original: Row = {"dtype": dtype, "bits": 8 * stored / count, "bytes": whole}
    rows: list[Row] = []
    for (name, plan), ratio in zip(plans.items(), ratios, strict=True):
        size = sum(row[at] for row, at in zip(sizes, plan, strict=True))
        row: Row = {"scheme": name, "bits": 8 * size / count, "bytes": whole - stored + size}
        rows.append(row | ratio)
    with progress_bar(len(plans) + len(windows) * (1 + len(plans)), "runs") as bar:
        peer = _add_speeds(rows, found, as_schemes, request, bar.update)
        if model is not None:
            qualities = language.measure(model, found, choices, windows, bar.update)
            for row, quality in zip([original, *rows], qualities, strict=True):
                row["perplexity"], row["perplexity_error"], row["kl"], row["kl_error"] = quality
    report: Report = {
        "version": VERSION,
        "layers": len(found),
        "weights": count,
        "device": request.device,
        "speed_over": peer,
        "batch": request.batch,
        "tokens": sum(map(len, windows)),
        "original": original,
        "schemes": rows,
    }
    if request.budget is not None:
        report["plan"] = {a.name: str(b) for a, b in zip(found, as_schemes[-1], strict=True)}
    return report


def _errors(found: Sequence[Layer], plans: Sequence[Sequence[Choice]], device: str) -> _Errors:
    errors = _Errors(found)
    with progress_bar(len(found), "layers") as bar:
        for layer, *choices in zip(found, *plans, strict=True):
            values = layer.read().to(device, torch.float32)
            if not values.isfinite().all():
                raise ValueError(f"{layer.name!r} has NaN or infinity: leave it out with --skip")
            errors.signals.append(float(values.square().sum()))
            errors.noises.append([float(layer.squared_errors(values, c).sum()) for c in choices])
            bar.update()
    return errors


def _ratios(errors: _Errors, plan: int) -> Row:
    """Returns the signal-to-noise ratios under one plan: the model's and each layer's."""
    noises = [row[plan] for row in errors.noises]
    triples = zip(errors.layers, errors.signals, noises, strict=True)
    each = {layer.name: decibels(signal, noise) for layer, signal, noise in triples}
    # NaN is the worst of all.
    order = sorted(each, key=lambda name: (each[name] == each[name], each[name]))
    return {
        "snr_db": decibels(sum(errors.signals), sum(noises)),
        "worst_layers": order[:_WORST_SHOWN],
        "layer_snr_db": each,
    }


def _add_speeds(
    rows: Sequence[Row],
    found: Sequence[Layer],
    plans: Sequence[Sequence[Scheme]],
    request: Request,
    advance: Callable[[], object],
) -> str | None:
    """Adds each plan's speed to its row, and returns the name of the dtype that it is over."""
    with torch.no_grad():
        timing = Timing(found, request.batch, request.device)
        for row, plan in zip(rows, plans, strict=True):
            row["speed"] = timing.ratio(plan)
            advance()
    return timing.peer.name if timing.peer else None
