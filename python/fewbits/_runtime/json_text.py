"""Parses JSON that came out of a file, and so may be anything."""

import json
from pathlib import Path
from typing import Any

# This is a JSON object as a file gave it. Its reader checks each value that it uses.
JsonObject = dict[str, Any]
Decoder = type[json.JSONDecoder]

# The index of a model with a trillion weights takes about a quarter of this.
MAX_BYTES = 64_000_000


def parse_object(
    text: str | bytes, what: str, unique_keys: bool = False, decoder: Decoder = json.JSONDecoder
) -> JsonObject:
    """Returns the JSON object in `text`, or raises a ValueError that starts with `what`.

    Args:
        unique_keys: refuses a key that has two values, where JSON's readers take the last.
        decoder: the class that parses it.
    """
    try:
        parsed = json.loads(text, cls=decoder, object_pairs_hook=_unique if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} is not a JSON object")
    return parsed


def _unique(pairs: list[tuple[str, object]]) -> JsonObject:
    fields = dict(pairs)
    for key, value in pairs:
        if fields[key] is not value and fields[key] != value:
            raise ValueError(f"the key {key!r:.60} has two values")
    return fields


def read_object(
    path: Path, unique_keys: bool = False, decoder: Decoder = json.JSONDecoder
) -> JsonObject:
    """Returns the JSON object in a file."""
    # A pipe or a device does not tell its size, so the read itself has the limit.
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"{str(path)!r} is too large: JSON files may have {MAX_BYTES:,} bytes")
    return parse_object(text, repr(str(path)), unique_keys, decoder)
