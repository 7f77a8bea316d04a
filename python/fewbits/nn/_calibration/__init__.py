"""Calibrates a converted model on sample inputs."""
