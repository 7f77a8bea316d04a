"""Element formats, schemes and their text, as plain data."""
