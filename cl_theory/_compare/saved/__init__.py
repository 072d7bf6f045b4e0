"""The model that a study leaves behind, and its file."""
