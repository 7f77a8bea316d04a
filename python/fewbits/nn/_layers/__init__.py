"""Converted layers, and the policies that their weights carry."""
