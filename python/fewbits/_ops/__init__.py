"""The front end of every product: it describes a call, plans it once, and launches it."""
