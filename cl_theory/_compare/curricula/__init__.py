"""A study of any curriculum: build its controls, tune them all alike, and run them."""
