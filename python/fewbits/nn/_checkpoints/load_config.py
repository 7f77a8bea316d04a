"""Says how to quantize a checkpoint of floats while transformers loads it."""

import functools
import importlib
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from ..._formats import scheme as parse
from ..._runtime import JsonObject
from .._conversion.patterns import Pattern, Patterns, Rules, Schemes
from .._conversion.plan import completed_schemes
from .layouts import Native

_ARGUMENTS = ("weights", "activations", "skip")
# A config may come from anyone, and importing a module runs it.
_TRUSTED_MODULES = ("torch.nn.", "transformers.models.", "transformers.pytorch_utils.")


class FewbitsConfig:
    """The `quantization_config` with which transformers packs each weight as it loads it.

    The model is the one that `convert` would make of the loaded floats, but those are never all in
    memory.

    Args:
        weights: a scheme, or a dict from patterns to schemes or None, as `convert` takes.
        activations: the same, for the inputs of those layers.
        skip: the patterns of layers to leave as they are. None means the embeddings and the output
            head, and an empty list means none.

    Example:
        >>> import tempfile, transformers
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=8)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     transformers.GPT2Model(config).save_pretrained(folder)
        ...     model = transformers.AutoModel.from_pretrained(
        ...         folder, quantization_config=fb.nn.FewbitsConfig("nvfp4")
        ...     )
        >>> print(model.h[0].mlp.c_fc.weight.scheme.element, type(model.wte.weight).__name__)
        e2m1 Parameter
    """

    # It has the methods of transformers' configs, but their base class takes seconds to import.
    __module__ = "fewbits.nn"
    __slots__ = _ARGUMENTS
    quant_method: ClassVar[str] = Native.name

    def __init__(
        self,
        weights: Schemes | None,
        activations: Schemes | None = None,
        skip: Patterns | None = None,
    ) -> None:
        self.weights, self.activations = weights, activations
        self.skip: Patterns | None = skip
        if skip is not None:
            # transformers copies a config, which it could not do with an iterator.
            self.skip = self._rules()[2].patterns
        completed_schemes(*self._rules()[:2])

    def _rules(self) -> tuple[Rules, Rules, Rules]:
        if self.weights is None and self.activations is None:
            raise TypeError(
                "FewbitsConfig: give weights, activations or both, such as weights='nvfp4'"
            )
        return (
            Rules.of_schemes(self.weights, "FewbitsConfig: weights"),
            Rules.of_schemes(self.activations, "FewbitsConfig: activations"),
            Rules.of_patterns(self.skip, "FewbitsConfig: skip"),
        )

    def to_dict(self) -> JsonObject:
        """Returns the config in the types of JSON."""
        skipped = [_as_json(pattern) for pattern in self._rules()[2].patterns]
        return {
            "quant_method": self.quant_method,
            "weights": _schemes_as_json(self.weights),
            "activations": _schemes_as_json(self.activations),
            "skip": None if self.skip is None else skipped,
        }

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, object]) -> "FewbitsConfig":
        """Returns the config that `to_dict` described."""
        for key, value in config_dict.items():
            if key not in _ARGUMENTS and (key, value) != ("quant_method", cls.quant_method):
                raise ValueError(
                    f"FewbitsConfig: the dict has {key!r}: {value!r:.40}, but it takes only "
                    f"{', '.join(_ARGUMENTS)} and the quant_method {cls.quant_method!r}"
                )
        fields: JsonObject = dict(config_dict)
        if isinstance(skip := fields.get("skip"), list):
            skip = [_pattern_of(each, "skip") for each in skip]
        return cls(_schemes_of(fields, "weights"), _schemes_of(fields, "activations"), skip)

    def to_json_string(self) -> str:
        """Returns `to_dict` as text."""
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def to_json_file(self, json_file_path: str | os.PathLike[str]) -> None:
        """Writes `to_json_string` to a file."""
        Path(json_file_path).write_text(self.to_json_string(), encoding="utf-8")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FewbitsConfig) and self.to_dict() == other.to_dict()

    def __reduce__(self) -> tuple[type["FewbitsConfig"], tuple[object, ...]]:
        return type(self), (self.weights, self.activations, self.skip)

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={getattr(self, name)!r}" for name in _ARGUMENTS)
        return f"fewbits.nn.FewbitsConfig({given})"


def quantized_already(title: str, evidence: str) -> ValueError:
    """Returns the error for a config that is given with a checkpoint that is not of floats."""
    return ValueError(
        f"from_pretrained: {title} is quantized already ({evidence}), so it cannot be given "
        "weights, activations or skip, whether as keywords or in a quantization_config"
    )


def _schemes_as_json(schemes: Schemes | None) -> str | list[list[object]] | None:
    if isinstance(schemes, Mapping):
        # The first match decides, and transformers sorts the keys of the objects that it writes.
        return [[_as_json(pattern), _schemes_as_json(each)] for pattern, each in schemes.items()]
    return None if schemes is None else str(parse(schemes))


def _schemes_of(fields: JsonObject, argument: str) -> Schemes | None:
    if not isinstance(pairs := fields.get(argument), list):
        return pairs
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"FewbitsConfig: {argument} has {pair!r:.60}, not [pattern, scheme]")
    return {_pattern_of(pattern, argument): scheme for pattern, scheme in pairs}


def _as_json(pattern: Pattern) -> str | JsonObject:
    if isinstance(pattern, re.Pattern):
        return {"regex": pattern.pattern, "flags": pattern.flags}
    if isinstance(pattern, type):
        return {"module": pattern.__module__, "class": pattern.__qualname__}
    return pattern


def _pattern_of(described: object, argument: str) -> Pattern:
    match described:
        case str():
            return described
        case {"regex": str(text), "flags": int(flags)}:
            try:
                return re.compile(text, flags)
            except (re.error, ValueError) as error:
                raise ValueError(f"FewbitsConfig: {argument} has {text!r:.60}: {error}") from None
        case {"module": str(module), "class": str(name)}:
            return _class_named(module, name, argument)
    raise ValueError(f"FewbitsConfig: {argument} has {described!r:.60}, which is no pattern")


def _class_named(module: str, name: str, argument: str) -> type:
    try:
        is_trusted = f"{module}.".startswith(_TRUSTED_MODULES)
        holder = importlib.import_module(module) if is_trusted else sys.modules[module]
        found = functools.reduce(getattr, name.split("."), holder)
    except (ImportError, KeyError, AttributeError):
        found = None
    if not isinstance(found, type):
        raise ValueError(
            f"FewbitsConfig: {argument} has the class {name!r} of {module!r}, which is not there: "
            "import that module first"
        )
    return found
