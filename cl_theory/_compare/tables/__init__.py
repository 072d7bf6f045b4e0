"""A table's arms: a curriculum and its controls, trained on each seed's own rows."""
