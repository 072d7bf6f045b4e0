"""A curriculum driven from the host, with curves, a callback and checkpoints."""
