"""Quantizes a checkpoint into another, one tensor at a time."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ..._formats import Scheme, scheme as parse
from ..._runtime import atomic, progress_bar
from ..._tensor import QuantizedTensor
from .._conversion.patterns import Rules, layer_name
from .._conversion.plan import Decision, decide
from .._conversion.summary import Summary
from .._layers import inputs, kinds
from . import packing, writing
from .companions import companions_of
from .layouts import Layout, Native
from .reading import Checkpoint, Tensors
from .survey import Found, known_model, survey


class Outcome(NamedTuple):
    """What was quantized, the files that were not copied, and notes for the user."""

    summary: Summary
    left_files: list[str]
    notes: list[str]


def quantize_checkpoint(
    checkpoint: Checkpoint,
    output: Path,
    layout_class: type[Layout],
    rules: tuple[Rules, Rules, Rules],
    with_embeddings: bool,
    shard_bytes: int,
) -> Outcome:
    """Writes a quantized copy of a checkpoint to `output`.

    Args:
        rules: the rules for the weights, for the activations and for the layers to skip. If all
            are empty, only the layout changes.
    """
    _check_output(checkpoint, output)
    layout, model = layout_class(False), known_model(checkpoint)
    writing.check_kinds(checkpoint, model, layout_class)
    surveyed = survey(checkpoint, model, with_embeddings, set(rules[0].patterns))
    found = [_for_layout(each, layout) for each in surveyed]
    decisions = decide([each.candidate for each in found], *rules)
    is_asked = any(rule.patterns for rule in rules[:2])
    plan = _Plan(checkpoint, layout)
    for each, decision in zip(found, decisions, strict=True):
        plan.add(each, decision)
    summary = plan.summary
    if is_asked and not (summary.converted or summary.activations):
        reasons = "; ".join(dict.fromkeys(summary.left.values())) or "it has no matrices"
        raise ValueError(f"nothing in {checkpoint.title} can be quantized: {reasons}")
    notes = plan.add_implied_inputs()

    tensors = plan.tensors(found)
    with progress_bar(len(tensors), "tensors") as bar:

        def counted(make: Callable[[], torch.Tensor]) -> torch.Tensor:
            bar.update()
            return make()

        steps = [(names, functools.partial(counted, make)) for names, make in tensors]
        origin = writing.origin_of(checkpoint, model, layout_class)
        notes += writing.write(steps, output, layout_class, shard_bytes, origin, plan.simulated)
    companions = companions_of(checkpoint.source)
    left = companions.left if output.is_dir() else sorted([*companions.left, *companions.carried])
    return Outcome(summary, left, notes)


def _check_output(checkpoint: Checkpoint, output: Path) -> None:
    folder = checkpoint.source.folder
    if folder and Path(os.path.realpath(output)).is_relative_to(folder.resolve()):
        raise ValueError(f"{str(output)!r} is inside the input: name a place outside it")
    if os.path.lexists(output) and not output.is_dir():
        raise FileExistsError(f"{str(output)!r} exists: remove it, or name another")
    atomic.check_new_folder(output)


def _for_layout(found: Found, layout: Layout) -> Found:
    """Returns `found` with an obstacle, if the layout cannot hold its kind of layer quantized."""
    candidate = found.candidate
    if candidate.obstacle or candidate.kind in layout.kinds:
        return found
    reason = f"the layout {layout.name} has no place for such a layer"
    return found._replace(candidate=candidate._replace(obstacle=reason))


class _Plan:
    """What becomes of each tensor. It refuses now what the layout would refuse later."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self._checkpoint, self._layout = checkpoint, layout
        self._wanted: dict[str, tuple[kinds.Kind, Scheme]] = {}
        self._implied: dict[str, Scheme] = {}
        self._state_names: dict[str, str] = {}
        self.summary = Summary()
        self.simulated: dict[str, str] = {}

    def add(self, found: Found, decision: Decision) -> None:
        first, summary, scheme = found.names[0], self.summary, decision.scheme
        before = after = found.candidate.outline
        layers = [layer_name(name) for name in found.names]
        if scheme is None and (text := self._checkpoint.simulated.get(first)):
            if isinstance(self._layout, Native):
                self.simulated |= dict.fromkeys(found.names, text)
            else:
                scheme = parse(text)
        if scheme is not None:
            kind = found.candidate.kind or self._layout.kinds[0]
            self._wanted[first] = kind, scheme
            after = kinds.empty(kinds.packing_for(kind, before, scheme), before.dtype, "meta")
            summary.converted |= dict.fromkeys(layers, str(scheme))
        if isinstance(after, QuantizedTensor):
            self._layout.check(first, after)
            if implied := self._layout.implied_input(first, after.scheme):
                self._implied |= dict.fromkeys(layers, implied)
        elif before.dim() > 1:
            summary.left |= dict.fromkeys(layers, str(decision.reason))
        for name in found.with_inputs:
            if name in decision.inputs:
                summary.activations[layer_name(name)] = str(decision.inputs[name])
                self._state_names[layer_name(name)] = inputs.state_name(name)
        summary.bytes_before += before.nbytes
        summary.bytes_after += after.nbytes

    def add_implied_inputs(self) -> list[str]:
        """Quantizes the inputs that the layout's readers would, and returns a note if any."""
        activations = self.summary.activations
        added = {
            layer: str(scheme)
            for layer, scheme in self._implied.items()
            if layer not in activations and _state_name(layer) not in self._checkpoint
        }
        activations |= added
        self._state_names |= {layer: _state_name(layer) for layer in added}
        return [
            f"the layout {self._layout.name} always quantizes inputs, so those without a scheme "
            f"now have {scheme}"
            for scheme in dict.fromkeys(added.values())
        ]

    def tensors(self, found: list[Found]) -> Tensors:
        states: Tensors = [
            ([self._state_names[layer]], functools.partial(inputs.state_of, parse(scheme), {}))
            for layer, scheme in self.summary.activations.items()
        ]
        replaced, read = {names[0] for names, _ in states}, self._checkpoint.__getitem__
        kept = [
            (names, functools.partial(read, names[0]))
            for each in found
            if (names := [name for name in each.names if name not in replaced])
        ]
        return [*packing.packed(kept, self._wanted), *states]


def _state_name(layer: str) -> str:
    # The weight of a bare layer has no dot in its name, so `layer_name` leaves it whole.
    return inputs.STATE_SUFFIX if layer == "weight" else f"{layer}.{inputs.STATE_SUFFIX}"
