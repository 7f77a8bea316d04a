"""Reads the start of a text file."""

import io
import json
from pathlib import Path


def read_text(path: Path, encoding: str | None, length: int) -> str:
    """Returns up to `length` characters, with no byte-order mark and with \\n for each line end."""
    with path.open("rb") as file:
        # No character takes over four bytes, so the cut falls past those that are wanted.
        data = io.BytesIO(file.read(4 * length + 16))
    # The json module names an encoding without a byte order only where a mark gives it.
    marked = json.detect_encoding(data.getvalue()[:4])
    encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    try:
        reader = io.TextIOWrapper(data, encoding)
        text = reader.read(length)
    except LookupError:
        raise ValueError(f"--encoding is {encoding!r}, which names no encoding of text") from None
    except UnicodeError as error:
        where = ""
        if isinstance(error, UnicodeDecodeError):
            where = f" at byte {data.tell() - len(error.object) + error.start}"
        raise ValueError(
            f"{str(path)!r} is not {encoding}{where}: give its encoding, as in --encoding cp1252"
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{str(path)!r} has zero bytes, so it is no {encoding} text: give its encoding, as in "
            "--encoding utf-16-le"
        )
    if not text.strip():
        raise ValueError(f"{str(path)!r} has no text")
    return text
