"""Tells which files of a model's folder belong to the model, such as its tokenizer's.

People also keep training data, logs and keys in such folders, and then publish what was made from
them. So a file is carried along only if its name is known, or if the model's own files name it.
"""

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..._runtime import MAX_BYTES
from .source import CONFIG_FILE, SINGLE_FILE, SUFFIX, Source

_MODULES_FILE = "modules.json"  # sentence-transformers lists a model's parts in it.
_CONFIGS = (
    *(CONFIG_FILE, "generation_config.json", "adapter_config.json", _MODULES_FILE),
    *("*tokenizer_config.json", "*processor_config.json", "feature_extractor_config.json"),
    *("config_sentence_transformers.json", "sentence_*_config.json", "router_config.json"),
)
_TOKENIZERS = (
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v[0-9]*", "tekken.json", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "vocab-???.json", "target_vocab.json", "entity_vocab.json"),
    *("merges.txt", "bpe.codes", "dict.txt", "normalizer.json", "byte_maps.json", "emoji.json"),
    *("spiece.model", "sentencepiece*.model", "spm.model", "spm_char.model", "tiktoken.model"),
    *("source.spm", "target.spm", "prophetnet.tokenizer"),
    *("word_pronunciation.json", "word_shape.json"),
)
_PAPERS = tuple(
    name + suffix
    for name in ("readme", "licen[sc]e", "licen[sc]e[-_]model", "notice", "use_policy")
    for suffix in ("", ".md", ".txt")
)
_NAMES = (*_CONFIGS, *_TOKENIZERS, *_PAPERS)
# A part of the model that lies in a subfolder keeps its own weights as they are.
_NAMES_IN_PARTS = (*_NAMES, SINGLE_FILE, "pytorch_model.bin", "*.jinja")
_PARTS = ("additional_chat_templates", "tokenizer", "*_tokenizer", "*_processor")


class Companions(NamedTuple):
    """The files beside a model's weights, each by its name relative to the model's folder.

    Attributes:
        carried: the files that belong to the model, and go into a new checkpoint.
        left: the names of the others.
    """

    carried: dict[str, Path]
    left: list[str]


def companions_of(source: Source) -> Companions:
    found = Companions({}, [])
    if source.folder is not None:
        _sort_out(source, source.folder, found)
    return found


def _sort_out(source: Source, folder: Path, found: Companions) -> None:
    """Adds each file of `folder`, and of the model's parts inside it, to `found`."""
    assert source.folder is not None
    is_top, parts = folder == source.folder, _parts_in(folder)
    names = (*(_NAMES if is_top else _NAMES_IN_PARTS), *_code_in(folder, source))
    for path in sorted(folder.iterdir()):
        name = path.relative_to(source.folder).as_posix()
        if path in source.files or (is_top and name.endswith(f"{SUFFIX}.index.json")):
            continue
        is_part = not is_top or _matches(name, _PARTS) or name in parts
        if path.is_dir() and is_part and not path.is_symlink() and path.name[0] != ".":
            _sort_out(source, path, found)
        elif _matches(path.name, names) and _is_the_models(path, source):
            found.carried[name] = path
        elif name != CONFIG_FILE:
            found.left.append(name + "/" * path.is_dir())


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return name[0] != "." and any(fnmatch.fnmatch(name.lower(), p.lower()) for p in patterns)


def _is_the_models(path: Path, source: Source) -> bool:
    """Says whether a file is the model's own. A link must lead to where the model is kept."""
    if not path.is_symlink() or not path.is_file():
        return path.is_file()
    assert source.folder is not None
    folder, target = source.folder.resolve(), path.resolve()
    # The Hub's cache links each name to a blob, which may be a link in its turn.
    first_hop = (path.parent / os.readlink(path)).parent.resolve()
    if any(up.name == "snapshots" and first_hop == up.with_name("blobs") for up in folder.parents):
        return True
    homes = {folder, *(file.resolve().parent for file in source.files)}
    is_blob = target.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{40,64}", target.name)
    return bool(is_blob) or (target.parent in homes and _matches(target.name, (*_NAMES, path.name)))


def _parts_in(folder: Path) -> set[str]:
    """Returns the subfolders that the list of modules names."""
    paths = _fields(folder / _MODULES_FILE, "path")
    return {os.path.normpath(path).partition("/")[0] for path in paths}


def _code_in(folder: Path, source: Source) -> set[str]:
    """Returns the Python files that the configs name, and those that they import from beside."""
    configs = (path for path in folder.iterdir() if _matches(path.name, _CONFIGS))
    classes = [name for path in configs for name in _fields(path, "auto_map")]
    classes += _fields(folder / _MODULES_FILE, "type")
    waiting, found = [name.rpartition(".")[0] for name in classes], set[str]()
    while waiting:
        module = waiting.pop()
        path = folder / f"{module}.py"
        if module.isidentifier() and path.name not in found and _is_the_models(path, source):
            found.add(path.name)
            code = path.read_text("utf-8", "replace")
            waiting += re.findall(r"^[ \t]*from[ \t]+\.(?:[ \t]+import[ \t]+)?(\w+)", code, re.M)
    return found


def _fields(path: Path, key: str) -> list[str]:
    """Returns the strings under a key of a JSON file's objects. A damaged file names nothing."""
    found: list[str] = []

    def collect(fields: dict[str, object]) -> dict[str, object]:
        found.extend(_strings(fields.get(key)))
        return fields

    if path.is_file() and path.stat().st_size <= MAX_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(path.read_bytes(), object_hook=collect)
    return found


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
