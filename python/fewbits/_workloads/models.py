"""Finds the workloads of a model's layers. It reads no weight."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import nn

from .._formats import Scheme
from .._quant import Shape
from .._runtime import FLOAT_DTYPES
from .._tensor import QuantizedTensor
from ..nn._checkpoints import pretrained
from ..nn._checkpoints.names import names_in_model
from ..nn._checkpoints.reading import Checkpoint
from ..nn._checkpoints.state import Settings
from ..nn._checkpoints.survey import known_model, survey
from ..nn._conversion.convert import candidate_of
from ..nn._conversion.patterns import Rules, layer_name
from ..nn._conversion.plan import Candidate, decide
from ..nn._conversion.siblings import sharing_global_scales
from ..nn._conversion.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, Site, weights_of
from ..nn._extras import first_line
from ..nn._layers import kinds
from ..nn._layers.experts import interface
from ..nn._layers.experts.gates import gate_of
from ..nn._layers.kinds import Kind
from ..nn._layers.products import Window
from .workload import InExperts, InModel, Workload

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Use(NamedTuple):
    """One layer that reads a weight. `name` is the weight's name there."""

    name: str
    kind: Kind | None
    has_bias: bool
    shows_input: bool
    experts: InExperts | None = None


class Model:
    """A checkpoint's layers.

    Args:
        dtype: the one that the model runs in, if that is not the checkpoint's.
        images: shapes of the model's input, which give the sizes of its convolutions.

    Attributes:
        without_sizes: the quantized convolutions that were left out, since no image reached them.
    """

    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype | None, images: Sequence[Shape]
    ) -> None:
        model = known_model(checkpoint)
        self._dtype = dtype or _dtype_of(checkpoint, model)
        settings = Settings.of(checkpoint)
        if model is None:
            if images:
                raise ValueError(
                    f"--image needs a model of transformers, unlike {checkpoint.title}"
                )
            self._weights, self._windows = list(_guessed(checkpoint)), {}
        else:
            self._weights = list(_known(checkpoint, model.to(self._dtype)))
            self._windows = _windows(model, images, self._dtype)
            settings = settings.renamed(names_in_model(model, settings.names))
        self._inputs = settings.inputs
        self.without_sizes: dict[str, None] = {}

    def workloads(
        self, weights: Scheme | None, input: Scheme | None, skip: Rules, rows: tuple[range, ...]
    ) -> Iterator[Workload]:
        """Yields one for each layer that is quantized, once `convert` has had these arguments."""
        rules = Rules.of_schemes(weights, "SCHEME"), Rules.of_schemes(input, "--input"), skip
        decisions = decide([candidate for candidate, _ in self._weights], *rules)
        pairs = list(zip(self._weights, decisions, strict=True))
        siblings = sharing_global_scales(
            {uses[0].name: each.scheme for (_, uses), each in pairs if each.scheme}
        )
        for (candidate, uses), decision in pairs:
            outline, scheme = candidate.outline, decision.scheme
            is_skipped = (decision.reason or "").startswith("skipped")
            stored = None
            if isinstance(outline, QuantizedTensor) and candidate.kind and not is_skipped:
                upright = outline.mT if candidate.kind.is_transposed else outline
                stored, scheme = outline._packing, upright.scheme  # type: ignore[attr-defined]
            for use in uses if scheme else ():
                assert use.kind is not None
                own, static = self._inputs.get(use.name, (None, {}))
                asked = decision.inputs.get(use.name, own) if use.shows_input else None
                # Any values will do, and equal ones let layers share a workload.
                ones = [(name, type(x)(1)) for name, x in static.items() if asked == own]
                found = Workload(
                    *(use.kind, tuple(outline.shape), self._dtype, scheme, asked, use.has_bias),
                    in_model=InModel(
                        stored, tuple(ones), len(siblings.get(uses[0].name, ())), use.experts
                    ),
                    name=layer_name(use.name),
                    origin=f"the layer {layer_name(use.name)!r}",
                )
                yield from self._sized(found, rows)

    def _sized(self, workload: Workload, rows: tuple[range, ...]) -> Iterator[Workload]:
        if not workload.kind.is_convolution:
            yield dataclasses.replace(workload, rows=rows)
        elif workload.name not in self._windows:
            self.without_sizes[workload.name] = None
        else:
            for image, window in self._windows[workload.name]:
                yield dataclasses.replace(workload, image=image, window=window)


def _dtype_of(checkpoint: Checkpoint, model: "PreTrainedModel | None") -> torch.dtype:
    if model is not None and model.config.dtype in FLOAT_DTYPES:
        return model.config.dtype
    floats = [x.outline for x in checkpoint.unread.values() if x.outline.dtype in FLOAT_DTYPES]
    return max(floats, key=lambda x: x.numel()).dtype if floats else torch.float32


def _guessed(checkpoint: Checkpoint) -> Iterator[tuple[Candidate, list[_Use]]]:
    for names, candidate, with_inputs in survey(checkpoint, None, with_embeddings=True):
        has_bias = f"{names[0].removesuffix('weight')}bias" in checkpoint
        uses = [_Use(name, candidate.kind, has_bias, name in with_inputs) for name in names]
        if candidate.kind is Kind.EMBEDDING and len(candidate.labels) > len(names):
            uses.append(_Use(candidate.labels[-1].name, Kind.LINEAR, False, True))
        yield candidate, uses


def _known(
    checkpoint: Checkpoint, model: "PreTrainedModel"
) -> Iterator[tuple[Candidate, list[_Use]]]:
    """Walks the empty model, in which experts are stacked though the checkpoint has them apart."""
    outlines = {name: item.outline for name, item in checkpoint.unread.items()}
    packed = {name: x for name, x in outlines.items() if isinstance(x, QuantizedTensor)}
    stored = {own: packed[name] for name, own in names_in_model(model, packed).items()}
    apart = {
        f"{name[: found.start()]}.experts.weight": name
        for name in packed
        if (found := pretrained._ONE_EXPERT.search(name))
    }
    one_expert = {
        layer_name(own): pretrained._stackable(apart[name], packed[apart[name]])
        for name, own in names_in_model(model, apart).items()
    }
    for weight in weights_of(model, through_norms=True):
        candidate, names = candidate_of(weight), [site.label.name for site in weight.sites]
        outline = next((stored[name] for name in names if name in stored), None)
        expert = one_expert.get(names[0].rpartition(".")[0])
        if isinstance(expert, QuantizedTensor) and weight.kind and weight.kind.is_stacked:
            packing = kinds.packing_for(weight.kind, weight.tensor, expert.scheme)
            outline = kinds.empty(packing, expert.dtype, "meta")
        uses = [
            _Use(name, site.kind, _has_bias(site), site.shows_its_input, _in_experts(site))
            for name, site in zip(names, weight.sites, strict=True)
        ]
        yield candidate if outline is None else candidate._replace(outline=outline), uses


def _has_bias(site: Site) -> bool:
    name = f"{site.attribute}_bias" if _is_of_fused_experts(site) else "bias"
    return site.holder._parameters.get(name) is not None


def _is_of_fused_experts(site: Site) -> bool:
    return site.kind is not None and site.kind.is_stacked and site.shows_its_input


def _in_experts(site: Site) -> InExperts | None:
    if not _is_of_fused_experts(site):
        return None
    layer = cast(interface.Experts, site.holder)
    is_second = site.attribute == interface.weight_names(layer)[1]
    return InExperts(is_second, gate_of(layer), interface.has_norm(layer))


def _windows(
    model: "PreTrainedModel", images: Sequence[Shape], dtype: torch.dtype
) -> dict[str, list[tuple[Shape, Window]]]:
    """Runs the empty model, and returns what each convolution was called with."""
    found: dict[str, list[tuple[Shape, Window]]] = collections.defaultdict(list)
    classes = (*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, classes)}

    def note(layer: nn.Module, arguments: tuple[torch.Tensor, ...], y: torch.Tensor) -> None:
        assert isinstance(layer, classes)
        x, padding = arguments[0], layer.padding
        if layer.padding_mode != "zeros":
            x, padding = nn.functional.pad(x, layer._reversed_padding_repeated_twice), "valid"
        window = Window(layer.kernel_size, layer.stride, padding, layer.dilation, layer.groups)
        if isinstance(layer, TRANSPOSED_CONVOLUTIONS):
            # The call may have had an `output_size`, which only its result shows.
            window = window._replace(output_padding=0)
            least = window.convolve(x, layer.weight, None)
            extra = tuple(y.shape[axis] - least.shape[axis] for axis in range(-len(window.size), 0))
            window = window._replace(output_padding=extra)
        found[names[layer]].append((tuple(x.shape), window))

    with contextlib.ExitStack() as hooks, torch.no_grad(), torch.device("meta"):
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(note))
        for image in images:
            before, cause = sum(map(len, found.values())), "it has none"
            try:
                model.eval()(torch.empty(image, dtype=dtype))
            except Exception as error:
                # The rest of a model may need values or other inputs, as a decoder does.
                cause = first_line(error)
            if sum(map(len, found.values())) == before:
                shape = "x".join(map(str, image))
                raise ValueError(f"--image {shape} reaches no convolution of the model: {cause}")
    return dict(found)
