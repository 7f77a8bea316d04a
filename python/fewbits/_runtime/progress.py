"""The one progress bar."""

from tqdm import tqdm


def progress_bar(
    total: int, unit: str, work: str | None = None, is_shown: bool | None = None
) -> tqdm:
    """Returns a bar on standard error. By default it shows only if that is a terminal."""
    disable = None if is_shown is None else not is_shown
    return tqdm(total=total, desc=work, unit=f" {unit}", leave=False, disable=disable)
