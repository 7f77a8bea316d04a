"""Finds a checkpoint's files, from a path or a name on the Hugging Face Hub."""

import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from ..._runtime import JsonObject, read_object
from .._extras import first_line, require

SUFFIX = ".safetensors"
SINGLE_FILE = f"model{SUFFIX}"
INDEX_FILE = f"{SINGLE_FILE}.index.json"
CONFIG_FILE = "config.json"
OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".ot")
# Where a config gives other readers another dtype, this key of its quantization_config has ours.
ORIGINAL_DTYPE = "original_dtype"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Source(NamedTuple):
    """Where a checkpoint is.

    Attributes:
        files: its safetensors files.
        folder: the model's folder, or None for a lone file.
        config: the contents of its config.json, which are empty if it has none.
        promised: the file in which its index says that each entry is.
    """

    files: list[Path]
    folder: Path | None
    config: JsonObject
    promised: dict[str, str]


def locate(name: str | os.PathLike[str]) -> Source:
    """Finds a checkpoint on the disk, or else downloads it if the name could be the Hub's."""
    path = on_this_disk(name) or _download(str(name))
    if path.is_dir():
        return _in_folder(path)
    if path.name.lower().endswith(".index.json"):
        return _indexed(path)
    if path.name == SINGLE_FILE and (path.parent / CONFIG_FILE).is_file():
        return _in_folder(path.parent)
    return Source([path], None, {}, {})


def on_this_disk(name: str | os.PathLike[str]) -> Path | None:
    """Returns the path that a name means, or None if it can only be the Hub's."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"a checkpoint is named by a string or a Path, not {type(name).__name__}")
    if not os.fspath(name):
        raise ValueError("the checkpoint's name is empty")
    path = Path(os.path.expanduser(name))
    if path.exists():
        return path
    if not _may_be_on_the_hub(name, path):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(path))
    return None


def _may_be_on_the_hub(name: str | os.PathLike[str], path: Path) -> bool:
    is_file = path.suffix.lower() in (SUFFIX, ".json", *OTHER_WEIGHTS)
    fits = isinstance(name, str) and _HUB_NAME.fullmatch(name)
    return bool(fits) and not is_file and not path.parent.is_dir()


def _download(name: str) -> Path:
    hub = require("huggingface_hub", f"{name!r} is not on this disk, and fetching it", "models")
    wanted = [f"*{SUFFIX}", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm"]
    # Subfolders mostly hold other copies of the weights, but one like 1_Pooling is a part.
    unwanted = ["[!0-9]*/*", "?[!_]*/*", "consolidated*"]
    try:
        return Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:
        raise OSError(
            f"{name!r} is no file or folder, and the Hugging Face Hub did not give it: "
            f"{first_line(error)}"
        ) from error


def _in_folder(folder: Path) -> Source:
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if SINGLE_FILE in names:
        return Source([folder / SINGLE_FILE], folder, _config(folder), {})
    indexes = [name for name in names if name.endswith(f"{SUFFIX}.index.json")]
    if INDEX_FILE in names or len(indexes) == 1:
        return _indexed(folder / (INDEX_FILE if INDEX_FILE in names else indexes[0]))
    files = [folder / name for name in names if name.lower().endswith(SUFFIX)]
    if not files:
        others = [name for name in names if name.lower().endswith(OTHER_WEIGHTS)]
        hint = f", and {others[0]!r} is of another kind" if others else ""
        raise ValueError(f"{str(folder)!r} has no weights: it holds no {SUFFIX} file{hint}")
    for file in files:
        if shard := re.fullmatch(rf"(.*-)\d{{5}}-of-(\d{{5}}){SUFFIX}", file.name):
            wanted = (
                f"{shard[1]}{n:05}-of-{shard[2]}{SUFFIX}" for n in range(1, int(shard[2]) + 1)
            )
            if lost := next((name for name in wanted if name not in names), None):
                raise FileNotFoundError(errno.ENOENT, "A shard is missing", str(folder / lost))
    return Source(files, folder, _config(folder), {})


def _indexed(index: Path) -> Source:
    promised = read_object(index).get("weight_map")
    if not isinstance(promised, dict) or not promised:
        raise ValueError(f"{str(index)!r} has no weight_map")
    for file in promised.values():
        if not isinstance(file, str) or Path(file).name != file or "\0" in file:
            raise ValueError(f"{str(index)!r} names {file!r:.80}, which is no file beside it")
    files = [index.parent / name for name in sorted(set(promised.values()))]
    return Source(files, index.parent, _config(index.parent), promised)


def _config(folder: Path) -> JsonObject:
    config = read_object(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and ORIGINAL_DTYPE in quantization:
        return with_dtype(config, quantization[ORIGINAL_DTYPE])
    return config


def with_dtype(config: JsonObject, dtype: str) -> JsonObject:
    """Returns the config with this dtype, also under the key that older transformers reads."""
    return config | {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
