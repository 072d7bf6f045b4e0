"""An outcome for a terminal and for a browser."""
