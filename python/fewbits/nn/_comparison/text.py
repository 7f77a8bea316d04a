"""Reads a text file as it was meant, whoever saved it."""

import codecs
from pathlib import Path

# UTF-32's marks start like UTF-16's, so they come first.
_MARKS = (
    *((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")),
    *((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path, encoding: str | None, most_bytes: int) -> str:
    """Its start, with no byte-order mark and with \\n for every line end."""
    with path.expanduser().open("rb") as file:
        data = file.read(most_bytes)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), encoding or "utf-8")
    try:
        # Unlike the decoder, this refuses codecs that are not of text, such as base64.
        b"a".decode(encoding, "ignore")
        text = codecs.getincrementaldecoder(encoding)().decode(data, len(data) < most_bytes)
    except LookupError:
        raise ValueError(f"--encoding is {encoding!r}, which names no encoding of text") from None
    except UnicodeError as error:
        where = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise ValueError(
            f"{str(path)!r} is not {encoding}{where}: give its encoding, as in --encoding cp1252"
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{str(path)!r} has zero bytes, so it is no {encoding} text: give its encoding, as in "
            "--encoding utf-16-le"
        )
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{str(path)!r} has no text")
    return text
