"""Measures what each scheme costs a model, and picks schemes under a budget."""
