"""How rows are written and kept: in bulk, encrypted, and for how long."""
