"""Lets FSDP2 gather the weights of training layers packed.

FSDP asks a parameter's local tensor for `fsdp_pre_all_gather` and `fsdp_post_all_gather`. A tensor
subclass would get into state dicts and optimizers, and FSDP would refuse its scales for uneven
shards. So the parameters stay plain, and only FSDP is shown an object with those methods.
"""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._formats import Scheme
from .._quant import PROPAGATE, round_up
from .._tensor import QuantizedTensor, sharded
from .._tensor.counting import counted
from .._tensor.quantize import quantize
from ..nn._conversion.convert import check_model
from ..nn._conversion.patterns import Patterns, Rules
from ..nn._conversion.shards import resharded
from ..nn._conversion.summary import Summary
from ..nn._conversion.weights import Site, bytes_of, weights_of
from ..nn._layers.kinds import Kind, Unsuitable
from ..nn._training.gathered import GatheredWeight, Outline, stream_sizes, streams_of, weight_key
from ..nn._training.layers import TrainingLayer
from ..nn._training.precision import WEIGHTS, Role, precision_of
from ..nn._training.settings import Settings

# Torch's class for one sharded parameter is private.
FSDPParam = Any

_ALIGNMENT = 16
# A forward of any other module might cast or mask its weight, which needs the floats.
_PLAIN_FORWARDS = ("torch.nn.modules.", "fewbits.", "transformers.pytorch_utils")


def gather_packed(model: nn.Module, skip: Patterns | None = ()) -> Summary:
    """Makes FSDP2 gather the weights of a model's training layers packed.

    Each rank quantizes its own shard at every gather. The layers get the bits that they would have
    made of the gathered floats, and a weight for which that cannot hold is left as floats. The
    parameters, their gradients and the state dict do not change.

    Call it on every rank, after both `fb.nn.convert` and `fully_shard`.

    Args:
        model: the module that holds the layers and their FSDP modules.
        skip: the patterns of layers whose weights stay floats, as in `convert`.

    Returns:
        A summary of the weights that are gathered packed, and of why each other one was left.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        >>> _ = fb.nn.convert(model, "e4m3:tensor", "e4m3:tensor", gradients="e5m2:tensor")
        >>> torch.distributed.fsdp.fully_shard(model)  # doctest: +SKIP
        >>> fb.distributed.gather_packed(model).converted  # doctest: +SKIP
        {'0': 'e4m3:tensor'}
    """
    check_model(model, "gather_packed")
    if not (owners := resharded(model)):
        raise ValueError("gather_packed: model has no FSDP module: call fully_shard first")
    params = {(x._module_info.module, x._module_info.param_name): x for x in _params_of(owners)}
    found = weights_of(model)
    labels = [site.label for weight in found for site in weight.sites]
    skipped = Rules.of_patterns(skip, "gather_packed: skip").match(labels)
    size = bytes_of(model)
    summary, chosen = Summary(bytes_before=size, bytes_after=size), {}
    for weight in (weight for weight in found if weight.tensor.dim() > 1):
        site = weight.sites[0]
        param = params.get((site.holder, site.attribute))
        try:
            if any(each.label.name in skipped for each in weight.sites):
                raise Unsuitable("skipped")
            if len({(each.holder, each.attribute) for each in weight.sites}) > 1:
                raise Unsuitable("tied to another layer's weight")
            plan = _plan(site, param)
        except Unsuitable as reason:
            summary.left |= {each.name: str(reason) for each in weight.sites}
        else:
            chosen[param] = site
            summary.converted |= {each.name: plan.scheme for each in weight.sites}
    if not chosen:
        reasons = "; ".join(dict.fromkeys(summary.left.values())) or "the model has no matrix"
        raise ValueError(f"gather_packed: no weight would be gathered packed ({reasons})")
    for param in params.values():
        if param in chosen and not isinstance(param, _PackingParam):
            base: type = type(param)
            param.__class__ = _packing_class(base)
        if isinstance(param, _PackingParam):
            param.follow(chosen.get(param))
    return summary


def _params_of(owners: Sequence[Any]) -> Iterator[FSDPParam]:
    for state in dict.fromkeys(owner._get_fsdp_state() for owner in owners):
        # Torch 2.11 has at most one group for each module.
        has_several = hasattr(state, "_fsdp_param_groups")
        for group in state._fsdp_param_groups if has_several else [state._fsdp_param_group]:
            yield from group.fsdp_params if group else ()


class _Plan(NamedTuple):
    """Says how the shards of one weight are quantized."""

    scheme: str  # This is the layer's own setting.
    role: Role
    outline: Outline
    rows: int  # Every shard has this many, except for the last ones.


def _plan(site: Site, param: FSDPParam | None) -> _Plan:
    """Raises `Unsuitable` if the layer could not get the bits that it makes of floats."""
    layer, kind, settings = site.holder, site.kind, site.training_settings
    if settings is None or kind is None or not isinstance(layer, TrainingLayer):
        raise Unsuitable("not a training layer")
    precision = precision_of(settings.text, layer._kind_of_product)
    role = precision.roles[WEIGHTS]
    if role.scheme is None:
        raise Unsuitable("it has no scheme for its weight")
    if precision.simulate:
        raise Unsuitable("it simulates its products")
    if role.rounding == "stochastic":
        raise Unsuitable("each call rounds its weight with new random bits")
    if not kind.is_stacked and not type(layer).forward.__module__.startswith(_PLAIN_FORWARDS):
        raise Unsuitable("its own forward may need the floats")
    if param is None:
        raise Unsuitable("FSDP does not shard it")
    if param.fsdp_placement.dim != 0:
        raise Unsuitable("it is not sharded on its first axis")
    if param.post_forward_mesh_info not in (None, param.mesh_info):
        raise Unsuitable("reshard_after_forward is a number, for which FSDP needs floats")
    shape, rows = tuple(param._orig_size), param.padded_sharded_param_size[0]
    axes = (1, 2) if kind.is_stacked else (0, 1)
    is_swapped = kind.has_inputs_first or kind is Kind.TRANSPOSED_EXPERTS
    forms = [(role.scheme, is_swapped)]
    if settings.keywords["gradients"] is not None and role.of_transpose is not None:
        forms.append((role.of_transpose, not is_swapped))
    schemes = tuple(_stored(scheme, shape, axes if turns else (0, 0)) for scheme, turns in forms)
    outline = Outline(shape, schemes, weight_key(settings.text), axes if is_swapped else None)
    for packing in outline.packings(rows):
        # Shards of no rows cut no block.
        if not sharded.keeps_to_rows(packing.scheme, shape, 0):
            raise Unsuitable("a scale that spans its shards needs more than their ranges")
        if rows < shape[0] and not sharded.keeps_to_rows(packing.scheme, shape, rows):
            raise Unsuitable(f"shards of {rows} rows would cut its blocks")
        if rows < shape[0] and any(
            grid.extents[0] and grid.blocks * grid.format.bits % 8 for grid in packing.grids
        ):
            raise Unsuitable(f"the scales of {rows} rows do not fill whole bytes")
    return _Plan(str(settings.keywords["weights"]), role, outline, rows)


def _stored(scheme: Scheme, shape: Sequence[int], axes: tuple[int, int]) -> str:
    """Returns the scheme that quantizing a transpose gives, on the parameter's own axes."""
    transpose = torch.empty(shape, device="meta").transpose(*axes)
    stored = quantize(transpose, scheme, overflow=PROPAGATE).transpose(*axes)
    assert isinstance(stored, QuantizedTensor)
    return str(stored.scheme)


class _Shard(NamedTuple):
    """Stands for a parameter's local tensor, when FSDP gathers it."""

    floats: Tensor
    param: FSDPParam
    plan: _Plan

    def size(self) -> torch.Size:
        """Claims the padded size, or FSDP would ask for messages in the weight's shape."""
        return self.param.padded_sharded_param_size

    def to(self, device: torch.device, non_blocking: bool) -> "_Shard":
        return self._replace(floats=self.floats.to(device, non_blocking=non_blocking))

    def fsdp_pre_all_gather(
        self, mesh: Any, size: object, stride: object, module: object, policy: Any
    ) -> tuple[list[Tensor], list[int]]:
        _, role, outline, rows = self.plan
        assert role.scheme is not None
        # An empty shard may have lost its other axes.
        floats = self.floats.detach().to(policy.param_dtype).reshape(-1, *outline.shape[1:])
        messages: list[Tensor] = []
        meter = self.param._settings.meter
        for form, packing in enumerate(outline.packings(rows)):
            # A plain cast may be stored with a scale, which only shows NaN.
            scheme = role.scheme if role.scheme.block is None else packing.scheme
            options: Any = {"rounding": role.rounding, "overflow": role.overflow}
            if mesh.size() > 1 and sharded.spans_rows(packing.scheme, outline.shape):
                group = mesh.get_group()
                options |= sharded.shared_scales(quantize, floats, group, scheme, role.overflow)
            q = quantize(floats, scheme, **options)
            if meter is not None:
                counted(floats, q, meter, 2 * WEIGHTS + form, role.rounding)
            messages += map(_padded, streams_of(q), stream_sizes(packing))
        if mesh.size() > 1:
            return messages, []
        # With one rank, FSDP copies only the first message.
        sizes = [round_up(len(each), _ALIGNMENT) for each in messages]
        return [torch.cat(list(map(_padded, messages, sizes)))], sizes

    def fsdp_post_all_gather(
        self,
        gathered: Sequence[Tensor],
        sizes: list[int],
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]] | None:
        if out is not None:
            # It views the buffers that FSDP has just filled.
            return None
        streams = gathered[0].split(sizes) if sizes else gathered
        return GatheredWeight(self.plan.outline, streams, dtype), []


def _padded(stream: Tensor, size: int) -> Tensor:
    return stream if len(stream) == size else F.pad(stream, (0, size - len(stream)))


class _PackingParam:
    """Adds to torch's FSDPParam. It follows the layer's settings from one gather to the next."""

    all_gather_outputs: list[Tensor]
    _site: Site | None = None
    _settings: Settings | None = None
    _plan: _Plan | None = None

    def follow(self: FSDPParam, site: Site | None) -> None:
        """Plans for the layer's present settings. With no site, it gathers floats again."""
        plan = None
        if site is not None:
            try:
                plan = _plan(site, self)
            except Unsuitable as reason:
                message = f"gather_packed: {site.name!r} is now gathered as floats ({reason})"
                warnings.warn(message, stacklevel=2)
        if plan != self._plan and hasattr(self, "_unsharded_param"):
            if self._unsharded_param.grad is not None:
                raise RuntimeError(
                    "gather_packed: a scheme cannot change while gradients accumulate"
                )
            # FSDP keeps the buffers of its first gather, whose sizes no longer fit.
            del self._unsharded_param
            self.all_gather_outputs = []
        self._site, self._settings, self._plan = site, site and site.training_settings, plan
        self._init_extensions()

    @property
    def _sharded_local_tensor(self: FSDPParam) -> Tensor | _Shard:
        if self._site is not None and self._site.training_settings is not self._settings:
            self.follow(self._site)
        floats = self.sharded_param._local_tensor
        return floats if self._plan is None else _Shard(floats, self, self._plan)


@functools.cache
def _packing_class(base: type) -> type:
    return type(base.__name__, (_PackingParam, base), {})
