"""The commands' progress bar."""

from typing import Any


def progress(total: int, unit: str) -> Any:
    """On standard error, if that is a terminal."""
    from tqdm import tqdm

    return tqdm(total=total, unit=f" {unit}", leave=False, disable=None)
