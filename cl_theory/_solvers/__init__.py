"""Ways to train one stage of a curriculum."""
