"""Reads and writes the checkpoints of whole models, in our layout and in others'."""
