"""Converts and calibrates whole models."""
