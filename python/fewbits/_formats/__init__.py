"""Elements, schemes and their text, as plain data."""
