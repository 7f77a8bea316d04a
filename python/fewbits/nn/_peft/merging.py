"""Runs peft's own code that changes a weight on a float copy, and packs what it leaves.

That serves merging and unmerging by any of its methods, and the initializations such as PiSSA.
"""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._conversion import rewriting
from .._conversion.rewriting import Backup, is_rounded, parameter_of
from .wrapping import Function, Tuner, wrap_method

# A merged layer has its backups under this attribute, so they are freed when it is unloaded.
_BACKUPS = "_fewbits_backups"
# This finds the backup that a tied layer has made.
_backup_of = WeakIdKeyDictionary()
# A rounding error of this share of a change is worth a warning.
_LARGE_ERROR = 0.5


def _merge(merge: Function, tuner: Tuner, *args: Any, **kwargs: Any) -> None:
    layer, attributes = _written_by(tuner)
    if not attributes:
        return merge(tuner, *args, **kwargs)
    merged = list(tuner.merged_adapters)
    # DoRA unmerges the copy while it merges, and must not find the backups then.
    backups = tuner.__dict__.pop(_BACKUPS, {})
    try:
        with rewriting.as_floats(layer, attributes) as floats:
            merge(tuner, *args, **kwargs)
        if tuner.merged_adapters == merged:
            return None
        _check_finite(tuner, layer, floats)
    except BaseException:
        # The layer has its old weights still.
        tuner.merged_adapters[:] = merged
        raise
    finally:
        tuner.__dict__[_BACKUPS] = backups
    # What was merged before the layer's conversion has no backup.
    for attribute in () if merged else attributes:
        backups[attribute] = _backup(parameter_of(layer, attribute))
    if _write(layer, floats, backups) > _LARGE_ERROR:
        warnings.warn(
            "merging rounds the weights again, with an error of over half the adapter's update: "
            "check the merged model, or for an exact merge call fewbits.nn.dequantize(model) first",
            stacklevel=3,
        )
    return None


def _unmerge(unmerge: Function, tuner: Tuner, *args: Any, **kwargs: Any) -> None:
    layer, attributes = _written_by(tuner)
    backups = tuner.__dict__.pop(_BACKUPS, {})
    if not tuner.merged_adapters or not (attributes or backups):
        return unmerge(tuner, *args, **kwargs)
    with rewriting.as_floats(layer, attributes or list(backups)) as floats:
        unmerge(tuner, *args, **kwargs)
    is_exact = True
    for attribute, values in floats.items():
        weight, backup = parameter_of(layer, attribute), backups.get(attribute)
        if backup is None or not backup.is_current(weight):
            rewriting.write(layer, attribute, values)
            is_exact = is_exact and weight.dim() < 2
        elif (writers := backup.writers - 1) > 0:
            backup.writers = writers
            _write(layer, {attribute: values}, backups)
        else:
            backup.writers = 0
            backup.restore(weight)
    if not is_exact:
        warnings.warn(
            "the weights were converted, dequantized or written after the merge, so unmerging can "
            "only subtract the update: they now differ from the old ones by a rounding",
            stacklevel=3,
        )
    return None


def _initialize(initialize: Function, tuner: Tuner, *args: Any, **kwargs: Any) -> Any:
    layer, attributes = _written_by(tuner)
    if not attributes:
        return initialize(tuner, *args, **kwargs)
    with rewriting.as_floats(layer, attributes) as floats:
        result = initialize(tuner, *args, **kwargs)
    if _write(layer, floats, {}) > 0:
        warnings.warn(
            f"{initialize.__name__} changes weights that are rounded already, which adds a second "
            "error: for less, add the adapter to the float model and then call fewbits.nn.convert",
            stacklevel=3,
        )
    return result


def _written_by(tuner: Tuner) -> tuple[nn.Module, list[str]]:
    """Returns the layer, and the parameters that peft may write, or none if all are floats."""
    layer = tuner.get_base_layer()
    if hasattr(tuner, "parameter_name"):
        names = [tuner.parameter_name]
    else:
        names = [name for name, parameter in layer._parameters.items() if parameter is not None]
    if isinstance(layer, nn.MultiheadAttention):
        _check_attention(layer)
    return layer, names if any(is_rounded(layer, name) for name in names) else []


def _check_attention(layer: nn.MultiheadAttention) -> None:
    if any(is_rounded(part, name) for part in layer.modules() for name in part._parameters):
        raise ValueError(
            "target_modules names a converted MultiheadAttention, whose weights peft would rewrite "
            "at every call: convert with skip=[torch.nn.MultiheadAttention]"
        )


def _check_finite(tuner: Tuner, layer: nn.Module, floats: Mapping[str, torch.Tensor]) -> None:
    """Most formats have no code for NaN, so this does not wait for `safe_merge`."""
    for attribute, values in floats.items():
        if is_rounded(layer, attribute) and not values.is_meta and not values.isfinite().all():
            raise ValueError(
                f"merge: the adapters {tuner.merged_adapters} put NaN or infinity into a weight"
            )


def _backup(weight: torch.Tensor) -> Backup:
    backup = _backup_of[weight]() if weight in _backup_of else None
    if backup is None or not backup.writers or not backup.is_current(weight):
        backup = Backup(weight)
        _backup_of[weight] = weakref.ref(backup)
    backup.writers += 1
    return backup


def _write(
    layer: nn.Module, floats: Mapping[str, torch.Tensor], backups: Mapping[str, Backup]
) -> float:
    """Returns the largest error of rounding, as a share of its change."""
    errors = []
    for attribute, values in floats.items():
        weight, backup = parameter_of(layer, attribute), backups.get(attribute)
        # A backup that another write has made stale must stay so.
        is_current = backup is not None and backup.is_current(weight)
        errors.append(rewriting.write(layer, attribute, values))
        if backup is not None and is_current:
            backup.note(weight)
    return max(errors)


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


for _kind in set(_descendants(BaseTunerLayer)):
    wrap_method(_kind, "merge", _merge)
    wrap_method(_kind, "unmerge", _unmerge)
for _name in ("pissa", "olora", "corda", "astra", "loftq", "lora_ga"):
    wrap_method(LoraLayer, f"{_name}_init", _initialize)
