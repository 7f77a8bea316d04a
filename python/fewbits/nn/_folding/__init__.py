"""Folds batch norms and weight norms into the layers that they belong to."""
