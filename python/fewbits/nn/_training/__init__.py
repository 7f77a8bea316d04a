"""Layers that train in low precision."""
