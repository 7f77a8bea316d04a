def require(condition: object, message: str) -> None:
    """Raises what the originals' assert statements do, but under `python -O` too."""
    if not condition:
        raise AssertionError(message)
