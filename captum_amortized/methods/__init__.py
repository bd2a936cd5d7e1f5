"""One file per method: its networks, its losses and its update phases."""
