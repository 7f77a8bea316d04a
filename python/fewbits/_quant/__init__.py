"""Quantizes plain tensors into plain buffers and back, on each back end."""
