"""Reads the text files that commands take."""

import io
import json
from pathlib import Path


def read_text(path: Path, encoding: str | None, length: int = -1) -> str:
    """Returns up to `length` characters, with no byte-order mark and with plain line ends."""
    with path.open("rb") as file:
        encoding = encoding or json.detect_encoding(file.peek(4))
        try:
            text = io.TextIOWrapper(file, encoding).read(length).removeprefix("\ufeff")
        except LookupError:
            raise ValueError(f"--encoding is {encoding!r}, which names no text encoding") from None
        except UnicodeError:
            raise ValueError(
                f"{str(path)!r} is not {encoding}: give its encoding, as in --encoding cp1252"
            ) from None
    if "\0" in text:
        raise ValueError(
            f"{str(path)!r} has zero bytes, so it is not {encoding} text: give its encoding, as in "
            "--encoding utf-16-le"
        )
    if not text.strip():
        raise ValueError(f"{str(path)!r} has no text")
    return text
