"""Runs the stacked experts of transformers as two grouped products."""
