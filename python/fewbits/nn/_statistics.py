"""Defines `statistics`, which gathers what a model's quantizers do to their data."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._quant.tallies import TALLY_FIELDS, new_tallies, open_meters
from .._runtime import choice, integer
from .._tensor.snr import decibels
from ._extras import require
from ._layers.inputs import CHILD, InputQuantizer
from ._training.layers import TrainingLayer
from ._training.precision import ROLES
from ._training.quantizer import Quantizer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

# These name the slots of each kind of meter.
_OF_TRAINING = tuple(f"{role}{form}" for role in ROLES for form in ("", ".T"))
_OF_QUANTIZER = ("forward", "backward")
_OF_INPUT = ("activations",)
_LABELS = {"snr": "SNR (dB)", "clipped": "share clipped", "flushed": "share flushed to zero"}
_MOST_TICKS = 48
_meter_numbers = itertools.count()


class _Site(NamedTuple):
    """A module that quantizes. A training layer has a site for each of its weights."""

    name: str
    module: nn.Module
    weight: str | None
    operands: tuple[str, ...]

    @property
    def holder(self) -> object:
        """Gives the object whose attribute `meter` the quantizers read, if it is still there."""
        if self.weight is None:
            return self.module
        return getattr(self.module, "_settings", {}).get(self.weight)


def _sites_of(model: nn.Module) -> Iterator[_Site]:
    for path, module in model.named_modules():
        # torch.compile wraps a module under this name.
        parts = [part for part in path.split(".") if part not in ("", "_orig_mod")]
        if isinstance(module, TrainingLayer):
            for weight in module._settings:
                own = parts if weight == "weight" else [*parts, weight]
                yield _Site(".".join(own), module, weight, _OF_TRAINING)
        elif isinstance(module, Quantizer):
            yield _Site(".".join(parts), module, None, _OF_QUANTIZER)
        elif isinstance(module, InputQuantizer):
            yield _Site(".".join(parts).removesuffix(CHILD).rstrip("._"), module, None, _OF_INPUT)


class Statistics:
    """Holds what each quantizer has seen in each step. `statistics` makes one, and it prints.

    A quantizer's name is that of its layer, a slash and its operand, as in "mlp.up/gradients". Its
    numbers are the count of `elements`, the shares of them that were `clipped` and `flushed` to
    zero, and the `snr` in decibels. Reading them waits for the device.

    >>> model = torch.nn.Sequential(fb.nn.Quantizer("e2m1"))
    >>> with fb.nn.statistics(model) as seen:
    ...     _ = model(torch.tensor([0.1, 1.0, 3.0, 9.0]))
    >>> print(seen)
    quantizer  elements  clipped  flushed  SNR (dB)
    0/forward         4      25%      25%      10.0
    """

    __module__ = "fewbits.nn"

    def __init__(self, names: list[tuple[str, str]]) -> None:
        self._names = names
        # Each step has a table on each device, with a tally for each name. The last is open.
        self._tables: list[dict[torch.device, torch.Tensor]] = [{}]

    def _tallies(self, first: int, device: torch.device) -> torch.Tensor:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "statistics: a CUDA graph is being captured, whose replays could not be counted: "
                "capture it outside the context"
            )
        tables = self._tables[-1]
        if device not in tables:
            with torch.inference_mode(False):
                tables.setdefault(device, new_tallies(len(self._names), device))
        return tables[device][first:]

    def step(self) -> None:
        """Ends a step, unless nothing was counted in it. Each optimizer's `step` calls this.

        >>> model = fb.nn.Quantizer("e4m3")
        >>> with fb.nn.statistics(model) as seen:
        ...     for batch in torch.randn(3, 8):
        ...         _ = model(batch)
        ...         seen.step()
        >>> seen.steps
        3
        """
        if self._tables[-1]:
            self._tables.append({})

    @property
    def steps(self) -> int:
        """Counts the steps so far, and the current one if anything was counted in it."""
        return len(self._tables) - (not self._tables[-1])

    def _read(self, step: int | None, function: str) -> dict[tuple[str, str], dict[str, float]]:
        steps = self._tables[: self.steps]
        if step is not None:
            if not steps:
                raise ValueError(f"{function}: step is {step!r}, but nothing has been counted yet")
            steps = [steps[integer(step, f"{function}: step", -len(steps), len(steps) - 1)]]
        on_devices: dict[torch.device, torch.Tensor] = {}
        for device, table in (each for tables in steps for each in tables.items()):
            on_devices[device] = on_devices[device] + table if device in on_devices else table
        # A training layer that was converted for inference has two quantizers of one name.
        tallies = collections.defaultdict(list)
        for table in on_devices.values():
            for name, tally in zip(self._names, table.tolist(), strict=True):
                tallies[name].append(tally)
        sums = {
            name: dict(zip(TALLY_FIELDS, map(sum, zip(*rows, strict=True)), strict=True))
            for name, rows in tallies.items()
        }
        return {name: _numbers(**tally) for name, tally in sums.items() if tally["elements"]}

    def by_quantizer(self, step: int | None = None) -> dict[str, dict[str, float]]:
        """Returns the numbers of each quantizer that has run, under its name.

        Args:
            step: The index of one step, of which -1 is the latest. By default all are summed.

        >>> model = torch.nn.Sequential(fb.nn.Quantizer("e2m1"))
        >>> with fb.nn.statistics(model) as seen:
        ...     _ = model(torch.tensor([0.5, 3.0]))
        >>> seen.by_quantizer()
        {'0/forward': {'elements': 2, 'clipped': 0.0, 'flushed': 0.0, 'snr': inf}}
        """
        return {_joined(*name): x for name, x in self._read(step, "by_quantizer").items()}

    def scalars(self, step: int | None = None) -> dict[str, float]:
        """Returns the same in one flat dict, as loggers take it, without the counts of elements.

        Args:
            step: The index of one step, of which -1 is the latest. By default all are summed.

        >>> model = torch.nn.Sequential(fb.nn.Quantizer("e2m1"))
        >>> with fb.nn.statistics(model) as seen:
        ...     _ = model(torch.tensor([0.1, 3.0]))
        >>> seen.scalars(-1)["0/forward/flushed"]
        0.5
        """
        found = self._read(step, "scalars").items()
        return {_joined(*name, metric): x[metric] for name, x in found for metric in _LABELS}

    def plot(self, metric: str = "snr") -> "Figure":
        """Returns a matplotlib figure, with a map of layers by steps for each kind of operand.

        Args:
            metric: One of "snr", "clipped" and "flushed".

        >>> model = fb.nn.Quantizer("e2m1")
        >>> with fb.nn.statistics(model) as seen:
        ...     _ = model(torch.randn(64))
        >>> figure = seen.plot("flushed")
        """
        metric = choice(metric, "plot: metric", tuple(_LABELS))
        require("matplotlib", "plot", "plot")
        from matplotlib.figure import Figure

        names = [*self._read(None, "plot")]
        if not names:
            raise ValueError("plot: nothing has been counted yet")
        steps = [self._read(step, "plot") for step in range(self.steps)]
        layers = [*dict.fromkeys(layer for layer, _ in names)]
        operands = [*dict.fromkeys(operand for _, operand in names)]
        ticks = range(0, len(layers), math.ceil(len(layers) / _MOST_TICKS))
        size = 3 + 3 * len(operands), 2 + 0.16 * len(ticks)
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(operands), sharey=True, squeeze=False)[0]
        for operand, panel in zip(operands, panels, strict=True):
            found = [[step.get((layer, operand), {}) for step in steps] for layer in layers]
            image = _draw(panel, [[each.get(metric) for each in row] for row in found])
            figure.colorbar(image, ax=panel, location="bottom", label=_LABELS[metric])
            panel.set(title=operand, xlabel="step")
            panel.locator_params("x", integer=True, min_n_ticks=1)
        panels[0].set_yticks(ticks, [layers[index] for index in ticks])
        return figure

    def __repr__(self) -> str:
        rows = [("quantizer", "elements", "clipped", "flushed", "SNR (dB)")]
        for name, x in self.by_quantizer().items():
            shares = [_percent(x[metric]) for metric in ("clipped", "flushed")]
            rows.append((name, f"{x['elements']:,}", shares[0], shares[1], f"{x['snr']:.1f}"))
        if len(rows) == 1:
            return "No quantizer has run."
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows
        )


def _draw(panel: "Axes", rows: list[list[float | None]]) -> "AxesImage":
    """Leaves a quantizer that has not run blank. NaN is red, and an infinite SNR is pale green."""
    from matplotlib.colors import ListedColormap

    values, options = np.array(rows, dtype=float), {"aspect": "auto", "interpolation": "nearest"}
    image = panel.imshow(values, **options)  # type: ignore[arg-type]
    has_run = np.array([[each is not None for each in row] for row in rows])
    special = np.ma.masked_where(np.isfinite(values) | ~has_run, values == math.inf)
    panel.imshow(special, ListedColormap(["red", "palegreen"]), vmin=0, vmax=1, **options)  # type: ignore[arg-type]
    return image


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _percent(share: float) -> str:
    return "unknown" if math.isnan(share) else f"{100 * share:.3g}%"


def _numbers(
    clipped: float, flushed: float, signal: float, noise: float, elements: float
) -> dict[str, float]:
    shares = {"clipped": clipped / elements, "flushed": flushed / elements}
    return {"elements": int(elements), **shares, "snr": decibels(signal, noise)}


@contextlib.contextmanager
def statistics(model: nn.Module) -> Iterator[Statistics]:
    """Has each of a model's quantizers count what it clips and flushes to zero, and its error.

    Those are the quantizers of training layers, each `Quantizer`, and the input quantizers of
    converted layers. They count on their own device as they work, and their results stay the same.

    Args:
        model: A module with such quantizers. It may be compiled.

    Returns:
        A context that gives a `Statistics`, which you can read inside it and after it.

    >>> layer = fb.nn.Linear(32, 8, weights="nvfp4", activations="nvfp4")
    >>> with fb.nn.statistics(layer) as seen:
    ...     _ = layer(torch.randn(4, 32))
    >>> list(seen.by_quantizer())
    ['activations', 'weights']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"statistics: model is a {type(model).__name__}, but must be a Module")
    if not (sites := [*_sites_of(model)]):
        raise ValueError(
            "statistics: the model has no training layer, Quantizer or quantized input: convert it "
            "with activations or gradients first"
        )
    for site in sites:
        if getattr(site.holder, "meter", None) is not None:
            name = repr(site.name) if site.name else "the model"
            raise ValueError(f"statistics: {name} is inside another statistics context already")
    seen = Statistics([(site.name, operand) for site in sites for operand in site.operands])
    firsts = itertools.accumulate((len(site.operands) for site in sites), initial=0)
    numbers = [next(_meter_numbers) for _ in sites]
    with torch.inference_mode(False):
        meters = [torch.tensor([number], device="cpu") for number in numbers]
    with contextlib.ExitStack() as stack:
        for site, first, number, meter in zip(sites, firsts, numbers, meters, strict=False):
            open_meters[number] = functools.partial(seen._tallies, first)
            stack.callback(open_meters.pop, number)
            _set_meter(site, meter)
            stack.callback(_set_meter, site, None)
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: seen.step()))
        yield seen


def _set_meter(site: _Site, meter: torch.Tensor | None) -> None:
    if (holder := site.holder) is not None:
        vars(holder)["meter"] = meter
