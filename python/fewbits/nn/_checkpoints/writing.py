"""write_checkpoint."""

import contextlib
import functools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from ... import _files
from ..._arguments import choice, integer
from ..._files import container
from ..._tensor import QuantizedTensor
from .._conversion import inputs
from .._conversion.weights import is_of_transformers, memory_of, weights_of
from .layouts import LAYOUTS, Layout
from .reading import Checkpoint
from .source import CONFIG_FILE, INDEX_FILE, OTHER_WEIGHTS, SINGLE_FILE, SUFFIX

SHARD_BYTES = 5_000_000_000
_COPY_BYTES = 1 << 24

# Each tensor's names, and a function that makes it.
Tensors = Iterable[tuple[list[str], Callable[[], torch.Tensor]]]


def write_checkpoint(
    tensors: nn.Module | Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    layout: str = "fewbits",
    *,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a model or a dict of tensors, whole or not at all, and requantizes nothing.

    Args:
        tensors: a model of transformers, or what `read_checkpoint` gave, brings its config along.
        path: a file that ends in .safetensors, or a folder that is new or empty.
        layout: "fewbits", "compressed-tensors", "fp8" (in tiles) or "mxfp4" (experts). All but
            the first need a folder, for their config.json.
        shard_bytes: the size past which a folder's weights go on in another file.
    """
    layout = choice(layout, "write_checkpoint: layout", LAYOUTS)
    shard_bytes = integer(shard_bytes, "write_checkpoint: shard_bytes", 1, 2**62)
    config: dict[str, Any] = {}
    beside: dict[str, Path | str] = {}
    if isinstance(tensors, Checkpoint):
        config, beside = tensors.source.config, files_beside(tensors)
    elif isinstance(tensors, nn.Module):
        model, tensors = tensors, tensors.state_dict()
        _check_kinds(model, LAYOUTS[layout])
        if is_of_transformers(model):
            config, beside = _described(model)
            tensors = tensors if layout == "fewbits" else _without_ties(model, tensors)
    elif not isinstance(tensors, Mapping):
        raise TypeError(
            f"write_checkpoint: tensors must be a model or a dict, not {type(tensors).__name__}"
        )
    write(
        grouped(tensors),
        _files._path(path, "write_checkpoint"),
        layout,
        shard_bytes,
        config,
        beside,
    )


def grouped(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    names_of: dict[Hashable, list[str]] = {}
    for name in tensors:
        if isinstance(tensors, Checkpoint):
            key = tensors.tie_of(name)
        else:
            _files._check_saveable(name, tensor := tensors[name])
            key = memory_of(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        names_of.setdefault(key, []).append(name)
    get = tensors.__getitem__
    return [(names, functools.partial(get, names[0])) for names in names_of.values()]


def files_beside(checkpoint: Checkpoint) -> dict[str, Path | str]:
    """The tokenizer's and the like."""
    folder = checkpoint.source.folder
    return {
        path.name: path
        for path in (folder.iterdir() if folder else ())
        if path.is_file()
        and not path.name.startswith(".")
        and not path.name.lower().endswith((SUFFIX, ".index.json", *OTHER_WEIGHTS))
    }


def write(
    tensors: Tensors,
    path: Path,
    layout_name: str,
    shard_bytes: int,
    config: dict[str, Any],
    beside: Mapping[str, Path | str],
) -> None:
    """It holds one tensor in memory at a time."""
    if is_file(path):
        if layout_name != "fewbits":
            raise ValueError(
                f"the layout {layout_name} needs a folder for its {CONFIG_FILE}, not {str(path)!r}"
            )
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"{str(path)!r} is a folder, or is in none")
        _write_shards(tensors, LAYOUTS[layout_name](False), path.parent, 2**63, lambda _: path)
        return
    layout = LAYOUTS[layout_name](bool(config))
    with _new_folder(path) as folder:
        shards = _write_shards(tensors, layout, folder, shard_bytes, lambda n: folder / str(n))
        texts = {**beside, **_name_shards(folder, shards)}
        if whole := _with_quantization(config, layout.config()):
            texts[CONFIG_FILE] = json.dumps(whole, indent=2) + "\n"
        for name, content in texts.items():
            if isinstance(content, Path):
                shutil.copyfile(content, folder / name)
            else:
                (folder / name).write_text(content, encoding="utf-8")


def is_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIX)


def _write_shards(
    tensors: Tensors, layout: Layout, folder: Path, most: int, path_of: Callable[[int], Path]
) -> list[dict[str, torch.Tensor]]:
    """The outlines of each file's entries."""
    # A layout may store a weight according to its layer's input.
    tensors = sorted(tensors, key=lambda pair: not pair[0][0].endswith(inputs.STATE_SUFFIX))
    shards: list[dict[str, torch.Tensor]] = []
    taken: set[str] = set()
    with tempfile.TemporaryFile(dir=folder) as file:
        spool = _Spool(file)
        for (first, *others), make in tensors:
            tensor = make()
            if spool.outlines and file.tell() + tensor.nbytes > most:
                shards.append(spool.empty_into(path_of(len(shards)), layout.metadata()))
            stored = layout.store(first, tensor)
            for name in others:
                stored |= {} if layout.tie(name, first) else layout.store(name, tensor)
            for name in stored:
                if name in taken or name == "__metadata__":
                    raise ValueError(f"two things would be stored as {name!r}: rename a tensor")
                taken.add(name)
                spool.add(name, stored[name])
            del tensor, stored
        shards.append(spool.empty_into(path_of(len(shards)), layout.metadata()))
    return shards


class _Spool:
    """Keeps entries on the disk until the header, which comes first, can be written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.outlines: dict[str, torch.Tensor] = {}
        self._starts: dict[str, int] = {}

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.outlines[name], self._starts[name] = tensor.to("meta"), self._file.tell()
        self._file.write(container.bytes_of(tensor))

    def empty_into(self, path: Path, metadata: Mapping[str, str]) -> dict[str, torch.Tensor]:
        outlines, self.outlines = self.outlines, {}
        header, names = container.header_for(outlines, metadata)
        with container.replacing(path) as target:
            target.write(header)
            for name in names:
                self._file.seek(self._starts[name])
                for left in range(outlines[name].nbytes, 0, -_COPY_BYTES):
                    target.write(self._file.read(min(left, _COPY_BYTES)))
        self._file.seek(0)
        self._file.truncate()
        return outlines


def _name_shards(folder: Path, shards: list[dict[str, torch.Tensor]]) -> dict[str, str]:
    """Renames them now that their count is known, and gives their index if they need one."""
    count, file_of = len(shards), dict[str, str]()
    for number, outlines in enumerate(shards):
        name = f"model-{number + 1:05}-of-{count:05}{SUFFIX}" if count > 1 else SINGLE_FILE
        (folder / str(number)).rename(folder / name)
        file_of |= dict.fromkeys(outlines, name)
    size = sum(outline.nbytes for outlines in shards for outline in outlines.values())
    index = {"metadata": {"total_size": size}, "weight_map": file_of}
    return {INDEX_FILE: json.dumps(index, indent=2) + "\n"} if count > 1 else {}


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """A hidden one, which becomes `path` only once it is complete."""
    is_there = path.exists()
    if is_there and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{str(path)!r} exists: name a new or empty folder")
    target = path.resolve()
    # One that is there may be a mount or someone's working folder, so it is filled, not replaced.
    temporary = (target if is_there else target.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        temporary.mkdir(parents=True)
        yield temporary
        if is_there:
            _move_all(temporary, target)
        else:
            temporary.rename(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _move_all(source: Path, target: Path) -> None:
    with contextlib.ExitStack() as undo:
        for file in list(source.iterdir()):
            undo.callback((target / file.name).unlink, missing_ok=True)
            file.rename(target / file.name)
        undo.pop_all()


def _with_quantization(config: dict[str, Any], new: dict[str, Any] | None) -> dict[str, Any]:
    def without(part: dict[str, Any]) -> dict[str, Any]:
        return {
            k: v for k, v in part.items() if k not in ("quantization_config", "compression_config")
        }

    config = without(config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = without(config["text_config"])
    return config | ({"quantization_config": new} if new else {})


def _described(model: Any) -> tuple[dict[str, Any], dict[str, Path | str]]:
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).split(".")[1]}
    if not model.can_generate():
        return config, {}
    return config, {"generation_config.json": model.generation_config.to_json_string()}


def _without_ties(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Other layouts record none, but the config does."""
    source_of = model.all_tied_weights_keys
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name not in source_of or memory_of(tensor) != memory_of(tensors[source_of[name]])
    }


def _check_kinds(model: nn.Module, layout: type[Layout]) -> None:
    for site in (site for weight in weights_of(model) for site in weight.sites):
        is_held = site.kind is None or site.kind in layout.kinds
        if isinstance(site.tensor, QuantizedTensor) and not is_held:
            raise ValueError(
                f"the layout {layout.name} cannot hold {site.name!r}, a quantized "
                f"{type(site.holder).__name__}: skip it when converting"
            )
