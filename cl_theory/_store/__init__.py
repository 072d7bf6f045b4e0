"""A sweep on disk. docs/stores.md describes the format."""
