"""Judging a curriculum on a user's own data, against controls."""
