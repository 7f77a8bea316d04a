"""The commands' progress bar."""

from tqdm import tqdm


def progress(total: int, unit: str) -> tqdm:
    """Returns a bar that shows on standard error if that is a terminal."""
    return tqdm(total=total, unit=f" {unit}", leave=False, disable=None)
