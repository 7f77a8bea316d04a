"""Converts whole models."""
