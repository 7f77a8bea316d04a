"""Reads and writes counts of bytes. "MB" is a million bytes, and "MiB" is 2^20.

Each function imports its library when it is called, which keeps `import fewbits` quick.
"""


def parse_size(text: str) -> int:
    """Returns the bytes in a size such as "500M" or "1.5 GiB", or raises a ValueError."""
    import humanfriendly

    try:
        return humanfriendly.parse_size(text)
    except (humanfriendly.InvalidSize, OverflowError):
        raise ValueError(f"{text!r} is not a size such as 500MB or 2GiB") from None


def format_size(count: int) -> str:
    """Returns a count of bytes as text such as "1.06 MB"."""
    import humanfriendly

    return humanfriendly.format_size(count)
