"""Quantizes a checkpoint into another, one tensor at a time."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

from ..._grammar import scheme as parse
from ..._tensor import QuantizedTensor
from .._conversion import inputs, kinds
from .._conversion.patterns import Rules, layer_name
from .._conversion.plan import Decision, decide
from .._conversion.summary import Summary
from .._progress import progress
from . import writing
from .layouts import LAYOUTS, Layout
from .reading import Checkpoint
from .survey import Found, survey


def quantize_checkpoint(
    checkpoint: Checkpoint,
    output: Path,
    layout_name: str,
    rules: tuple[Rules, Rules, Rules],
    with_embeddings: bool,
    shard_bytes: int,
) -> Summary:
    """`rules` are for weights, activations and what to skip. With none, only the layout changes."""
    _check_output(checkpoint, output)
    layout = LAYOUTS[layout_name](False)
    found = [_for_layout(each, layout) for each in survey(checkpoint, with_embeddings)]
    decisions = decide([each.candidate for each in found], *rules)
    summary = Summary()
    tensors: dict[str, tuple[list[str], Callable[[], torch.Tensor]]] = {}
    for each, decision in zip(found, decisions, strict=True):
        _plan(each, decision, layout, summary)
        tensors[each.names[0]] = each.names, functools.partial(_made, checkpoint, each, decision)
    for layer, scheme in summary.activations.items():
        name = f"{layer}.{inputs.STATE_SUFFIX}"
        tensors[name] = [name], functools.partial(inputs.state_of, parse(scheme), {})
    if any(rule.patterns for rule in rules[:2]) and not (summary.converted or summary.activations):
        reasons = "; ".join(dict.fromkeys(summary.left.values())) or "it has no matrices"
        raise ValueError(f"nothing in {checkpoint.title} can be quantized: {reasons}")

    with progress(len(tensors), "tensors") as bar:

        def counted(make: Callable[[], torch.Tensor]) -> torch.Tensor:
            bar.update()
            return make()

        steps = [(names, functools.partial(counted, make)) for names, make in tensors.values()]
        beside = writing.files_beside(checkpoint)
        writing.write(steps, output, layout_name, shard_bytes, checkpoint.source.config, beside)
    return summary


def _check_output(checkpoint: Checkpoint, output: Path) -> None:
    folder = checkpoint.source.folder
    if folder and folder.resolve() in (output.resolve(), *output.resolve().parents):
        raise ValueError(f"{str(output)!r} is inside the input: name a place outside it")
    if (output.is_symlink() and not output.exists()) or output.is_file():
        raise FileExistsError(f"{str(output)!r} exists: remove it, or name another")


def _for_layout(found: Found, layout: Layout) -> Found:
    candidate = found.candidate
    if candidate.obstacle or candidate.kind in layout.kinds:
        return found
    reason = f"the layout {layout.name} has no place for such a layer"
    return found._replace(candidate=candidate._replace(obstacle=reason))


def _plan(found: Found, decision: Decision, layout: Layout, summary: Summary) -> None:
    """Adds it to the summary, and refuses now what the layout would refuse later."""
    before = after = found.candidate.outline
    layers = [layer_name(name) for name in found.names]
    if decision.packing:
        after = kinds.empty(decision.packing, before.dtype, "meta")
        summary.converted |= dict.fromkeys(layers, str(decision.scheme))
    if isinstance(after, QuantizedTensor):
        layout.check(found.names[0], after)
    elif before.dim() > 1:
        summary.left |= dict.fromkeys(layers, str(decision.reason))
    for name in found.with_inputs:
        if name in decision.inputs:
            summary.activations[layer_name(name)] = str(decision.inputs[name])
    summary.bytes_before += before.nbytes
    summary.bytes_after += after.nbytes


def _made(checkpoint: Checkpoint, found: Found, decision: Decision) -> torch.Tensor:
    tensor = checkpoint[found.names[0]]
    return kinds.packed(tensor, decision.packing) if decision.packing else tensor
