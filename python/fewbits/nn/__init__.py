"""Layers and whole models in low precision."""

__all__: list[str] = []
