"""Writes a model or its tensors as a checkpoint in any layout."""

import functools
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from ..._formats import scheme as parse
from ..._runtime import JsonObject, atomic, choice, integer
from ..._tensor import QuantizedTensor, files as _files, manifest
from ..._tensor.files.shards import Shard, write_shard
from .._conversion.simulation import simulated_schemes
from .._conversion.weights import is_of_transformers, memory_of, weights_of
from .._layers import inputs
from .._layers.kinds import Kind
from . import names, packing, unapplied
from .companions import companions_of
from .folded import is_folded
from .layouts import LAYOUTS, Layout, Native
from .reading import Checkpoint, Tensors, grouped
from .source import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, SUFFIX
from .state import state_of
from .survey import known_model, survey

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SHARD_BYTES = 5_000_000_000


class Origin(NamedTuple):
    """What a model or a checkpoint hands on to a new checkpoint, besides its tensors."""

    config: Mapping[str, object] = {}
    files: Mapping[str, Path | str] = {}  # Each is a file to copy, or a text.
    aliases: Mapping[str, list[str]] = {}  # These are the layers' names in other readers.
    # What is made from private files is private too. The umask still applies.
    file_mode: int = 0o666
    folder_mode: int = 0o777
    # The config of a folded model names our layout even if nothing is quantized.
    is_folded: bool = False


def write_checkpoint(
    tensors: nn.Module | Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    layout: str = "fewbits",
    *,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a model or a dict of tensors, whole or not at all, and requantizes nothing.

    It raises if the layout would give back another model, or if vLLM would misread the result. It
    warns of what vLLM or transformers cannot load.

    Args:
        tensors: a model or a dict of tensors. A model of transformers, or what `read_checkpoint`
            returned, brings its config along.
        path: a folder that is new or empty, or a file that ends in .safetensors. A file is
            replaced only if it is an earlier save of the same tensors in the same schemes.
        layout: "fewbits", "compressed-tensors", "fp8" (in tiles) or "mxfp4" (experts). All but
            the first need a folder, for their config.json.
        shard_bytes: the size past which a folder's weights go on in another file.

    Example:
        >>> import os, tempfile
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 8))
        >>> _ = fb.nn.convert(model, weights="int4:32")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fb.nn.write_checkpoint(model, folder, layout="compressed-tensors")
        ...     sorted(os.listdir(folder))
        ['config.json', 'model.safetensors']
    """
    chosen = LAYOUTS[choice(layout, "write_checkpoint: layout", LAYOUTS)]
    shard_bytes = integer(shard_bytes, "write_checkpoint: shard_bytes", 1, 2**62)
    path = _files.path_of(path, "write_checkpoint")
    if isinstance(tensors, Checkpoint):
        # Only a checkpoint whose config names our layout can be folded.
        is_plain = chosen is Native and "quantization_config" not in tensors.source.config
        model = None if is_plain else known_model(tensors)
        check_kinds(tensors, model, chosen)
        origin, simulated = origin_of(tensors, model, chosen), tensors.simulated
    elif isinstance(tensors, nn.Module):
        tensors, origin, simulated = _of_model(tensors, chosen)
    elif isinstance(tensors, Mapping):
        origin, simulated = Origin(), simulated_schemes(tensors)
    else:
        raise TypeError(
            f"write_checkpoint: tensors must be a model or a dict, not {type(tensors).__name__}"
        )
    for note in write(grouped(tensors), path, chosen, shard_bytes, origin, simulated):
        warnings.warn(f"write_checkpoint: {note}", stacklevel=2)


def origin_of(
    checkpoint: Checkpoint, model: "PreTrainedModel | None", layout: type[Layout]
) -> Origin:
    """Returns what a checkpoint hands on to one that is made from it."""
    source = checkpoint.source
    return Origin(
        source.config,
        companions_of(source).carried,
        {} if model is None or layout is Native else names.aliases(model, checkpoint),
        functools.reduce(lambda mode, file: mode & file.stat().st_mode, source.files, 0o666)
        | 0o600,
        source.folder.stat().st_mode & 0o777 | 0o700 if source.folder else 0o777,
        model is not None and is_folded(model),
    )


def check_kinds(
    checkpoint: Checkpoint, model: "PreTrainedModel | None", layout: type[Layout]
) -> None:
    """Refuses a quantized layer that the layout's other readers would take for another kind."""
    if layout.name in (Native.name, checkpoint.layout):
        return
    for found in survey(checkpoint, model, True):
        name, candidate = found.names[0], found.candidate
        if isinstance(candidate.outline, QuantizedTensor) or name in checkpoint.simulated:
            _check_kind(name, candidate.kind, layout)


def _check_kind(name: str, kind: Kind | None, layout: type[Layout]) -> None:
    if kind is not None and kind not in layout.kinds:
        what = kind.name.lower().replace("_", " ")
        raise ValueError(
            f"the layout {layout.name} cannot hold {name!r}, a quantized weight of the kind "
            f"{what} {kind.value}: skip it when converting, or use the layout {Native.name}"
        )


def _of_model(
    model: nn.Module, layout: type[Layout]
) -> tuple[dict[str, torch.Tensor], Origin, dict[str, str]]:
    """Returns the tensors, the origin and the simulated schemes, as if nothing were wrapped."""
    model = names.unwrapped(model)
    plain = functools.partial(names.name_without_wrappers, model)
    tensors, simulated = state_of(model)
    for site in (site for weight in weights_of(model) for site in weight.sites):
        if isinstance(site.tensor, QuantizedTensor) or plain(site.label.name) in simulated:
            _check_kind(plain(site.name), site.kind, layout)
    if not is_of_transformers(model):
        return tensors, Origin(), simulated
    if layout is Native:
        return tensors, _origin_of_model(model), simulated
    origin = _origin_of_model(model)._replace(aliases=names.aliases(model, tensors))
    return _without_ties(model, tensors), origin, simulated


def _origin_of_model(model: "PreTrainedModel") -> Origin:
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).split(".")[1]}
    origin = Origin(config, is_folded=is_folded(model))
    if not model.can_generate():
        return origin
    generation = model.generation_config.to_json_string()
    return origin._replace(files={"generation_config.json": generation})


def _without_ties(
    model: "PreTrainedModel", tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Drops the tensors that the config ties to others, since other layouts record no ties."""
    source_of = model.all_tied_weights_keys
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name not in source_of or memory_of(tensor) != memory_of(tensors[source_of[name]])
    }


def write(
    tensors: Tensors,
    path: Path,
    layout_class: type[Layout],
    shard_bytes: int,
    origin: Origin,
    simulated: Mapping[str, str],
) -> list[str]:
    """Writes a checkpoint with one shard in memory at a time, and returns notes for the user.

    Args:
        simulated: the scheme's text for each float weight that its model rounds at every call.
            Our layout records it, and the others get the weight packed.
    """
    is_file = path.name.lower().endswith(SUFFIX)
    if is_file and layout_class is not Native:
        raise ValueError(
            f"the layout {layout_class.name} needs a folder for its {CONFIG_FILE}, "
            f"not {str(path)!r}"
        )
    layout = layout_class(bool(origin.config) and not is_file, origin.aliases)
    if origin.is_folded:
        if not isinstance(layout, Native):
            raise ValueError(
                f"the layout {layout.name} cannot hold a model with folded norms, which its "
                f"readers would miss: use the layout {Native.name}"
            )
        layout.needs_fewbits = True
    if layout_class is not Native:
        (kind,) = layout.kinds
        wanted = {k[0]: (kind, parse(simulated[k[0]])) for k, _ in tensors if k[0] in simulated}
        tensors, simulated = packing.packed(tensors, wanted), {}
    shards = _shards(tensors, layout, 2**63 if is_file else shard_bytes, simulated)
    if is_file:
        _write_file(shards, layout, path, origin)
    else:
        _write_folder(shards, layout, path, origin)
    return layout.notes + [
        f"a write that was killed, or is still running, has left the hidden {str(folder)!r}"
        for folder in atomic.leftovers(path)
    ]


def _shards(
    tensors: Tensors, layout: Layout, most_bytes: int, simulated: Mapping[str, str]
) -> Iterator[dict[str, torch.Tensor]]:
    """Yields the entries of each file. They are dropped when the next are asked for."""
    shard: dict[str, torch.Tensor] = {}
    taken, size = {"__metadata__"}, 0
    # A layout may store a weight according to its layer's settings, so those come first.
    for (first, *others), make in sorted(tensors, key=lambda pair: not _is_setting(pair[0][0])):
        tensor = make()
        if shard and size + tensor.nbytes > most_bytes:
            yield shard
            shard.clear()
            size = 0
        stored = layout.store(first, tensor)
        for name in others:
            stored |= {} if layout.tie(name, first) else layout.store(name, tensor)
        for name in (first, *others):
            if isinstance(layout, Native) and name in simulated:
                layout.simulate(name, simulated[name])
        for name in taken.intersection(stored):
            raise ValueError(f"two things would be stored as {name!r}: rename a tensor")
        taken.update(stored)
        size += sum(entry.nbytes for entry in stored.values())
        shard |= {name: entry.cpu() for name, entry in stored.items()}
        del tensor, stored
    yield shard


def _is_setting(name: str) -> bool:
    return name.endswith(inputs.STATE_SUFFIX) or unapplied.is_settings(name)


def _write_file(
    shards: Iterator[dict[str, torch.Tensor]], layout: Layout, path: Path, origin: Origin
) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder, or is in none")
    with atomic.replacing(path) as draft:
        write_shard(draft, next(shards), layout.metadata(), origin.file_mode)
        if os.path.lexists(path) and not _hold_the_same_kind(path, draft):
            raise FileExistsError(
                f"{str(path)!r} exists, and is no earlier save of these tensors in these schemes: "
                "remove it, or name another"
            )


def _hold_the_same_kind(old: Path, new: Path) -> bool:
    """Returns whether two files of ours differ only in their values, as two steps of a run do."""

    def described(path: Path) -> tuple[JsonObject, dict[str, tuple[torch.dtype, torch.Size]]]:
        shard = Shard(path)
        # The length of a setting's JSON depends on its values.
        outlines = {k: (v.dtype, v.shape) for k, v in shard.outlines.items() if not _is_setting(k)}
        return manifest.from_metadata(shard.metadata), outlines

    try:
        return described(old) == described(new)
    except (OSError, ValueError):
        return False


def _write_folder(
    shards: Iterator[dict[str, torch.Tensor]], layout: Layout, path: Path, origin: Origin
) -> None:
    with atomic.new_folder(path, origin.folder_mode) as folder:
        sizes = []
        for number, shard in enumerate(shards):
            write_shard(folder / str(number), shard, layout.metadata(), origin.file_mode)
            sizes.append({name: entry.nbytes for name, entry in shard.items()})
        texts = _name_shards(folder, sizes)
        if config := layout.whole_config(_without_quantization(origin.config)):
            texts[CONFIG_FILE] = json.dumps(config, indent=2) + "\n"
        for name, content in {**origin.files, **texts}.items():
            _write_beside(folder, name, content, origin)


def _write_beside(folder: Path, name: str, content: Path | str, origin: Origin) -> None:
    """Writes a file, and any folders around it, with the permissions of what it stands for."""
    path, source = folder / name, origin.files.get(name)
    if isinstance(source, Path):
        for depth in reversed(range(name.count("/"))):
            mode = source.parents[depth].stat().st_mode & 0o777 | 0o700
            path.parents[depth].mkdir(mode, exist_ok=True)
    path.touch(origin.file_mode)
    if isinstance(content, Path):
        shutil.copyfile(content, path)
    else:
        path.write_text(content, encoding="utf-8")
    if isinstance(source, Path):
        path.chmod(source.stat().st_mode & 0o777)


def _name_shards(folder: Path, sizes: list[dict[str, int]]) -> dict[str, str]:
    """Renames the shards now that their count is known, and returns any index they need."""
    count, file_of = len(sizes), dict[str, str]()
    for number, entries in enumerate(sizes):
        name = f"model-{number + 1:05}-of-{count:05}{SUFFIX}" if count > 1 else SINGLE_FILE
        (folder / str(number)).rename(folder / name)
        file_of |= dict.fromkeys(entries, name)
    total = sum(size for entries in sizes for size in entries.values())
    index = {"metadata": {"total_size": total}, "weight_map": file_of}
    return {INDEX_FILE: json.dumps(index, indent=2) + "\n"} if count > 1 else {}


def _without_quantization(config: Mapping[str, object]) -> JsonObject:
    keys = ("quantization_config", "compression_config")
    kept = {key: value for key, value in config.items() if key not in keys}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = {key: value for key, value in text.items() if key not in keys}
    return kept
